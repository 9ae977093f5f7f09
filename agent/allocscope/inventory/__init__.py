"""Follows state.db and the API, to learn which allocations are on this host."""
