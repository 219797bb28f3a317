"""The CUDA backend against its targets, with dummy weights. docs/gpu.md gives the method."""
