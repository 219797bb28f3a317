"""Quantized safetensors. Each module's codes, scales and zeros are presented as one `weight`."""
