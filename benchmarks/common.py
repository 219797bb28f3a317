"""What the benchmarks share: the models, the peers, and the page that they write to."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenmill.checkpoints.locate import locate
from tokenmill.config import ModelConfig, Quantization
from tokenmill.resources import usable_cores

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PEER_FORMATS: dict[Quantization, str] = {"none": "F16", "int8": "Q8_0", "int4": "Q4_0"}

_PAGE = ROOT / "docs/performance.md"
_PEER_PYTHON = ROOT / ".venv-peers/bin/python"


def model_folder(model: str) -> Path:
    return locate(ModelConfig(model=model), vet=lambda checkpoint: None).folder


def gguf_file(model: str, format: str) -> Path:
    path = ROOT / "build/gguf" / f"{Path(model).name}-{format}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _run_peer_script("convert.py", model_folder(model), path, format)
    return path


def ask_peer(model: str, format: str, **job: Any) -> dict[str, Any]:
    job |= {"path": str(gguf_file(model, format)), "num_threads": usable_cores()}
    return dict(json.loads(_run_peer_script("run.py", input=json.dumps(job)).splitlines()[-1]))


def _run_peer_script(name: str, *arguments: object, input: str = "") -> str:
    command = [_PEER_PYTHON, ROOT / "benchmarks/peers" / name, *arguments]
    environment = os.environ | {"CI": "true"}  # which turns OpenVINO's telemetry off
    return subprocess.check_output(list(map(str, command)), input=input, text=True, env=environment)


def describe_machine() -> str:
    from tokenmill.backends.cpu import _native

    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {usable_cores()} cores, kernel set `{_native.usable_kernel_sets()[0]}`"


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
