"""Runs a share of one test file, and writes each test's outcome as it comes."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from benchmarks.common import ROOT
from benchmarks.gpu.parts import Results


@dataclass(eq=False)
class _Share:
    """A pytest plugin. A share's tests are neighbours, since those have fixtures in common."""

    results: Results
    index: int
    count: int

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        start, stop = (len(items) * i // self.count for i in (self.index, self.index + 1))
        items[:] = items[start:stop]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            line = f"{report.outcome.upper()} {report.nodeid} {report.duration:.1f} s"
            self.results.append("tests.txt", f"{line}\n{report.longreprtext}".rstrip())


def run_tests(results: Results, name: str, index: int, count: int) -> None:
    torch.set_num_threads(1)
    folder = ROOT / "tests/cuda"
    options = [f"--confcutdir={folder}", "--tb=short", "-v", "-p", "no:cacheprovider"]
    options += ["--disable-plugin-autoload", "-p", "no:faulthandler"]
    status = pytest.main([f"{folder}/test_{name}.py", *options], [_Share(results, index, count)])
    raise SystemExit(int(status))


def summarize_tests(results: Results) -> None:
    lines = (results.folder / "tests.txt").read_text().splitlines()
    counts = Counter(line.partition(" ")[0] for line in lines)
    totals = (f"{counts[word.upper()]} {word}" for word in ("passed", "failed", "skipped"))
    results.report(f"- Tests: {', '.join(totals)}. Each is in tests.txt.")
