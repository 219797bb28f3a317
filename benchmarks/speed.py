"""Runs the peers and us in turn, on each weight format. Arguments choose among the sections."""

import asyncio
import dataclasses
import sys
from dataclasses import dataclass

from matplotlib import rc_context
from matplotlib.figure import Figure
from rich.progress import Progress

from benchmarks.common import (
    LARGER_MODEL,
    MODEL,
    PEER_FORMATS,
    ROOT,
    ask_peer,
    describe_machine,
    table,
    write_section,
)
from tokenmill.bench.local import serve_locally
from tokenmill.bench.run import Plan, run_bench
from tokenmill.bench.workloads import CROWD, LONG, PREFILL, SOLO, Workload
from tokenmill.config import ModelConfig, Quantization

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
SECTIONS = {
    "speed": Section(MODEL, 2, _ALONE | {"crowd": (CROWD, "output")}),
    "long": Section(MODEL, 1, {"prefill": (LONG, "prefill"), "decode": (LONG, "decode")}),
    "larger": Section(LARGER_MODEL, 1, _ALONE),
}
Rates = dict[str, dict[str, float]]  # by engine and by column


def measure_us(section: Section, quantization: Quantization) -> tuple[dict[str, float], str | None]:
    config = ModelConfig(model=section.model, quantization=quantization, speculation="off")
    plan = Plan(workloads=[w.name for w in section.workloads], num_repeats=section.num_repeats)
    with serve_locally(config) as server:
        report = asyncio.run(run_bench(server, plan, Progress(disable=True)))
    results = {result.workload: result for result in report.results}
    rates = {
        heading: results[workload].tokens_per_s
        if rate == workload.rate
        else results[workload].prompt_tokens_per_s or 0
        for heading, (workload, rate) in section.columns.items()
    }
    if report.read_bytes_per_s is None:
        return rates, None
    share, gigabytes = report.solo_share_of_bandwidth, report.read_bytes_per_s / 1e9
    return rates, f"{quantization} {share:.0%} of {gigabytes:.1f} GB/s"


def measure_peer(section: Section, peer: str, format: str) -> tuple[dict[str, float], str]:
    workloads = [
        dataclasses.asdict(w) | {"num_repeats": section.num_repeats} for w in section.workloads
    ]
    answer = ask_peer(section.model, format, peer=peer, workloads=workloads)
    rates = {
        h: answer["rates"][workload.name][rate] for h, (workload, rate) in section.columns.items()
    }
    return rates, answer["version"]


def run_section(name: str, section: Section) -> dict[Quantization, Rates]:
    measured: dict[Quantization, Rates] = {}
    rows, shares, versions = [], [], {}
    for quantization, format in PEER_FORMATS.items():
        rates = measured[quantization] = {}
        for peer in PEERS:
            rates[peer], versions[peer] = measure_peer(section, peer, format)
            rows.append([peer, format, *(f"{rate:.1f}" for rate in rates[peer].values())])
        rates[US], share = measure_us(section, quantization)
        shares += [share] if share else []
        cells = [
            f"**{rate:.1f}** ({rate / max(rates[peer][heading] for peer in PEERS):.2f}x)"
            for heading, rate in rates[US].items()
        ]
        rows.append([f"**{US}**", quantization, *cells])
        print(name, quantization, rates, file=sys.stderr)
    runs = f"Median of {section.num_repeats} runs" if section.num_repeats > 1 else "One run"
    method = f"{runs} on {describe_machine()}; {' and '.join(versions.values())}."
    if shares:
        method += f" Share of the read bandwidth that our solo decode reaches: {', '.join(shares)}."
    write_section(name, table(["Tokens/s", "Weights", *section.columns], rows), method)
    return measured


def draw_chart(section: Section, measured: dict[Quantization, Rates]) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    labels = [f"{ours} / {theirs}" for ours, theirs in PEER_FORMATS.items()]
    for axes, heading in zip(figure.subplots(1, 3), section.columns, strict=True):
        for offset, (engine, colour) in enumerate(_COLOURS.items(), start=-1):
            heights = [rates[engine][heading] for rates in measured.values()]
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
    for name in sys.argv[1:] or SECTIONS:
        measured = run_section(name, SECTIONS[name])
        if name == "speed":
            draw_chart(SECTIONS[name], measured)
