"""Backends own the weights, the KV memory and the sampler, and run one step at a time."""
