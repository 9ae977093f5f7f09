"""Troubles of a Nomad host, each with the answer that `diagnose` must give. book.py describes a case."""
