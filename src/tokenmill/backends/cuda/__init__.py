"""Runs the decoder on NVIDIA GPUs, with torch for memory and Triton for every sum."""
