"""Measurements for docs/performance.md. Run them through the Makefile, on an idle machine."""
