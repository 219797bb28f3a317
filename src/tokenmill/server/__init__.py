"""The HTTP server that carries the dialects."""
