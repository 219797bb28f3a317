"""Assembles a model from its settings."""
