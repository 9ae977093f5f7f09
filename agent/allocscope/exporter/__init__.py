"""The metric table and the HTTP server."""
