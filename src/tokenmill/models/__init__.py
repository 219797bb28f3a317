"""The decoder, written once against a few ops, and the families that it can run."""
