"""The KV cache: its size, and who holds which page."""
