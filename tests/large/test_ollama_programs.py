"""Ollama's own program, as the writer of a store and as our client, and its JavaScript client."""

import os
import shutil
import subprocess
from pathlib import Path

import ollama
import pexpect
import pytest

from benchmarks.beside_ollama import ollama_environment, real_ollama
from tests.support.checkpoints import SMOLLM, real_folder
from tests.support.servers import DEADLINE_S, serve, wait_until

pytestmark = [
    pytest.mark.skipif(os.environ.get("LARGE_MODELS") != "1", reason="set LARGE_MODELS=1"),
    pytest.mark.skipif(not shutil.which("ollama"), reason="needs the ollama program"),
]

MODELFILES = {
    "smol": '''FROM ./weights
TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""''',
    "me/Guide:v1": """FROM smol
SYSTEM You are a travel guide.
MESSAGE user What is the capital of Italy?
MESSAGE assistant It is Rome.
PARAMETER temperature 0
PARAMETER repeat_penalty 1.0
PARAMETER num_predict 8""",
}
QUESTION = "What is the capital of France?"


def run(home, url, *arguments, **options):
    done = subprocess.run(
        ["ollama", *arguments],
        env=ollama_environment(home, url),
        cwd=home,
        capture_output=True,
        text=True,
        timeout=5 * DEADLINE_S,
        **{"input": ""} | options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Ollama's home, and what its own server lists and answers."""
    home = tmp_path_factory.mktemp("ollama")
    shutil.copytree(real_folder(SMOLLM), home / "weights")
    with real_ollama(home) as url:
        for name, modelfile in MODELFILES.items():
            (home / "Modelfile").write_text(modelfile)
            run(home, url, "create", name)
        client = ollama.Client(url)
        reply = client.generate("me/Guide:v1", QUESTION, options={"num_thread": 1})
        return home, client.list().models, reply


@pytest.fixture(scope="module")
def ours(original):
    home = original[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(home / "models"))
        with serve(f"--download-dir={home}/no-cache", "--threads", 1) as running:
            running.ollama = lambda *words, **options: run(home, running.url, *words, **options)
            yield running


def test_a_store_that_ollama_wrote_gives_the_same_list_and_the_same_reply(original, ours):
    _, listed, expected = original
    client = ollama.Client(ours.url)
    assert {m.model: m.digest for m in client.list().models} == {m.model: m.digest for m in listed}
    reply = client.generate("me/guide:v1", QUESTION)
    assert "Paris" in reply.response
    assert (reply.response, reply.prompt_eval_count) == (
        expected.response,
        expected.prompt_eval_count,
    )


def test_the_program_is_a_client(original, ours):
    assert "smol:latest" in ours.ollama("list")
    assert "travel guide" in ours.ollama("show", "me/Guide:v1")
    assert "Paris" in ours.ollama("run", "me/Guide:v1", "Answer this.", input=QUESTION)
    ours.ollama("pull", "smol")
    assert "100% CPU" in ours.ollama("ps")
    ours.ollama("stop", "me/Guide:v1")
    wait_until(lambda: "Guide" not in ours.ollama("ps"))

    variables = ollama_environment(original[0], ours.url)
    with pexpect.spawn("ollama run me/Guide:v1", env=variables, timeout=DEADLINE_S) as terminal:
        terminal.expect(">>> ")
        terminal.send(QUESTION + "\r")
        terminal.expect("Paris.*>>> ")
        terminal.send("/bye\r")
        terminal.expect(pexpect.EOF)


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_the_javascript_client(ours, tmp_path):
    subprocess.run(["npm", "install", "--no-audit", "--prefix", tmp_path, "ollama"], check=True)
    script = shutil.copy(Path(__file__).with_name("ollama_client.mjs"), tmp_path)
    subprocess.run(["node", script, ours.url, "smol:latest"], check=True, timeout=DEADLINE_S)
