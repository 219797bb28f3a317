"""Where a GPU's time goes, by kernel."""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import table

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_NUM_LISTED = 24
_NAME_CHARS = 40


class Profile(NamedTuple):
    busy_s: float  # while at least one kernel or copy ran
    kernels: str  # a table


def profile_kernels(work: Callable[[], object], device: torch.device) -> Profile:
    activity = getattr(torch.profiler.ProfilerActivity, device.type.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))  # far quicker than `key_averages`
        trace = json.loads(path.read_bytes())["traceEvents"]
    events = [(e["ts"], e["dur"], e["name"]) for e in trace if e.get("cat") in _GPU_CATEGORIES]
    if device.type == "cuda" and not events:
        raise RuntimeError("The profiler saw no kernel. CUPTI may be missing, or not permitted.")
    return summarize(sorted(events))


def summarize(events: Sequence[tuple[float, float, str]]) -> Profile:
    """Each is a start and a length in microseconds, and a name, in order of their starts.

    All matmuls have one name, so a kernel is listed with those before and after it.
    """
    names = ["", *(name[:_NAME_CHARS] for _, _, name in events), ""]
    spans = defaultdict[tuple[str, ...], list[tuple[float, float]]](list)
    busy_us, end_us = 0.0, -math.inf
    for index, (start_us, length_us, _) in enumerate(events):
        added_us = max(start_us + length_us - max(start_us, end_us), 0)  # kernels may overlap
        idle_us = max(start_us - end_us, 0) if index else 0
        spans[names[index + 1], names[index], names[index + 2]].append((added_us, idle_us))
        busy_us, end_us = busy_us + added_us, max(end_us, start_us + length_us)
    rows = []
    for key, own in sorted(spans.items(), key=lambda item: -np.sum(item[1])):
        mean_us, idle_us = np.mean(own, 0)
        share = mean_us * len(own) / busy_us
        rows.append((*key, len(own), f"{mean_us:.1f}", f"{idle_us:.1f}", f"{share:.1%}"))
    headings = ["Kernel", "After", "Before", "Calls", "Mean us", "Idle us before it", "Share"]
    return Profile(busy_us / 1e6, table(headings, rows[:_NUM_LISTED]))
