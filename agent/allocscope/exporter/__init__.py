"""Renders the ledger and serves it over HTTP."""
