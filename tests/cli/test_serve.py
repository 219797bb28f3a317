import dataclasses
import json
import socket
import subprocess
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from tests.support.checkpoints import GPT2
from tests.support.servers import run_command, serve
from tokenmill.cli.main import app
from tokenmill.core.settings import flag
from tokenmill.server.settings import GROUPS


def test_the_greeting_holds_a_request_that_works(server):
    assert "Kernel set: " in server.greeting
    command = server.greeting.partition("Try:")[2].replace("curl", "curl -s")
    reply = json.loads(subprocess.run(command, shell=True, capture_output=True).stdout)
    assert reply["choices"][0]["message"]["content"]


def test_flags_reach_the_model():
    template = "{% for m in messages %}{{ prefix }}{{ m.content }}{% endfor %}"
    flags = ["--served-model-name", "mine", "--chat-template", template, "--truncate"]
    flags += [
        "--kernels",
        "portable",
        "--threads",
        1,
        "--kv-cache-memory",
        "4MiB",
        "--dtype",
        "half",
    ]
    with serve(GPT2, *flags) as server:
        assert "Kernel set: portable. Threads: 1." in server.greeting
        (info,) = server.client.models.list()
        assert (info.id, info.root, info.max_model_len) == ("mine", GPT2, 96)
        body = {
            "messages": [{"role": "user", "content": " b"}],
            "chat_template_kwargs": {"prefix": "a"},
        }
        assert server.post("/tokenize", **body).json()["tokens"] == [64, 275]
        assert server.complete(prompt=[9] * 500, max_tokens=2)["usage"]["total_tokens"] == 96


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command("serve", tiny("llama"), "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert result.stderr.startswith("error: Cannot listen") and "--port" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-model-len", 701], "only 700 positions"),
        (["--kernels", "sparc"], "portable"),
    ],
)
def test_a_flag_that_does_not_suit_the_model_gets_a_short_message(tiny, flags, message):
    result = run_command("serve", tiny("llama"), "--port", 0, *flags)
    assert result.returncode != 0 and message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-num-batched-tokens", "0"], "positive whole number"),
        (["--kv-cache-memory", "lots"], "24MiB"),
        (["--device", "tpu"], "cpu"),
    ],
)
def test_a_bad_flag_gets_a_short_message(flags, message):
    result = CliRunner().invoke(app, ["serve", "never-read", *flags], catch_exceptions=False)
    assert result.exit_code != 0 and message in result.stderr


@pytest.mark.parametrize("name", ["serve", "chat", "batch", "bench", "inspect", "pull"])
def test_help_shows_every_flag_whole_in_80_columns(name):
    shown = CliRunner().invoke(app, [name, "--help"], terminal_width=80).stdout
    assert max(map(len, shown.splitlines())) <= 80 and "…" not in shown
    parameters = typer.main.get_command(app).commands[name].params
    flags = {s for p in parameters if not p.hidden for s in p.opts if s.startswith("--")}
    assert flags <= set(shown.replace(",", " ").split())
    if name != "pull":
        assert "--threads" in shown.partition("\nHardware and precision:\n")[2].split("\n\n")[0]


def test_the_reference_lists_every_setting():
    reference = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    settings = [f.name for group in GROUPS for f in dataclasses.fields(group) if f.metadata]
    assert [name for name in settings if f"`{flag(name)}`" not in reference] == []
