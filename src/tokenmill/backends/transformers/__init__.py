"""Runs, through transformers, a model that the decoder lacks. The engine still drives it."""
