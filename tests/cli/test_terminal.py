"""The command's standard streams, in real processes."""

import json
import os
import subprocess

import pytest

from tests.support import scripted_events
from tests.support.servers import COMMAND, DEADLINE_S, serve_in_thread
from tokenmill.core.errors import TokenmillError

ESCAPE = "\x1b]0;title\x07\x9b2J"
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def run(*arguments, redirect="", variables=None, **options):
    shell = ["sh", "-c", f'exec "$@" {redirect}', "sh"] if redirect else []
    command = [*shell, *COMMAND, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    environment = os.environ | (variables or {})
    return subprocess.run(command, env=environment, timeout=DEADLINE_S, **options)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
def test_a_full_output_gets_one_line(tiny):
    for arguments in (["--help"], ["inspect", tiny("llama")]):
        result = run(*arguments, redirect="> /dev/full")
        assert result.returncode == 1 and b"Traceback" not in result.stderr
        assert result.stderr.endswith(b"error: Cannot write the output: No space left on device.\n")


def test_a_closed_stream_is_no_crash(server):
    reader, writer = os.pipe()
    os.close(reader)
    result = run("--version", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")
    result = run("chat", server.url, redirect="<&- >&-")
    assert (result.returncode, result.stderr) == (0, b"")


def test_an_ascii_locale_passes_any_text(tiny, tmp_path):
    (folder := tmp_path / "modèle").symlink_to(tiny("llama"))
    body = {"model": "né", "prompt": [5], "max_tokens": 1}
    line = {"custom_id": 1, "url": "/v1/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    flags = ["-o", tmp_path / "réponses", "--model", folder, "--served-model-name", "né"]
    result = run("batch", tmp_path / "in", *flags, "--threads", 1, variables=ASCII_LOCALE)
    assert "réponses: 1. Errors among them: 0." in result.stdout.decode()


def test_an_output_in_a_narrow_encoding_escapes_what_it_lacks(server):
    flags = ["--temperature", 0, "--max-tokens", 12]
    question = "Repeat this: naïve 日本\n".encode()
    result = run(
        "chat", server.url, *flags, input=question, variables={"PYTHONIOENCODING": "ascii"}
    )
    assert result.returncode == 0 and result.stdout.isascii() and b"\\" in result.stdout


def test_no_file_and_no_server_commands_the_terminal(tiny, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"body": {"model": f"./{ESCAPE}"}}))
    (folder := tmp_path / f"model{ESCAPE}").symlink_to(tiny("llama"))
    output = ["-o", tmp_path / f"out{ESCAPE}", "--threads", 1]
    results = [run("batch", tmp_path / "in", *output)]  # an error
    good = {"custom_id": 1, "url": "/v1/completions", "body": {"prompt": [5], "max_tokens": 1}}
    (tmp_path / "in").write_text(json.dumps(good))
    results.append(run("batch", tmp_path / "in", *output, "--model", folder))  # stdout
    results.append(
        run("serve", "./none", "--port", 0, variables={f"TOKENMILL_{ESCAPE}": "1"})
    )  # the log
    for result in results:
        written = (result.stdout + result.stderr).decode()
        assert "\ufffd]0;title\ufffd\ufffd2J" in written and "\x1b" not in written
    with serve_in_thread(scripted_events.ScriptedEvents([TokenmillError(ESCAPE)])) as server:
        result = run("chat", server.url, input=b"Hi\n")
    assert b"]0;title" in result.stderr and b"\x1b" not in result.stderr
