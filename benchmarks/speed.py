"""Runs the peers and us on each weight format. Arguments choose among the sections.

The engines take turns run by run, since a shared machine's speed drifts from minute to minute.
"""

import asyncio
import contextlib
import math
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
PEERS = ("llama.cpp", "ik_llama.cpp", "OpenVINO GenAI")
_COLOURS = dict(zip((US, *PEERS), ("#d9480f", "#495057", "#868e96", "#ced4da"), strict=True))
# Most of the time would go to the slowest peers. So one that stays under this share of the best
# peer's rate is run again only in solo. It does not get the long prompt if that was in prefill.
_CONTENDING_SHARE = 0.75


@dataclass(frozen=True)
class Section:
    model: str
    repeats: dict[Workload, int]
    left_out: tuple[Quantization, Workload] | None = None  # as it takes too long
    too_large: Quantization | None = None  # for all peers to be in memory at once

    @property
    def columns(self) -> dict[str, tuple[Workload, str]]:
        return {heading: own for heading, own in _COLUMNS.items() if own[0] in self.repeats}

    @property
    def turns(self) -> list[Workload]:
        rounds = range(max(self.repeats.values()))
        return [workload for i in rounds for workload, count in self.repeats.items() if i < count]


_COLUMNS = {  # the workload, and which of its rates
    "solo": (SOLO, "decode"),
    "prefill": (PREFILL, "prefill"),
    "long prefill": (LONG, "prefill"),
    "long decode": (LONG, "decode"),
    "crowd": (CROWD, "output"),
}
SECTIONS = {
    "speed": Section(MODEL, {SOLO: 3, PREFILL: 3, LONG: 2, CROWD: 2}),
    "larger": Section(
        LARGER_MODEL, {SOLO: 3, PREFILL: 2, LONG: 1}, left_out=("none", LONG), too_large="none"
    ),
}
Rates = dict[str, float]  # by kind, as `Workload.rate` names them


@dataclass
class Contest:
    """One weight format's runs."""

    rates: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    versions: list[str] = field(default_factory=list)

    def rate(self, engine: str, heading: str) -> float:
        return statistics.median(self.rates[engine, heading] or [0])

    def best_peer_rate(self, heading: str) -> float:
        return max(self.rate(peer, heading) for peer in PEERS)

    def contends(self, peer: str, workload: Workload) -> bool:
        heading = (PREFILL if workload == LONG else workload).name
        best = max(self.rates[peer, heading], default=math.inf)
        return workload == SOLO or best >= _CONTENDING_SHARE * self.best_peer_rate(heading)

    def cell(self, engine: str, heading: str) -> str:
        if not (rates := self.rates[engine, heading]):
            return ""
        text = median_and_range(rates, ".0f" if min(rates) >= 100 else ".1f")
        lead = self.rate(US, heading) / self.best_peer_rate(heading)
        return f"{text}, **{lead:.2f}x**" if engine == US else text

    def run_ours(self, server: LocalServer, workload: Workload) -> Rates:
        plan = Plan(workloads=[workload.name], num_repeats=1)
        report = asyncio.run(run_bench(server, plan, Progress(disable=True)))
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
    contest = Contest()
    for names in (PEERS[:2], PEERS[2:]) if quantization == section.too_large else (PEERS,):
        take_turns(contest, section, quantization, names)
    return contest


def take_turns(
    contest: Contest, section: Section, quantization: Quantization, names: tuple[str, ...]
) -> None:
    format = PEER_FORMATS[quantization]
    config = ModelConfig(model=section.model, quantization=quantization, speculation="off")
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(start_peer(name, section.model, format)) for name in names
        }
        server = stack.enter_context(serve_locally(config))
        contest.versions += [peer("describe") for peer in peers.values()]
        for workload in section.turns:
            if (quantization, workload) == section.left_out:
                continue
            runs = {
                name: run_peer(peer, workload)
                for name, peer in peers.items()
                if contest.contends(name, workload)
            }
            runs[US] = contest.run_ours(server, workload)
            print(quantization, workload.name, runs, file=sys.stderr)
            for heading, (own, kind) in section.columns.items():
                for engine in runs if own == workload else ():
                    contest.rates[engine, heading].append(runs[engine][kind])


def write_table(name: str, section: Section, contests: dict[Quantization, Contest]) -> None:
    rows = []
    for quantization, contest in contests.items():
        for engine in (*PEERS, US):
            names = (
                [f"**{US}**", quantization]
                if engine == US
                else [engine, PEER_FORMATS[quantization]]
            )
            rows.append([*names, *(contest.cell(engine, heading) for heading in section.columns)])
    method = f"On {describe_machine()}; {'; '.join(contest.versions)}."
    write_section(name, table(["Tokens/s", "Weights", *section.columns], rows), method)


def draw_chart(section: Section, contests: dict[Quantization, Contest]) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    labels = [f"{ours} / {theirs}" for ours, theirs in PEER_FORMATS.items()]
    for axes, heading in zip(figure.subplots(1, 3), section.columns, strict=False):
        for offset, (engine, colour) in enumerate(_COLOURS.items()):
            heights = [contest.rate(engine, heading) for contest in contests.values()]
            places = [group + 0.22 * (offset - 1.5) for group in range(len(heights))]
            bars = axes.bar(places, heights, 0.2, color=colour, label=engine)
            axes.bar_label(bars, [f"{height:.0f}" if height else "" for height in heights], size=7)
        axes.set_xticks(range(len(labels)), labels)
        axes.set(title=f"{heading}, tokens/s", yticks=[])
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenmill"}):
        figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        contests = {q: run_contest(SECTIONS[name], q) for q in PEER_FORMATS}
        write_table(name, SECTIONS[name], contests)
        if name == "larger":
            draw_chart(SECTIONS[name], contests)
