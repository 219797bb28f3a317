"""A chat at a terminal, with line editing and history."""

import os
import sys
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from tokenmill.cli.chat.attachments import attach_images
from tokenmill.cli.chat.conversation import Conversation
from tokenmill.cli.chat.slash_commands import COMMANDS, SETTINGS, run_command, unquote
from tokenmill.core.errors import TokenmillError

_keys = KeyBindings()


@_keys.add("enter")
def _send_unless_quoted(event: KeyPressEvent) -> None:
    """Only a message or a command's text can open with three quotes, so code can hold them."""
    buffer = event.current_buffer
    before, quotes, after = buffer.text.strip().partition('"""')
    is_opening = quotes and before.strip() in ("", "/system", "/set system")
    if is_opening and not after.endswith('"""'):
        buffer.newline(copy_margin=False)
    else:
        buffer.validate_and_handle()


@_keys.add("escape", "enter")
def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.newline(copy_margin=False)


def run_interactively(conversation: Conversation, keeps_history: bool) -> None:
    """An error loses only its turn."""
    words = dict.fromkeys(COMMANDS) | {"/set": set(SETTINGS)}
    session = PromptSession[str](
        "> ",
        prompt_continuation="  ",
        history=_open_history(conversation) if keeps_history else InMemoryHistory(),
        key_bindings=ConditionalKeyBindings(_keys, has_focus(DEFAULT_BUFFER)),
        completer=NestedCompleter.from_nested_dict(words),
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(sys.stderr),
    )
    conversation.note("/help lists the commands. Ctrl-C stops a reply, and /bye quits.")
    while True:
        try:
            line = session.prompt().strip()
            if line and not run_command(conversation, line):
                content, paths = attach_images(unquote(line))
                for path in paths:
                    conversation.note(f"Attached {path}.")
                conversation.answer(content)
        except KeyboardInterrupt:
            conversation.note("To quit, type /bye or press Ctrl-D.")
        except EOFError:
            return
        except TokenmillError as error:
            conversation.note(f"error: {error}", style="not dim red")


def _open_history(conversation: Conversation) -> History:
    """Only its owner can read the file."""
    state = os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()
    path = Path(state, "tokenmill", "chat_history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        conversation.note(f"Cannot keep the history in {path}: {error.strerror}.")
        return InMemoryHistory()
    return FileHistory(path)
