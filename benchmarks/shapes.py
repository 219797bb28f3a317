"""One stream's share of the read bandwidth, by shape and format, with dummy weights.

A shared machine's bandwidth drifts within seconds. So short replies take turns with the test of it.
"""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import (
    LARGER_MODEL,
    MODEL,
    PEER_FORMATS,
    describe_machine,
    median_and_range,
    run_job,
    table,
    write_section,
)
from tokenmill.core.config import ModelConfig, Quantization
from tokenmill.core.jobs import Job, Sampling
from tokenmill.loader.load import load_engine

_NUM_ROUNDS = 9
_ROUND_BYTES = 12e9  # of weights, which takes about as long as the test of bandwidth
_MODELS = (MODEL, LARGER_MODEL, "HuggingFaceTB/SmolLM3-3B")
_KEYS = (
    "model_type",
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def _shape(*values: object, **others: object) -> dict[str, Any]:
    return dict(zip(_KEYS, values, strict=True)) | {"dtype": "bfloat16"} | others


_SHAPES: dict[Quantization, dict[str, dict[str, Any]]] = {
    "none": {
        "Qwen3-0.6B": _shape(
            "qwen3", 151_936, 28, 1024, 3072, 16, 8, 128, tie_word_embeddings=True
        ),
        "Gemma-3-1B": _shape("gemma3_text", 262_144, 26, 1152, 6912, 4, 1, 256, sliding_window=512),
    },
    "int4": {
        "Llama-3.1-8B": _shape("llama", 128_256, 32, 4096, 14_336, 32, 8, 128),
        # 8 of 128 experts of width 768. The vocabulary is cut with the layers, to keep its share.
        "Qwen3-30B-A3B, 6 of its 48 layers": _shape(
            "qwen3_moe", 151_936 // 8, 6, 2048, 6144, 32, 4, 128, norm_topk_prob=True
        ),
    },
}


def measure(name: str, model: str, quantization: Quantization) -> list[str]:
    config = ModelConfig(
        model=model,
        load_format="dummy",
        quantization=quantization,
        max_model_len=1024,
        speculation="off",
    )
    with contextlib.closing(load_engine(config)) as loaded:
        token_bytes = loaded.backend.bytes_read_per_token
        num_tokens = round(_ROUND_BYTES / token_bytes)
        rates, bandwidths = [], []
        for _ in range(1 + _NUM_ROUNDS):
            job = Job(prompt_ids=[500], sampling=Sampling(seed=0), max_tokens=num_tokens)
            start_s = time.perf_counter()
            run_job(loaded.model.source.submit, job)
            rates.append(num_tokens / (time.perf_counter() - start_s))
            bandwidths.append(loaded.backend.measure_read_bandwidth())
        del rates[0], bandwidths[0]  # the first round touches the cache's pages
        shares = [rate * token_bytes / own for rate, own in zip(rates, bandwidths, strict=True)]
        row = [
            name,
            loaded.backend.weight_format,
            f"{token_bytes / 1e9:.2f}",
            f"{statistics.median(rates):.1f}",
            f"{statistics.median(bandwidths) / 1e9:.0f}",
            median_and_range(shares, ".0%"),
        ]
    print(*row, file=sys.stderr)
    return row


def measure_shape(name: str, shape: dict[str, Any], quantization: Quantization) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        return measure(name, folder, quantization)


if __name__ == "__main__":
    rows = [measure(Path(model).name, model, q) for model in _MODELS for q in PEER_FORMATS]
    rows += [measure_shape(*named, q) for q, shapes in _SHAPES.items() for named in shapes.items()]
    headings = ["Shape", "Weights", "GB per token", "Tokens/s", "Bandwidth, GB/s", "Share of it"]
    method = f"Median and range of {_NUM_ROUNDS} rounds on {describe_machine()}."
    write_section("shapes", table(headings, rows), method)
