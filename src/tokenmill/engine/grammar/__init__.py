"""Keeps a reply inside a grammar, through llguidance, which is imported on first use."""
