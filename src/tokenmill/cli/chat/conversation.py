"""A conversation's turns and settings. Only the answers go to stdout."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from tokenmill.cli.chat.clients import ChatClient, Content
from tokenmill.cli.terminal import printable


class Conversation:
    def __init__(
        self, stream_reply: ChatClient, system_prompt: str | None, options: Mapping[str, Any]
    ) -> None:
        self.system_prompt = system_prompt
        self.options = dict(options)
        self.turns: list[dict[str, Any]] = []
        self._stream_reply = stream_reply
        self._stderr = Console(
            stderr=True, style="dim", markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def note(self, text: str, style: str | None = None) -> None:
        self._stderr.print(printable(text), style=style)

    def answer(self, question: Content, shows_speed: bool = True) -> bool:
        """Streams the reply, and remembers both. False if Ctrl-C stopped it."""
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        turns = [*self.turns, {"role": "user", "content": question}]
        answer, notes, num_tokens, start_s = "", [], 0, time.perf_counter()
        is_thinking = is_cut_off = is_stopped = False
        try:
            with contextlib.closing(self._stream_reply([*system, *turns], self.options)) as pieces:
                for piece in pieces:
                    if piece.reasoning:
                        self._stderr.print(printable(piece.reasoning), end="")
                        is_thinking = True
                    if piece.text and is_thinking:
                        self._stderr.print("\n")
                        is_thinking = False
                    print(printable(piece.text), end="", flush=True)
                    answer += piece.text
                    num_tokens += piece.num_tokens
                    is_cut_off |= piece.is_cut_off
        except KeyboardInterrupt:
            is_stopped = True
        print(flush=True)
        if is_stopped or is_cut_off:
            notes.append("Stopped." if is_stopped else "Cut off at the token limit.")
        if num_tokens and shows_speed:
            speed = num_tokens / (time.perf_counter() - start_s)
            notes.append(f"{num_tokens} tokens, {speed:.1f} a second.")
        if notes:
            self.note(" ".join(notes) + "\n" * shows_speed)
        self.turns = [*turns, {"role": "assistant", "content": answer}]
        return not is_stopped
