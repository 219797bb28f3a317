"""Runs the peers and us on each weight format. Arguments choose among the sections.

The engines take turns run by run, since a shared machine's speed drifts from minute to minute.
"""

import asyncio
import contextlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from rich.progress import Progress

from benchmarks.common import (
    LARGER_MODEL,
    MODEL,
    PEER_FORMATS,
    ROOT,
    describe_machine,
    median_and_range,
    start_peer,
    table,
    write_section,
)
from tokenmill.cli.bench.local import LocalServer, serve_locally
from tokenmill.cli.bench.run import Plan, run_bench
from tokenmill.cli.bench.workloads import CROWD, LONG, PREFILL, SOLO, Workload
from tokenmill.core.config import ModelConfig, Quantization

US = "Tokenmill"
PEERS = ("llama.cpp", "OpenVINO GenAI")
_COLOURS = {US: "#d9480f", PEERS[0]: "#868e96", PEERS[1]: "#ced4da"}


@dataclass(frozen=True)
class Section:
    model: str
    num_repeats: int
    columns: dict[str, tuple[Workload, str]]  # heading: the workload, and which of its rates

    @property
    def workloads(self) -> list[Workload]:
        return list(dict.fromkeys(workload for workload, _ in self.columns.values()))


_ALONE = {"solo": (SOLO, "decode"), "prefill": (PREFILL, "prefill")}
_WITH_CROWD = _ALONE | {"crowd": (CROWD, "output")}
SECTIONS = {
    "speed": Section(MODEL, 3, _WITH_CROWD),
    # The same, in a table of its own for a processor without AVX-512.
    "avx2": Section(MODEL, 2, _WITH_CROWD),
    "long": Section(MODEL, 1, {"prefill": (LONG, "prefill"), "decode": (LONG, "decode")}),
    "larger": Section(LARGER_MODEL, 1, _ALONE),
}
Rates = dict[str, float]  # by kind, as `Workload.rate` names them


@dataclass
class Contest:
    """One weight format's runs."""

    rates: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    bandwidths: list[tuple[float, float]] = field(default_factory=list)  # our share, and bytes/s
    versions: list[str] = field(default_factory=list)

    def rate(self, engine: str, heading: str) -> float:
        return statistics.median(self.rates[engine, heading])

    def lead(self, heading: str) -> float:
        return self.rate(US, heading) / max(self.rate(peer, heading) for peer in PEERS)

    def cell(self, engine: str, heading: str) -> str:
        rates = median_and_range(self.rates[engine, heading], ".1f")
        return f"{rates}, **{self.lead(heading):.2f}x**" if engine == US else rates

    def run_ours(self, server: LocalServer, workload: Workload) -> Rates:
        plan = Plan(workloads=[workload.name], num_repeats=1)
        report = asyncio.run(run_bench(server, plan, Progress(disable=True)))
        if report.solo_share_of_bandwidth and report.read_bytes_per_s:
            self.bandwidths.append((report.solo_share_of_bandwidth, report.read_bytes_per_s))
        (result,) = report.results
        return {"prefill": result.prompt_tokens_per_s or 0, workload.rate: result.tokens_per_s}


def run_peer(peer: Callable[..., Any], workload: Workload) -> Rates:
    num_in, num_out = workload.num_prompt_tokens, workload.num_output_tokens
    first_s, last_s = peer("time", workload.num_requests, num_in, num_out)
    return {
        "prefill": num_in / first_s,
        "decode": (num_out - 1) / (last_s - first_s),
        "output": workload.num_requests * num_out / last_s,
    }


def run_contest(section: Section, quantization: Quantization) -> Contest:
    contest, format = Contest(), PEER_FORMATS[quantization]
    config = ModelConfig(model=section.model, quantization=quantization, speculation="off")
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(start_peer(name, section.model, format)) for name in PEERS
        }
        server = stack.enter_context(serve_locally(config))
        contest.versions = [peer("describe") for peer in peers.values()]
        for workload in section.workloads * section.num_repeats:
            runs = {name: run_peer(peer, workload) for name, peer in peers.items()}
            runs[US] = contest.run_ours(server, workload)
            print(quantization, workload.name, runs, file=sys.stderr)
            for heading, (own, kind) in section.columns.items():
                for engine in runs if own == workload else ():
                    contest.rates[engine, heading].append(runs[engine][kind])
    return contest


def write_table(name: str, section: Section, contests: dict[Quantization, Contest]) -> None:
    rows, shares = [], []
    for quantization, contest in contests.items():
        for engine in (*PEERS, US):
            names = (
                [f"**{US}**", quantization]
                if engine == US
                else [engine, PEER_FORMATS[quantization]]
            )
            rows.append([*names, *(contest.cell(engine, heading) for heading in section.columns)])
        if contest.bandwidths:
            share, bytes_per_s = sorted(contest.bandwidths)[len(contest.bandwidths) // 2]
            shares.append(f"{quantization} {share:.0%} of {bytes_per_s / 1e9:.1f} GB/s")
    runs = (
        f"Median and range of {section.num_repeats} runs" if section.num_repeats > 1 else "One run"
    )
    method = f"{runs} on {describe_machine()}; {' and '.join(contest.versions)}."
    if shares:
        method += f" Share of the read bandwidth that our solo decode reaches: {', '.join(shares)}."
    write_section(name, table(["Tokens/s", "Weights", *section.columns], rows), method)


def draw_chart(section: Section, contests: dict[Quantization, Contest]) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    labels = [f"{ours} / {theirs}" for ours, theirs in PEER_FORMATS.items()]
    for axes, heading in zip(figure.subplots(1, 3), section.columns, strict=True):
        for offset, (engine, colour) in enumerate(_COLOURS.items(), start=-1):
            heights = [contest.rate(engine, heading) for contest in contests.values()]
            places = [group + 0.28 * offset for group in range(len(heights))]
            bars = axes.bar(places, heights, 0.26, color=colour, label=engine)
            axes.bar_label(bars, fmt="%.0f", size=8)
        axes.set_xticks(range(len(labels)), labels)
        axes.set(title=f"{heading}, tokens/s", yticks=[])
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenmill"}):
        figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for name in sys.argv[1:] or ("speed", "long", "larger"):
        contests = {q: run_contest(SECTIONS[name], q) for q in PEER_FORMATS}
        write_table(name, SECTIONS[name], contests)
        if name == "speed":
            draw_chart(SECTIONS[name], contests)
