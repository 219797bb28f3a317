"""A Llama's prefill in plain torch: cuBLAS for the products, and SDPA for attention."""

import time

import torch
from torch.nn import functional

from benchmarks.gpu.shapes import Shape


def time_prefills(shape: Shape, num_tokens: int, count: int, device: torch.device) -> list[float]:
    """Seconds, from the embeddings to the first token on the host. Nothing is cached."""
    hidden, inner, size = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"]
    num_heads, num_kv_heads = shape["num_attention_heads"], shape["num_key_value_heads"]

    def noise(*sizes: int) -> torch.Tensor:
        return torch.empty(sizes, dtype=torch.bfloat16, device=device).normal_(std=0.02)

    qkv_size = (num_heads + 2 * num_kv_heads) * size
    sizes = (qkv_size, hidden), (hidden, num_heads * size), (2 * inner, hidden), (hidden, inner)
    layers = [[noise(*own) for own in sizes] for _ in range(shape["num_hidden_layers"])]
    embedded, head = noise(num_tokens, hidden), noise(shape["vocab_size"], hidden)
    norm, angles = noise(hidden) + 1, noise(num_tokens, 1, size)
    cosines, sines = angles.cos(), angles.sin()

    def prefill() -> float:
        started_s, rows = time.perf_counter(), embedded
        for qkv, output, gate_and_up, down in layers:
            heads = (functional.rms_norm(rows, [hidden], norm) @ qkv.T).unflatten(1, (-1, size))
            turned, values = heads.split([num_heads + num_kv_heads, num_kv_heads], 1)
            turned = torch.addcmul(turned * cosines, turned.roll(size // 2, 2), sines)
            q, k, v = (part.transpose(0, 1)[None] for part in (*turned.split(num_heads, 1), values))
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
            rows = torch.addmm(rows, mixed[0].transpose(0, 1).flatten(1), output.T)
            gates, gated = (functional.rms_norm(rows, [hidden], norm) @ gate_and_up.T).chunk(2, 1)
            rows = torch.addmm(rows, functional.silu(gates) * gated, down.T)
        (head @ functional.rms_norm(rows[-1], [hidden], norm)).argmax().item()
        return time.perf_counter() - started_s

    return [prefill() for _ in range(count)]
