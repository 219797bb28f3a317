"""`make gpu-report`, in small form."""

import os
import shutil
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu import report, suite
from benchmarks.gpu.parts import Part, Results, run_parts
from benchmarks.gpu.profiling import summarize
from tests.support import interpreter
from tests.support.cuda import cases

ROOT = Path(__file__).parents[2]
ABSENT = """pydantic fastapi starlette uvicorn llguidance aiohttp typer transformers gguf httpx2
huggingface_hub rich anyio tokenmill.backends.cpu._native"""
SITE_SCRIPT = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
# An editable install's finder would come before this folder.
sys.meta_path = [own for own in sys.meta_path if "editable" not in repr(own).lower()]
{interpreter.SITE_SCRIPT}"""
REPORTED = {
    "tests": [" 0 failed"],
    "solo": ["8B, bfloat16", "1B", "int8", "int4"],
    "prefill": ["prefill of"],
    "crowd": ["requests", "busy"],
    "start": ["Start"],
    "tuning": ["fused_rope: "],
    "sweep": ["1 rows", "65 rows"],
}
SECTIONS = cases(["tests", "prefill", "sweep"], REPORTED)


def test_a_part_that_fails_or_hangs_stops_no_other(tmp_path):
    def hang():
        results.report("written before the hang")
        threading.Event().wait()

    results = Results(tmp_path)
    parts = [
        Part("raises", lambda: 1 / 0, 60),
        Part("crashes", lambda: os._exit(7), 60),
        Part("hangs", hang, 3),
        Part("works", lambda: results.report(os.environ["WORD"]), 60, {"WORD": "last"}),
    ]
    assert not run_parts(parts, results, 1, time.monotonic() + 600)
    assert not run_parts(parts[3:], results, 1, time.monotonic())
    lines = (tmp_path / "report.md").read_text().splitlines()
    expected = ["raises: failed", "crashes: failed with status 7", "written before the hang"]
    expected += ["hangs: out of time", "last", "works: not started"]
    assert all(words in line for words, line in zip(expected, lines, strict=True))
    assert "ZeroDivisionError" in (tmp_path / "log.txt").read_text()


def test_the_report_runs_every_test_file_that_needs_a_gpu(tmp_path):
    parts = report._Plan(Results(tmp_path), ["tests"], is_tiny=False).parallel_parts(60)
    names = [f"test_{part.name.split()[1]}" for part in parts]
    files = {path.stem for path in Path(__file__).parent.glob("test_*.py")}
    assert names[0] == "test_matmul"
    assert set(names) == files - {"test_compilation", "test_report"}


def test_a_file_that_lacks_a_package_is_listed(tmp_path, monkeypatch):
    (tmp_path / "test_optional.py").write_text("import pytest; pytest.importorskip('absent')")
    (tmp_path / "test_needy.py").write_text("import absent")
    monkeypatch.setattr(suite, "_FOLDER", tmp_path)
    results = Results(tmp_path)
    for name, succeeds in [("optional", True), ("needy", False)]:
        part = Part(name, partial(suite.run_tests, results, name, 0, 1), 600)
        assert run_parts([part], results, 1, time.monotonic() + 600) == succeeds
    suite.summarize_tests(results)
    assert "0 passed, 1 failed, 1 skipped" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "tests.txt").read_text().count("No module named 'absent'") == 2


def test_a_profile_counts_overlapping_kernels_once():
    profile = summarize([(0, 10, "norm"), (4, 36, "matmul"), (50, 10, "norm"), (52, 3, "end")])
    assert profile.busy_s == 50e-6
    assert profile.kernels.splitlines()[2:4] == [
        "| matmul | norm | norm | 1 | 30.0 | 0.0 | 60.0% |",
        "| norm | matmul | end | 1 | 10.0 | 10.0 | 20.0% |",
    ]


def test_a_bare_checkout_makes_the_report(tmp_path):
    """Without the extension, and with none of our dependencies but those that the docs name."""
    unbuilt = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "src/tokenmill", tmp_path / "tokenmill", ignore=unbuilt)
    for name in ("benchmarks", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "sitecustomize.py").write_text(SITE_SCRIPT)
    options = ["--tiny", "--jobs=1", "--limit-s=3000", "--only", *SECTIONS]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu.report", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    files = {path.name: path.read_text() for path in (tmp_path / "build/gpu-report").iterdir()}
    assert run.returncode == 0, run.stdout + run.stderr + files["log.txt"]
    for words in (words for section in SECTIONS for words in REPORTED[section]):
        assert words in files["report.md"]
    assert "PASSED tests/cuda/test_rowwise.py" in files["tests.txt"]
    assert "## 8B, prefill\n\n| Kernel |" in files["profiles.md"]
    assert ",persistent," in files["sweep.csv"]
    assert all(line.endswith(",same") for line in files["sweep.csv"].splitlines()[1:])
