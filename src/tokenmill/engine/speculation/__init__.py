"""Drafts from a model: a smaller one, or the multi-token-prediction layer of the one served."""
