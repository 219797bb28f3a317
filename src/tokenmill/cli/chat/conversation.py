"""Reads a line, streams the reply, and remembers both. Only the answers go to stdout."""

import contextlib
import sys
import time

from rich.console import Console

from tokenmill.cli.chat.clients import ChatClient
from tokenmill.cli.terminal import printable
from tokenmill.core.errors import TokenmillError

_HELP = "Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D quits."


class Conversation:
    def __init__(self, stream_reply: ChatClient, system_prompt: str | None) -> None:
        self._stream_reply = stream_reply
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._turns: list[dict[str, str]] = []
        self._stderr = Console(
            stderr=True, style="dim", markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def run(self) -> None:
        """At a terminal an error loses only its turn. In a pipe it ends the command."""
        is_interactive = sys.stdin.isatty()
        if is_interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (gives `input` editing and history)
            self._stderr.print(_HELP)
        while True:
            try:
                line = input("> " if is_interactive else "").removeprefix("\ufeff").strip()
            except (EOFError, KeyboardInterrupt):
                return
            try:
                if line == "/clear":
                    self._turns.clear()
                elif line:
                    self._answer(line)
            except TokenmillError as error:
                if not is_interactive:
                    raise
                self._stderr.print(printable(f"error: {error}"), style="not dim red")

    def _answer(self, question: str) -> None:
        turns = [*self._turns, {"role": "user", "content": question}]
        answer, ending, num_tokens, start_s = "", "", 0, time.perf_counter()
        try:
            with contextlib.closing(self._stream_reply([*self._opening, *turns])) as pieces:
                for piece in pieces:
                    self._stderr.print(printable(piece.reasoning), end="")
                    print(printable(piece.text), end="", flush=True)
                    answer += piece.text
                    num_tokens += piece.num_tokens
                    ending = ending or "Cut off at the token limit. " * piece.is_cut_off
        except KeyboardInterrupt:
            ending = "Stopped. "
        print(flush=True)
        if num_tokens:
            ending += (
                f"{num_tokens} tokens, {num_tokens / (time.perf_counter() - start_s):.1f} a second."
            )
        self._stderr.print(ending + "\n")
        self._turns = [*turns, {"role": "assistant", "content": answer}]
