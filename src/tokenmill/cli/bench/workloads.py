"""The workloads, and the figures that each yields."""

import asyncio
import itertools
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tokenmill.cli.bench.client import Client, Timing

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Workload:
    name: str
    num_requests: int
    num_prompt_tokens: int
    num_output_tokens: int
    # What its headline rate counts: one stream after its first token, the prompt up to the first
    # token, or all output over the whole run.
    rate: Literal["decode", "prefill", "output"]
    arrivals_per_s: float | None = None  # None: all at once


SOLO = Workload("solo", 1, 32, 97, "decode")
PREFILL = Workload("prefill", 1, 1024, 1, "prefill")
CROWD = Workload("crowd", 16, 64, 64, "output")
LONG = Workload("long", 1, 4000, 33, "decode")
FIXED = {workload.name: workload for workload in (SOLO, PREFILL, CROWD, LONG)}


def poisson(arrivals_per_s: float, num_requests: int) -> Workload:
    return Workload(
        f"poisson {arrivals_per_s:.2f}/s", num_requests, 64, 64, "output", arrivals_per_s
    )


@dataclass(frozen=True)
class Result:
    """Rates are medians over the repeats. Percentiles pool all their requests."""

    workload: Workload
    tokens_per_s: float
    prompt_tokens_per_s: float | None  # only where one request runs alone
    first_token_ms: dict[int, float]
    between_tokens_ms: dict[int, float]
    repeated_share: float = 0.0  # of the replies' text


async def measure(
    client: Client, workload: Workload, num_repeats: int, on_reply: Callable[[], object]
) -> Result:
    runs = [await _run_once(client, workload, on_reply) for _ in range(num_repeats)]
    return summarize(workload, runs)


def summarize(workload: Workload, runs: Sequence[Sequence[Timing]]) -> Result:
    timings = [timing for run in runs for timing in run]
    gaps_s = [b - a for timing in timings for a, b in itertools.pairwise(timing.arrivals_s)]
    prompt_rate = statistics.median(_rate("prefill", run) for run in runs)
    return Result(
        workload,
        tokens_per_s=statistics.median(_rate(workload.rate, run) for run in runs),
        prompt_tokens_per_s=prompt_rate if workload.num_requests == 1 else None,
        first_token_ms=_percentiles_ms([timing.first_token_s for timing in timings]),
        between_tokens_ms=_percentiles_ms(gaps_s),
        repeated_share=statistics.mean(timing.repeated_share for timing in timings),
    )


async def _run_once(
    client: Client, workload: Workload, on_reply: Callable[[], object]
) -> list[Timing]:
    async def request(delay_s: float) -> Timing:
        await asyncio.sleep(delay_s)
        timing = await client.complete(workload.num_prompt_tokens, workload.num_output_tokens)
        on_reply()
        return timing

    # Seeded, so that every server meets the same arrivals.
    generator, rate = random.Random(0), workload.arrivals_per_s
    gaps_s = [generator.expovariate(rate) if rate else 0 for _ in range(workload.num_requests - 1)]
    return await asyncio.gather(*map(request, itertools.accumulate(gaps_s, initial=0)))


def _rate(kind: str, run: Sequence[Timing]) -> float:
    first = run[0]
    if kind == "prefill":
        return first.num_prompt_tokens / first.first_token_s
    if kind == "decode" and len(first.arrivals_s) > 1:
        return (first.num_output_tokens - 1) / (first.arrivals_s[-1] - first.arrivals_s[0])
    duration_s = max(t.arrivals_s[-1] for t in run) - min(t.sent_s for t in run)
    return sum(timing.num_output_tokens for timing in run) / duration_s


def _percentiles_ms(values_s: list[float]) -> dict[int, float]:
    return {p: 1000 * float(np.percentile(values_s, p)) for p in PERCENTILES} if values_s else {}
