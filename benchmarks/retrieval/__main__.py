"""Times every contender in turn, several times over, and writes the tables of the docs."""

import argparse
import contextlib
import functools
import json
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import ROOT, describe_machine, table, write_section
from benchmarks.retrieval.serving import NUM_CLIENTS, measure_http, measure_launch
from benchmarks.retrieval.workloads import QUERY, WORKLOADS, Contender, Encode, Floats, Workload
from benchmarks.servers import serving
from tokenmill import LLM
from tokenmill.core.resources import usable_cores

_FOLDER = ROOT / "build/retrieval"
_OURS = "Tokenmill"
_SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
}
_NUM_QUERIES = 15  # in each round
_REST_S = 0.05  # lets the previous contender's threads stop spinning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*WORKLOADS, "http"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["CI"] = "true"  # which turns OpenVINO's telemetry off
    for part in arguments.parts:
        is_http = part == "http"
        rows = _serve(arguments.rounds) if is_http else _compare(part, arguments.rounds)
        _result_file(part).write_text(json.dumps(list(rows)))
    _write_tables()


def _compare(name: str, num_rounds: int) -> Iterator[list[str]]:
    from benchmarks.retrieval import peers

    workload, texts = WORKLOADS[name], WORKLOADS[name].texts
    peers.convert(workload, _FOLDER / name)
    with contextlib.ExitStack() as stack:
        contenders = list(peers.list_peers(workload, _FOLDER / name, usable_cores()))
        contenders += [_start_ours(workload, precision, stack) for precision in _SETTINGS]
        chosen = [_fastest(each.setups, texts[::4]) for each in contenders]
        corpus_s, query_s = np.zeros((2, num_rounds, len(contenders)))
        outputs = {}
        for round, index in np.ndindex(corpus_s.shape):
            time.sleep(_REST_S)
            corpus_s[round, index], outputs[index] = _timed(chosen[index], texts)
            alone = contenders[index].setups[0]
            query_s[round, index] = statistics.median(
                _timed(alone, [QUERY])[0] for _ in range(_NUM_QUERIES)
            )

    rates, latencies = len(texts) / np.median(corpus_s, 0), 1e3 * np.median(query_s, 0)
    for precision in _SETTINGS:
        *others, ours = (i for i, each in enumerate(contenders) if each.precision == precision)
        for index in (*others, ours):
            rate, latency = f"{rates[index]:.1f}", f"{latencies[index]:.2f}"
            if index == ours:
                rate += f" ({rates[ours] / rates[others].max():.2f}x)"
                latency += f" ({latencies[others].min() / latencies[ours]:.2f}x)"
            error = _describe_error(outputs[index], outputs[0])
            yield [
                Path(workload.model).name,
                precision,
                contenders[index].name,
                rate,
                latency,
                error,
            ]


def _serve(num_rounds: int) -> Iterator[list[str]]:
    workload = WORKLOADS["minilm"]
    texts, sizes = workload.texts, (16, 1)
    for precision in ("float32", "int8"):
        flags = [f"--{key}={value}" for key, value in _SETTINGS[precision].items()]
        with contextlib.ExitStack() as stack, serving(workload.model, *flags) as served:
            (encode,) = _start_ours(workload, precision, stack).setups
            measure_http(served, texts[:NUM_CLIENTS], 1)
            rates = [
                [
                    len(texts) / _timed(encode, texts)[0],
                    *(measure_http(served, texts, n) for n in sizes),
                ]
                for _ in range(num_rounds)
            ]
        own, *over_http = np.median(rates, 0)
        yield [precision, f"{own:.0f}", *(f"{rate:.0f} ({rate / own:.0%})" for rate in over_http)]
    yield [f"{statistics.median(measure_launch(workload.model) for _ in range(num_rounds)):.2f}"]


def _start_ours(workload: Workload, precision: str, stack: contextlib.ExitStack) -> Contender:
    llm = stack.enter_context(LLM(workload.model, truncate=True, **_SETTINGS[precision]))
    method = functools.partial(llm.rerank, QUERY) if workload.is_reranker else llm.embed
    return Contender(_OURS, precision, [functools.partial(method, use_tqdm=False)])


def _fastest(setups: Sequence[Encode], texts: Sequence[str]) -> Encode:
    for setup in setups:
        setup(texts[:4])
    return min(setups, key=lambda setup: _timed(setup, texts)[0])


def _timed(encode: Encode, texts: Sequence[str]) -> tuple[float, Floats]:
    started_s = time.perf_counter()
    output = encode(texts)
    return time.perf_counter() - started_s, np.asarray(output, np.float32)


def _describe_error(actual: Floats, expected: Floats) -> str:
    if actual.ndim == 1:
        return f"{np.abs(actual - expected).mean():.4f}"
    cosines = (actual * expected).sum(1) / np.linalg.norm(actual, axis=1)
    return f"{cosines.mean():.5f} ({cosines.min():.5f})"


def _result_file(part: str) -> Path:
    return _FOLDER / f"{part}.json"


def _write_tables() -> None:
    """Once every part has been measured, in this run or an earlier one."""
    if not all(_result_file(part).exists() for part in (*WORKLOADS, "http")):
        return
    rows = [row for name in WORKLOADS for row in json.loads(_result_file(name).read_text())]
    *served, (launch_s,) = json.loads(_result_file("http").read_text())
    write_section(
        "retrieval",
        f"{describe_machine()}.",
        table(["Model", "Precision", "Engine", "Texts/s", "One query, ms", "Agreement"], rows),
        f"all-MiniLM-L6-v2 in texts/s, with {NUM_CLIENTS} clients on the server's own cores:",
        table(["Precision", "In process", "16 texts a request", "1 text a request"], served),
        f"From `tokenmill serve` to the first vector: {launch_s} s.",
    )


if __name__ == "__main__":
    main()
