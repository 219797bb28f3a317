"""Engines on Ray Serve, in the engine's place."""
