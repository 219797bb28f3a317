"""Runs every family and weight format in this version and in another, and lists what differs."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.common import ROOT


def record(python: Path, cases: dict[str, Any]) -> dict[str, dict[str, str]]:
    command = [str(python), "-P", str(Path(__file__).with_name("record.py"))]
    digests: dict[str, dict[str, str]] = json.loads(
        subprocess.check_output(command, input=json.dumps(cases), text=True)
    )
    return digests


def main(
    baseline: Annotated[Path, typer.Argument(help="A Python that has the other version.")],
    only: Annotated[str, typer.Option(help="Run the cases whose names hold this text.")] = "",
    folder: Annotated[Path, typer.Option(help="Keeps the checkpoints.")] = ROOT / "build/pins",
) -> None:
    if not (folder / "cases.json").exists():
        subprocess.run([sys.executable, "-m", "tests.support.pin_cases", folder], check=True)
    listed = json.loads((folder / "cases.json").read_text())
    if not (cases := {name: case for name, case in listed.items() if only in name}):
        sys.exit(f"No case has {only!r} in its name. The cases: {', '.join(listed)}.")
    expected, found = record(baseline, cases), record(Path(sys.executable), cases)
    changed = [name for name in cases if found[name] != expected[name]]
    for name in changed:
        requests = [key for key, digest in found[name].items() if digest != expected[name][key]]
        print(f"{name} differs: {', '.join(requests)}")
    print(f"{len(cases) - len(changed)} of {len(cases)} cases have the same bits.")
    sys.exit(bool(changed))


typer.run(main)
