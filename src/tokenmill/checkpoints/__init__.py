"""Finds a model's files and reads its configuration and tensors."""
