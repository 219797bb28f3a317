"""What the benchmarks share: the models, the peers, and the page that they write to."""

import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenmill.checkpoints.locate import locate
from tokenmill.core.config import ModelConfig, Quantization
from tokenmill.core.jobs import Job
from tokenmill.core.resources import usable_cores

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PEER_FORMATS: dict[Quantization, str] = {"none": "F16", "int8": "Q8_0", "int4": "Q4_0"}

_PAGE = ROOT / "docs/performance.md"
_PEER_PYTHON = ROOT / ".venv-peers/bin/python"


def model_folder(model: str) -> Path:
    return locate(ModelConfig(model=model), vet=lambda checkpoint: None).folder


def gguf_path(model: str, format: str) -> Path:
    folder = ROOT / "build/gguf"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{Path(model).name}-{format}.gguf"


def gguf_file(model: str, format: str) -> Path:
    if not (path := gguf_path(model, format)).exists():
        subprocess.run(_peer_command("convert.py", model_folder(model), path, format), check=True)
    return path


@contextlib.contextmanager
def start_peer(name: str, model: str, format: str) -> Iterator[Callable[..., Any]]:
    """Yields a function that calls a method of the peer's class in peers/run.py, by name."""
    with subprocess.Popen(
        _peer_command("run.py", name, gguf_file(model, format), usable_cores()),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"CI": "true"},  # which turns OpenVINO's telemetry off
    ) as process:

        def call(*method_and_arguments: object) -> Any:
            print(json.dumps(method_and_arguments), file=process.stdin, flush=True)
            # The peers' own logs come on the same stream.
            answer = next(line for line in process.stdout or () if line.startswith("answer "))
            return json.loads(answer.removeprefix("answer "))

        yield call


def _peer_command(script: str, *arguments: object) -> list[str]:
    return list(map(str, [_PEER_PYTHON, ROOT / "benchmarks/peers" / script, *arguments]))


def run_job(submit: Callable[[Job, Callable[[Any], None]], object], job: Job) -> None:
    is_done = threading.Event()
    submit(job, lambda update: is_done.set() if getattr(update, "ended_by", None) else None)
    is_done.wait()


def describe_machine() -> str:
    from tokenmill.backends.cpu import _native

    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    kernel_set = _native.usable_kernel_sets()[0]
    return f"{name}, {usable_cores()} cores, kernel set `{kernel_set}`"


def fastest_torch_dtype() -> str:
    """Without the instructions, bfloat16 takes torch several times longer."""
    from tokenmill.backends.cpu import _native

    return "bfloat16" if "avx512_bf16" in _native.usable_kernel_sets() else "float32"


def median_and_range(values: Sequence[float], form: str) -> str:
    spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{spread}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def write_section(name: str, *paragraphs: str) -> None:
    """Replaces what stands between the page's two markers for `name`."""
    start, end = f"<!-- {name} -->", f"<!-- end {name} -->"
    text = "\n\n".join(paragraphs)
    print(text)
    before, rest = _PAGE.read_text().split(start)
    _PAGE.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}")
