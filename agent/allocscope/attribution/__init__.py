"""From kernel ids to owners, and the ledger that sums, bounds and expires their counts."""
