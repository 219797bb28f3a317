"""Solo decode's share of the read bandwidth in other models' shapes, with dummy weights."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.progress import Progress

from benchmarks.common import MODEL, describe_machine, table, write_section
from tokenmill.cli.bench.local import serve_locally
from tokenmill.cli.bench.run import Plan, Report, run_bench
from tokenmill.cli.bench.workloads import SOLO
from tokenmill.core.config import ModelConfig, Quantization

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


def measure(model: str, quantization: Quantization) -> Report:
    config = ModelConfig(
        model=model,
        load_format="dummy",
        quantization=quantization,
        max_model_len=1024,
        speculation="off",
    )
    with serve_locally(config) as server:
        plan = Plan(workloads=[SOLO.name], num_repeats=1)
        return asyncio.run(run_bench(server, plan, Progress(disable=True)))


def measure_shape(shape: dict[str, Any], quantization: Quantization) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        return measure(folder, quantization)


def as_row(name: str, report: Report, baseline: Report) -> list[str]:
    share, baseline_share = report.solo_share_of_bandwidth, baseline.solo_share_of_bandwidth
    assert report.server and share and baseline_share
    row = [
        name,
        report.server.weight_format,
        f"{report.server.bytes_read_per_token / 1e9:.2f}",
        f"{report.results[0].tokens_per_s:.1f}",
        f"{share:.0%}",
        f"{share / baseline_share:.0%}",
    ]
    print(*row, file=sys.stderr)
    return row


if __name__ == "__main__":
    rows = []
    for quantization, shapes in _SHAPES.items():
        baseline = measure(MODEL, quantization)
        rows.append(as_row("SmolLM2-360M", baseline, baseline))
        for name, shape in shapes.items():
            rows.append(as_row(name, measure_shape(shape, quantization), baseline))
    headings = [
        "Shape",
        "Weights",
        "GB per token",
        "Tokens/s",
        "Of bandwidth",
        "Of SmolLM2's share",
    ]
    write_section("shapes", table(headings, rows), f"One run on {describe_machine()}.")
