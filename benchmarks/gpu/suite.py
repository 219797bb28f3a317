"""Runs a share of one test file, and writes each test's outcome as it comes."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from benchmarks.common import ROOT
from benchmarks.gpu.parts import Results

_FOLDER = ROOT / "tests/cuda"
_NEED_NO_GPU = ("compilation", "report")
# In how many processes a file runs, the most needed first. Every tile choice hangs on the first.
_NUM_SHARES = {"matmul": 5, "attention": 3, "sampler": 1, "rowwise": 1, "graphs": 2}
_NUM_SHARES |= {"exactness": 8, "models": 5, "stored_types": 3, "vision": 2}


def list_files() -> dict[str, int]:
    """Every file that needs a GPU, without "test_", and its number of shares."""
    names = sorted(path.stem.removeprefix("test_") for path in _FOLDER.glob("test_*.py"))
    return _NUM_SHARES | {name: 1 for name in names if name not in (*_NUM_SHARES, *_NEED_NO_GPU)}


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

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and self.index == 0:  # the file lacks a package
            self._write(report, "")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report, f" {report.duration:.1f} s")

    def _write(self, report: pytest.CollectReport | pytest.TestReport, time: str) -> None:
        line = f"{report.outcome.upper()} {report.nodeid}{time}"
        self.results.append("tests.txt", f"{line}\n{report.longreprtext}".rstrip())


def run_tests(results: Results, name: str, index: int, count: int) -> None:
    torch.set_num_threads(1)
    options = [f"--confcutdir={_FOLDER}", "--tb=short", "-v", "-p", "no:cacheprovider"]
    options += ["--disable-plugin-autoload", "-p", "no:faulthandler"]
    status = pytest.main([f"{_FOLDER}/test_{name}.py", *options], [_Share(results, index, count)])
    raise SystemExit(0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else int(status))


def summarize_tests(results: Results) -> None:
    lines = (results.folder / "tests.txt").read_text().splitlines()
    counts = Counter(line.partition(" ")[0] for line in lines)
    totals = (f"{counts[word.upper()]} {word}" for word in ("passed", "failed", "skipped"))
    results.report(f"- Tests: {', '.join(totals)}. Each is in tests.txt.")
