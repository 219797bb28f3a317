"""The Python API, shaped as vLLM's."""
