"""Every program in examples/ runs, and prints what it should."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.servers import serve

_EXAMPLES = Path(__file__).parents[1] / "examples"
_OUTPUTS = {
    "agent_loop": r"(Call: get_temperature\(.*\)\nResult: .*celsius.*\n)+Answer: (?s:.+)",
    "async_streams": r"(?s)(?=.*cat\? length)(?=.*rain\? length)(What is [^\n]+\n){18}",
    "mount_in_fastapi": r".*Paris.*\n",
    "rag": r"Source: The Danube .*\nAnswer: (?s:.+)",
    "offline": r'(?s)Once upon a time.+"is_big":.+\n Paris: -\d\.\d\d\n Rome: -\d+\.\d\d\n',
}


@pytest.fixture
def rag_server():
    with serve(f"--config={_EXAMPLES / 'rag.toml'}", "--threads", 1) as running:
        yield running


@pytest.mark.parametrize("path", sorted(_EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example(path, request, monkeypatch, capsys):
    # The agent loop is a client. A small model stands in for the one that it suggests.
    arguments = [request.getfixturevalue("server").url] if path.stem == "agent_loop" else []
    arguments = [request.getfixturevalue("rag_server").url] if path.stem == "rag" else arguments
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr().out
    assert re.fullmatch(_OUTPUTS[path.stem], output), output
