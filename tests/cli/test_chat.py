import base64
import contextlib
import os
import subprocess

import pexpect
import pytest
from typer.testing import CliRunner

from tests.support import checkpoints, scripted_events, servers
from tokenmill import TokenmillError
from tokenmill.cli.chat.attachments import attach_images
from tokenmill.cli.chat.clients import Piece, remote_client
from tokenmill.cli.chat.conversation import Conversation
from tokenmill.cli.main import app

FLAGS = ["--temperature", "0", "--max-tokens", "6", "--system", "Be brief."]
PROMPTING = "\x1b[?2004h"  # each prompt asks the terminal to mark what is pasted


def paste(text):
    return f"\x1b[200~{text}\x1b[201~"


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


@pytest.fixture(scope="module")
def scripted():
    model = scripted_events.ScriptedEvents(scripted_events.say("Noted."))
    with servers.serve_in_thread(model) as server:
        yield server.url, model.requests


@contextlib.contextmanager
def at_a_terminal(url, state, *flags):
    program, *arguments = [*servers.COMMAND, "chat", url, *flags]
    variables = os.environ | {"XDG_STATE_HOME": str(state), "TERM": "xterm"}
    variables["PROMPT_TOOLKIT_NO_CPR"] = "1"  # nothing here answers where the cursor is
    with pexpect.spawn(
        program, arguments, env=variables, timeout=servers.DEADLINE_S, encoding="utf-8"
    ) as terminal:
        terminal.delaybeforesend = None

        def enter(keys, shown):
            terminal.expect_exact(PROMPTING)
            terminal.send(keys)
            terminal.expect(shown)

        terminal.enter = enter
        yield terminal
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0


def test_a_question_is_answered_once_and_piped_text_is_one_document(scripted, tmp_path):
    url, requests = scripted
    (image := tmp_path / "secret.png").write_bytes(b"")
    document = f"\ufeff  one\r\n\r\n/clear\r\n{image}\r\n"
    for piped, expected in [
        ("", "Sum it up"),
        (document, f"  one\n\n/clear\n{image}\n\nSum it up"),
    ]:
        requests.clear()
        result = CliRunner().invoke(app, ["chat", url, "Sum", "it up"], input=piped.encode())
        assert (result.exit_code, result.stdout, result.stderr) == (0, "Noted.\n", "")
        assert [[m.content for m in r.prompt.messages] for r in requests] == [[expected]]
    result = CliRunner().invoke(app, ["chat", url, " "])
    assert result.exit_code == 1 and "The question is empty" in result.stderr


def test_at_a_terminal_ctrl_c_stops_a_reply_and_an_error_loses_only_its_turn(server, tmp_path):
    with at_a_terminal(server.url, tmp_path, "--temperature", "0", "--no-history") as terminal:
        terminal.enter(paste("a b " * 300) + "\r", "error: .*context")
        terminal.enter("Tell a very long story.\r", r"\?2004l.*\w+ \w+ ")
        terminal.sendintr()
        terminal.expect(r"Stopped\.")
        terminal.enter("half a line\x03", "To quit")
        terminal.enter("\x04", "")
    assert not list(tmp_path.iterdir())


def test_commands_lines_images_and_history_at_a_terminal(scripted, tmp_path):
    url, requests = scripted
    (image := tmp_path / "my cat.png").write_bytes(b"pixels")

    def ask(keys):
        terminal.enter(keys + "\r", "Noted")
        return requests[-1].prompt.messages

    with at_a_terminal(url, tmp_path) as terminal:
        terminal.enter("/help\r", "/system TEXT")
        terminal.enter("/sytem x\r", "Did you mean '/system'")
        terminal.enter('/system """Be\rbrief."""\r', "is set")
        terminal.enter("/set temperature -1\r", "error: temperature must be")
        terminal.enter("/set temp\t 0.5\r", "temperature is 0.5")
        terminal.enter("/set parameter num_predict 7\r", "max_tokens is 7")
        terminal.enter("/set format json\r", "format is json")
        terminal.enter("/set nothink\r", "think is off")
        assert [m.content for m in ask("world\x01hello ")] == ["Be\nbrief.", "hello world"]
        params = requests[-1].params
        assert (params.temperature, params.max_tokens) == (0.5, 7)
        assert params.structured_outputs.json_object
        assert requests[-1].prompt.template_kwargs == {"enable_thinking": False}

        terminal.enter("/set temperature\r", "has its default")
        assert ask('"""\rone\r\r  two\r"""')[-1].content == "one\n\n  two"
        assert requests[-1].params.temperature is None
        assert ask("one\x1b\rtwo")[-1].content == "one\ntwo"
        assert ask(paste('def f():\r    """'))[-1].content == 'def f():\n    """'
        assert ask("/usr/bin is what?")[-1].content == "/usr/bin is what?"
        last = ask(f"What is '{image}'")[-1]
        assert last.texts == ["What is"]
        assert last.images[0].source.endswith(base64.b64encode(b"pixels").decode())
        terminal.enter("/clear\r", "forgotten")
        terminal.enter("/system\r", "removed")
        assert [m.content for m in ask("Again")] == ["Again"]
        terminal.enter("/bye\r", "")

    assert (tmp_path / "tokenmill/chat_history").stat().st_mode & 0o777 == 0o600
    with at_a_terminal(url, tmp_path) as terminal:
        terminal.enter("", ">")
        terminal.send("\x12hello")
        terminal.expect("world")
        terminal.send("\r\r")
        terminal.expect("Noted")
        assert requests[-1].prompt.messages[-1].content == "hello world"
        terminal.enter("/bye\r", "")


def test_only_the_path_of_an_image_that_exists_is_attached(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("a.png", "b c.JPG", "notes.txt"):
        (tmp_path / name).write_bytes(b"1")
    for text, names in [
        ("What is in a.png?", ["a.png"]),
        (r"Compare ~/a.png, (./b\ c.JPG)", ["a.png", "b c.JPG"]),
        ('It\'s "b c.JPG" there', ["b c.JPG"]),
        ("Save it as out.png, like notes.txt and a.png.bak", []),
        ("Is ./typo.png like http://a.test/a.png?", []),
        ("a" * 5000 + ".png", []),
    ]:
        content, paths = attach_images(text)
        assert [path.name for path in paths] == names
        assert content == text if not names else len(content) == len(names) + 1
    assert caplog.messages == ["There is no file ./typo.png, so its name is sent as text."]


def test_reasoning_goes_aside_and_no_output_commands_the_terminal(capsys):
    def stream_reply(messages, options):
        yield Piece(reasoning="[red]Hm\x1b[2J")
        yield Piece(text="\x1b]0;title\x07a\tb\r\n")

    Conversation(stream_reply, None, {}).answer("Hi")
    output = capsys.readouterr()
    assert output.out == "\ufffd]0;title\ufffda\tb\n\n"
    assert output.err.startswith("[red]Hm\ufffd[2J")


def test_a_failure_in_mid_reply_is_an_error():
    model = scripted_events.ScriptedEvents([TokenmillError("It broke.")])
    with (
        servers.serve_in_thread(model) as server,
        remote_client(server.url, None, None) as stream_reply,
        pytest.raises(TokenmillError, match="It broke"),
    ):
        list(stream_reply([{"role": "user", "content": "Hi"}], {}))
