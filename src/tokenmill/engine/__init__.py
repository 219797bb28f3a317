"""Continuous batching over a paged KV cache. It knows token ids, and no text or HTTP."""
