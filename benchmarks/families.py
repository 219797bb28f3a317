"""Today's families beside llama.cpp, with dummy weights. Name shapes to measure only those."""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx2
from rich.progress import Progress

from benchmarks.common import (
    PEER_FORMATS,
    describe_machine,
    gguf_path,
    start_peer,
    table,
    write_section,
)
from benchmarks.dummy_gguf import ModelShape, write_dummy_gguf
from tokenmill.cli.bench.local import LocalServer, serve_locally
from tokenmill.cli.bench.run import Plan, Report, run_bench
from tokenmill.cli.bench.workloads import PREFILL, SOLO
from tokenmill.core.config import ModelConfig, Quantization

_CHAT_TOKENS = 4000
_COMMON = {"dtype": "bfloat16", "max_position_embeddings": 8192, "tie_word_embeddings": True}
_LFM2 = _COMMON | {"vocab_size": 65_536, "hidden_size": 2048}
_LFM2 |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_LFM2_ATTENDING = [2, 5, 8, 10, 12, 14]
_GEMMA_SLIDING = [i % 5 != 4 for i in range(35)]

SHAPES = {
    "Qwen3.5-0.8B": ModelShape(
        _COMMON
        | {"model_type": "qwen3_5_text", "vocab_size": 248_320, "num_hidden_layers": 24}
        | {"hidden_size": 1024, "intermediate_size": 3584, "linear_num_value_heads": 16}
        | {"num_attention_heads": 8, "num_key_value_heads": 2},
        "qwen35",
        {"attention.key_length": 256, "attention.value_length": 256}
        | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
        | {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": 2048}
        | {"ssm.group_count": 16, "ssm.time_step_rank": 16},
    ),
    "LFM2-1.2B": ModelShape(
        _LFM2
        | {"model_type": "lfm2", "num_hidden_layers": 16, "full_attn_idxs": _LFM2_ATTENDING}
        | {"intermediate_size": 8192, "block_auto_adjust_ff_dim": False},
        "lfm2",
        {"attention.head_count_kv": [8 * (i in _LFM2_ATTENDING) for i in range(16)]}
        | {"shortconv.l_cache": 3},
    ),
    "Gemma-4-E2B": ModelShape(
        _COMMON
        | {"model_type": "gemma4_text", "vocab_size": 262_144, "num_hidden_layers": 35}
        | {"hidden_size": 1536, "intermediate_size": 6144, "use_double_wide_mlp": True}
        | {"num_attention_heads": 8, "num_key_value_heads": 1, "num_kv_shared_layers": 20}
        | {"layer_types": [f"{'sliding' if s else 'full'}_attention" for s in _GEMMA_SLIDING]}
        | {"final_logit_softcapping": 30.0},
        "gemma4",
        {"feed_forward_length": [6144] * 15 + [12_288] * 20, "attention.shared_kv_layers": 20}
        | {"attention.sliding_window": 512, "attention.sliding_window_pattern": _GEMMA_SLIDING}
        | {"embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0}
        | {
            key + suffix: size
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
            for suffix, size in (("", 512), ("_swa", 256))
        },
        rope_pairs=256,
    ),
}
_HYBRIDS = "Qwen3.5-0.8B", "LFM2-1.2B"
# A token passes 4 of 32 experts.
_EXPERTS_NAME = "LFM2-8B-A1B"
EXPERTS = _LFM2 | {"model_type": "lfm2_moe", "num_hidden_layers": 24}
EXPERTS |= {"full_attn_idxs": [2, 6, 10, 14, 18, 21]}


@contextlib.contextmanager
def serve(config: Mapping[str, Any], quantization: Quantization) -> Iterator[LocalServer]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = ModelConfig(
            model=folder, load_format="dummy", quantization=quantization, speculation="off"
        )
        with serve_locally(settings) as server:
            yield server


def bench(server: LocalServer, *workloads: str, num_repeats: int = 1) -> Report:
    plan = Plan(workloads=workloads, num_repeats=num_repeats)
    return asyncio.run(run_bench(server, plan, Progress(disable=True)))


def prepare_file(name: str, format: str) -> None:
    if not (path := gguf_path(name, format)).exists():
        write_dummy_gguf(SHAPES[name], path, format)


def compare(server: LocalServer, name: str, format: str, num_rounds: int) -> list[str]:
    """In each round, one after the other."""
    prepare_file(name, format)
    rounds = []
    with start_peer("llama.cpp", name, format) as peer:
        for _ in range(num_rounds):
            solo, prefill = (r.tokens_per_s for r in bench(server, SOLO.name, PREFILL.name).results)
            first_s, last_s = peer("time", 1, SOLO.num_prompt_tokens, SOLO.num_output_tokens)
            prefill_s, _ = peer("time", 1, PREFILL.num_prompt_tokens, 1)
            peer_solo = (SOLO.num_output_tokens - 1) / (last_s - first_s)
            rounds.append((solo, peer_solo, prefill, PREFILL.num_prompt_tokens / prefill_s))
    solo, peer_solo, prefill, peer_prefill = map(statistics.median, zip(*rounds, strict=True))
    return [
        *(f"{solo:.1f}", f"{peer_solo:.1f}", f"{solo / peer_solo:.2f}x"),
        *(f"{prefill:.0f}", f"{peer_prefill:.0f}", f"{prefill / peer_prefill:.2f}x"),
    ]


def time_second_turn(server: LocalServer) -> list[str]:
    """As under a template that drops the thinking: the reply and what opened it are replaced."""

    def first_token_s(prompt_ids: list[int]) -> float:
        start_s = time.perf_counter()
        body = {"prompt": prompt_ids, "max_tokens": 1}
        url = f"{server.description.url}/v1/completions"
        httpx2.post(url, json=body, timeout=None).raise_for_status()
        return time.perf_counter() - start_s

    def text(length: int) -> list[int]:
        return random.choices(range(400, 3000), k=length)

    chat, reply_and_question = text(_CHAT_TOKENS), text(100)
    cold_s = first_token_s(chat + text(4))
    warm_s = first_token_s(chat + reply_and_question)
    return [f"{1000 * cold_s:.0f}", f"{1000 * warm_s:.0f}", f"{warm_s / cold_s:.1%}"]


def measure_experts(server: LocalServer, num_rounds: int) -> str:
    report = bench(server, SOLO.name, num_repeats=num_rounds)
    return (
        f"{_EXPERTS_NAME} in int4 reads {server.description.bytes_read_per_token / 1e9:.2f} GB of "
        f"active weights for each token. It decodes {report.results[0].tokens_per_s:.1f} tokens/s, "
        f"which is {report.solo_share_of_bandwidth:.0%} of the read bandwidth."
    )


def write_results(rates: list[list[str]], turns: list[list[str]], experts: str, note: str) -> None:
    beside = "llama.cpp", "Ratio"
    write_section(
        "families",
        table(["Shape", "Weights", "Solo, tokens/s", *beside, "Prefill, tokens/s", *beside], rates),
        table(["Shape", "Weights", "First turn, ms", "Second turn, ms", "Share"], turns),
        experts,
        note,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=", ".join([*SHAPES, _EXPERTS_NAME]))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names, rates, turns, experts = arguments.shapes or [*SHAPES, _EXPERTS_NAME], [], [], ""
    quantizations: tuple[Quantization, ...] = "int8", "int4"
    for name in (name for name in SHAPES if name in names):
        for quantization in quantizations:
            format = PEER_FORMATS[quantization]
            with serve(SHAPES[name].config, quantization) as server:
                cells = compare(server, name, format, arguments.rounds)
                rates.append([name, f"{quantization} / {format}", *cells])
                if name in _HYBRIDS:
                    turns.append([name, quantization, *time_second_turn(server)])
            print(*rates[-1], file=sys.stderr)
    if _EXPERTS_NAME in names:
        with serve(EXPERTS, "int4") as server:
            experts = measure_experts(server, arguments.rounds)
    note = f"Median of {arguments.rounds} rounds on {describe_machine()}."
    write_results(rates, turns, experts, note)


if __name__ == "__main__":
    main()
