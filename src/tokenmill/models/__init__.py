"""Models, written once for every device: ops, the layers made of them, and the families."""
