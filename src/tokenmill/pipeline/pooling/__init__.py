"""Texts to pooling jobs, and their rows to vectors and scores."""
