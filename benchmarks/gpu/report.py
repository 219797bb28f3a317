"""Everything that is to be learnt from a GPU, in one run that needs no one watching.

First the tests run and the kernels compile, in parallel. Then each timed part has the GPU alone.
"""

import argparse
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from benchmarks.common import ROOT
from benchmarks.gpu import suite, sweep
from benchmarks.gpu.parts import Part, Results, run_parts
from benchmarks.gpu.shapes import LLAMA_1B, LLAMA_8B, QWEN3, Shape
from benchmarks.gpu.workloads import TINY, WORKLOADS, Sizes, Workloads
from tokenmill.backends.cuda.availability import check_gpus
from tokenmill.backends.cuda.kernels import tuning
from tokenmill.core.config import Quantization

_SECTIONS = ("tests", *WORKLOADS, "tuning", "sweep")
_MAX_JOBS = 16  # each takes up to 3 GiB of the GPU
_FILES = ("report.md", "tests.txt", "profiles.md", "sweep.csv", "log.txt")
_PARALLEL_SHARE = 0.45  # of the time, at most
_SHAPES = {"8B": LLAMA_8B, "1B": LLAMA_1B, "Qwen3": QWEN3}


class Trial(NamedTuple):
    model: str
    quantization: Quantization
    options: str  # of kernels/tuning.py, or "mma"

    def __str__(self) -> str:
        format = "bfloat16" if self.quantization == "none" else self.quantization
        return f"{self.model} {format}, {self.options or 'no options'}"

    @property
    def environment(self) -> dict[str, str]:
        """Triton's own switch keeps every tile from using wgmma."""
        return {"DISABLE_MMA_V3": "1"} if self.options == "mma" else {tuning.VARIABLE: self.options}


_ALL = "persistent,split_k,prefetch,fused_rope"
_SINGLES = ("", "tma", "persistent", "split_k", "pdl", "prefetch", "fused_rope", "wgmma", "mma")
_TRIALS = [
    *(Trial("8B", "none", options) for options in (*_SINGLES, _ALL)),
    *(Trial("8B", "int4", options) for options in ("", "split_k", _ALL)),
    *(Trial("8B", "int8", options) for options in ("", _ALL)),
    *(Trial("1B", "none", options) for options in ("", _ALL)),
]


@dataclass(frozen=True)
class _Plan:
    results: Results
    sections: Sequence[str]
    is_tiny: bool

    def parallel_parts(self, limit_s: float) -> Iterator[Part]:
        first, *others = [("rowwise", 1)] if self.is_tiny else suite.list_files().items()
        yield from self._test_parts([first], limit_s)
        trials = self._trials if "tuning" in self.sections else []
        if set(WORKLOADS) & set(self.sections) and not self.is_tiny:
            trials = [
                *(own for own in _TRIALS if not own.options),
                *trials,
                Trial("Qwen3", "none", ""),
            ]
        for trial in dict.fromkeys(trials):
            work = partial(self._compile, _SHAPES[trial.model], trial.quantization)
            yield Part(f"compile {trial}", work, limit_s, trial.environment)
        yield from self._sweep_parts(is_timed=False, limit_s=limit_s)
        yield from self._test_parts(others, limit_s)

    def timed_parts(self) -> Iterator[Part]:
        """The most needed first. A limit is about three times what the part should take."""
        slack = 100 if self.is_tiny else 1
        yield from self._benchmark_parts(solo=120 * slack, prefill=45 * slack)
        for trial in self._trials if "tuning" in self.sections else ():
            yield Part(f"time {trial}", partial(self._time, trial), 25 * slack, trial.environment)
        yield from self._sweep_parts(is_timed=True, limit_s=30 * slack)
        yield from self._benchmark_parts(crowd=75 * slack, start=60 * slack)

    def describe_gpu(self) -> None:
        check_gpus(1)
        workloads = self._workloads()
        self.results.report(
            f"# {workloads.gpu_name}\n\ntorch {torch.__version__}, Triton {triton.__version__}. "
            f"A copy moves {workloads.bytes_per_s / 1e9:,.0f} GB/s.\n"
        )
        if self.is_tiny:
            self.results.report("This is a rehearsal on tiny models. Its figures mean nothing.\n")

    @property
    def _trials(self) -> list[Trial]:
        return [Trial("8B", "none", _ALL)] if self.is_tiny else _TRIALS

    def _test_parts(self, counts: Sequence[tuple[str, int]], limit_s: float) -> Iterator[Part]:
        environment = {"ALL_GPU_CASES": "" if self.is_tiny else "1"}
        for name, count in counts if "tests" in self.sections else ():
            for index in range(count):
                work = partial(suite.run_tests, self.results, name, index, count)
                yield Part(f"test {name} {index + 1}/{count}", work, limit_s, environment)

    def _benchmark_parts(self, **limits_s: float) -> Iterator[Part]:
        for name, limit_s in limits_s.items():
            if name in self.sections:
                yield Part(f"benchmark {name}", partial(self._benchmark, name), limit_s)

    def _sweep_parts(self, is_timed: bool, limit_s: float) -> Iterator[Part]:
        sweeps = sweep.TINY_SWEEPS if self.is_tiny else sweep.SWEEPS
        for name, own in sweeps.items() if "sweep" in self.sections else ():
            work = partial(sweep.run_sweep, self.results, own, is_timed)
            yield Part(f"{'sweep' if is_timed else 'compile'} {name}", work, limit_s)

    def _workloads(self) -> Workloads:
        sizes = TINY if self.is_tiny else replace(Sizes(), num_repeats=3)
        return Workloads(sizes, partial(self.results.append, "profiles.md"))

    def _compile(self, shape: Shape, quantization: Quantization) -> None:
        self._workloads().fill_kernel_cache(shape, quantization)

    def _benchmark(self, name: str) -> None:
        self._report_warnings()
        for row in getattr(self._workloads(), name)():
            self.results.report("- {}: {}, {} (target: {}).".format(*row))

    def _time(self, trial: Trial) -> None:
        self._report_warnings()
        figures = self._workloads().try_options(_SHAPES[trial.model], trial.quantization)
        self.results.report(f"- {trial}: {figures}.")

    def _report_warnings(self) -> None:
        """Such as that of the check at start."""
        handler = logging.FileHandler(self.results.folder / "report.md")
        handler.setLevel(logging.WARNING)
        handler.setFormatter(logging.Formatter("- **Warning**, for the next line: %(message)s"))
        logging.getLogger("tokenmill.backends.cuda.backend").addHandler(handler)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Tests, times and tunes the CUDA backend.")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-report", help="A folder.")
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    parser.add_argument("--limit-s", type=float, default=460, help="For the whole report.")
    num_jobs = min(len(os.sched_getaffinity(0)), _MAX_JOBS)
    parser.add_argument("--jobs", type=int, default=num_jobs, help="Parallel processes.")
    parser.add_argument("--tiny", action="store_true", help="Only show that everything runs.")
    options = parser.parse_args(arguments)
    started_s, results = time.monotonic(), Results(options.out)
    end_s, plan = started_s + options.limit_s, _Plan(results, options.only, options.tiny)
    results.folder.mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        (results.folder / name).write_text(f"{sweep.COLUMNS}\n" * (name == "sweep.csv"))

    if not run_parts([Part("find the GPU", plan.describe_gpu, 60)], results, 1, end_s):
        print((results.folder / "log.txt").read_text().strip().splitlines()[-1], file=sys.stderr)
        return 1
    timed = list(plan.timed_parts())
    limit_s = options.limit_s * (_PARALLEL_SHARE if timed else 1)
    is_good = run_parts(plan.parallel_parts(limit_s), results, options.jobs, started_s + limit_s)
    if "tests" in options.only:
        suite.summarize_tests(results)
    is_good &= run_parts(timed, results, 1, end_s)
    results.report(f"\nThe report took {time.monotonic() - started_s:.0f} s.")
    print(f"\n{(results.folder / 'report.md').read_text()}Its files are in {results.folder}.")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
