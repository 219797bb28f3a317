import io
import subprocess

import pexpect
import pytest

from tests.support import checkpoints, scripted_events, servers
from tokenmill import TokenmillError
from tokenmill.cli.chat.clients import Piece, remote_client
from tokenmill.cli.chat.conversation import Conversation

FLAGS = ["--temperature", "0", "--max-tokens", "6", "--system", "Be brief."]


def test_a_model_and_a_url_hold_the_same_conversation(server):
    def ask(*turns):
        roles = ["system", "user", "assistant", "user"]
        contents = ["Be brief.", *turns]
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
        reply = server.client.chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=6
        )
        return reply.choices[0].message.content

    first = ask("I am Ada.")
    expected = [first, ask("I am Ada.", first, "Who am I?"), ask("Who am I?")]
    assert expected[1] != expected[2]
    for target in (checkpoints.SMOLLM, server.url):
        done = subprocess.run(
            [*servers.COMMAND, "chat", target, *FLAGS],
            input="\ufeffI am Ada.\r\n\r\nWho am I?\r\n/clear\r\nWho am I?".encode(),
            capture_output=True,
            check=True,
        )
        assert done.stdout.decode() == "".join(f"{answer}\n" for answer in expected)


def test_at_a_terminal_ctrl_c_stops_a_reply_and_an_error_loses_only_its_turn(server):
    program, *arguments = [*servers.COMMAND, "chat", server.url, "--temperature", "0"]
    with pexpect.spawn(program, arguments, timeout=servers.DEADLINE_S) as terminal:
        terminal.expect("> ")
        terminal.sendline("a b " * 300)
        terminal.expect(r"error: .*context.*> ")
        terminal.sendline("Tell a very long story.")
        terminal.expect(r"story\.\s+\S*\w+ ")
        terminal.sendintr()
        terminal.expect(r"Stopped\..*> ")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0


def test_reasoning_goes_aside_and_no_output_commands_the_terminal(monkeypatch, capsys):
    def stream_reply(messages):
        yield Piece(reasoning="[red]Hm\x1b[2J")
        yield Piece(text="\x1b]0;title\x07a\tb\r\n")

    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    Conversation(stream_reply, None).run()
    output = capsys.readouterr()
    assert output.out == "\ufffd]0;title\ufffda\tb\n\n"
    assert output.err.startswith("[red]Hm\ufffd[2J")


def test_a_failure_in_mid_reply_is_an_error():
    model = scripted_events.ScriptedEvents([TokenmillError("It broke.")])
    with (
        servers.serve_in_thread(model) as server,
        remote_client(server.url, None, None, {}) as stream_reply,
        pytest.raises(TokenmillError, match="It broke"),
    ):
        list(stream_reply([{"role": "user", "content": "Hi"}]))
