"""What was written against a release, or stored by one, keeps working.

The files beside this one come from commit 776585e. Add to them at a release, and never edit them.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.released import surface
from tokenmill.cli.main import app
from tokenmill.server.settings import read_settings

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())


def accepts_calls_to(old, new):
    """Positions keep their meaning, defaults their values, and each new parameter is optional."""
    old_positions, new_positions = (
        [each for each in parameters if each.startswith("positional")] for parameters in (old, new)
    )
    return (
        new_positions[: len(old_positions)] == old_positions
        and set(old) <= set(new)
        and all(" = " in each or each.startswith("var_") for each in set(new) - set(old))
    )


@pytest.mark.parametrize(
    "new",
    [
        ["positional_or_keyword b", "positional_or_keyword a", "keyword_only c = 1"],
        ["positional_or_keyword a", "positional_or_keyword b", "keyword_only c = 2"],
        ["positional_or_keyword a", "positional_or_keyword b"],
        ["positional_or_keyword a", "positional_or_keyword b", "keyword_only c = 1", "keyword d"],
    ],
)
def test_a_broken_signature_is_noticed(new):
    old = ["positional_or_keyword a", "positional_or_keyword b", "keyword_only c = 1"]
    assert accepts_calls_to(old, [*old, "keyword_only d = None"])
    assert not accepts_calls_to(old, new)


def test_exports_and_their_signatures():
    found = surface.describe_python()
    assert not RELEASED["python"].keys() - found.keys()
    broken = {
        name: (old, found[name])
        for name, old in RELEASED["python"].items()
        if not accepts_calls_to(old, found[name])
    }
    assert not broken


def test_flags():
    found = surface.describe_flags()
    for command, flags in RELEASED["flags"].items():
        assert not set(flags) - set(found[command]), command


def test_routes(tiny):
    assert not set(RELEASED["routes"]) - set(surface.describe_routes(tiny("llama")))


def test_every_key_of_a_config_file_keeps_its_meaning():
    top = tomllib.loads((HERE / "config.toml").read_text())
    settings = read_settings((), {}, HERE / "config.toml")
    tables = [*top.pop("models"), top]
    groups = [*settings.models, (settings.listener, settings.server)]
    for table, (first, second) in zip(tables, groups, strict=True):
        for key, value in table.items():
            found = getattr(first if hasattr(first, key) else second, key)
            assert found == (tuple(value) if isinstance(value, list) else value), key


def test_a_batch_output_file_resumes(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(tiny("llama"))
    output = Path(shutil.copy(HERE / "batch_output.jsonl", tmp_path))
    stored = output.read_bytes()
    arguments = [str(HERE / "batch_input.jsonl"), "-o", output.name, "--model", "model"]
    result = CliRunner().invoke(app, ["batch", *arguments, "--threads", "1"])
    assert ": 4. Errors among them: 1." in result.stdout
    assert output.read_bytes().startswith(stored)
    last = json.loads(output.read_bytes().removeprefix(stored))
    assert (last["custom_id"], last["response"]["status_code"]) == ("é3", 200)
