"""Reads a text that arrives piece by piece, as if it were all there.

A reading is a generator that yields whenever it must wait for the next piece.
"""

import re
from collections.abc import Callable, Collection, Generator, Mapping
from typing import TypeVar

BLANK = " \t\r\n"
HOLE = re.compile(r"(\$[a-z_]+)")

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Emit = Callable[[str], None]

_BLANKS = re.compile(f"[{BLANK}]*")
_WORD_OR_SIGN = re.compile(r"\w+|\S")


class MismatchError(Exception):
    """The text is not what was expected."""


class CutOffError(Exception):
    """The text ended where more was expected."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._num_attempts = 0
        self.is_closed = False  # no more text will come

    def feed(self, text: str) -> None:
        if not self._num_attempts:
            self._text, self._position = self._text[self._position :], 0
        self._text += text

    def attempt(self, reading: Reading[_T]) -> Reading[_T | None]:
        """None, with nothing read, if the text does not match."""
        start = self._position
        self._num_attempts += 1
        try:
            return (yield from reading)
        except MismatchError:
            self._position = start
            return None
        finally:
            self._num_attempts -= 1

    def peek(self, markers: Collection[str]) -> Reading[str | None]:
        """The marker that comes next, if one does. None of them starts another."""
        while True:
            start = self._position
            if found := next((m for m in markers if self._text.startswith(m, start)), None):
                return found
            if not any(m.startswith(self._text[start : start + len(m)]) for m in markers):
                return None
            yield from self._wait()

    def accept(self, *markers: str) -> Reading[str | None]:
        marker = yield from self.peek(markers)
        self.take(len(marker or ""))
        return marker

    def take(self, num_characters: int) -> str:
        taken = self._text[self._position : self._position + num_characters]
        self._position += len(taken)
        return taken

    def peek_character(self) -> Reading[str]:
        while self._position == len(self._text):
            yield from self._wait()
        return self._text[self._position]

    def read_character(self) -> Reading[str]:
        yield from self.peek_character()
        return self.take(1)

    def read_run(self, run: re.Pattern[str]) -> Reading[str]:
        """`run` is a class of characters, starred. Some other character must follow."""
        text = yield from self._read_run_or_end(run)
        yield from self.peek_character()
        return text

    def skip_blanks(self) -> Reading[str]:
        return self._read_run_or_end(_BLANKS)

    def expect(
        self, pattern: str, holes: Mapping[str, re.Pattern[str]] | None = None
    ) -> Reading[dict[str, str]]:
        """Returns what fills the holes, such as `$name`. Blanks may come and go, as in JSON.

        Those that end the pattern are left unread.
        """
        filled = {}
        for part in HOLE.split(pattern):
            if holes and part in holes:
                yield from self.skip_blanks()
                filled[part] = (yield from self.read_run(holes[part])).strip()
                continue
            for word in _WORD_OR_SIGN.findall(part):
                yield from self.skip_blanks()
                if not (yield from self.accept(word)):
                    raise MismatchError
        return filled

    def stream_until(self, markers: Collection[str], emit: Emit) -> Reading[str | None]:
        """Returns the first marker, unread; or None at the end, with a marker's start unread."""
        longest = max(map(len, markers), default=0)
        finder = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while not (found := finder.search(self._text, self._position)):
            text = self._text
            starts = range(max(self._position, len(text) - longest + 1), len(text))
            held = (i for i in starts if any(marker.startswith(text[i:]) for marker in markers))
            emit(self.take(next(held, len(text)) - self._position))
            if self.is_closed:
                return None
            yield
        emit(self.take(found.start() - self._position))
        return found[0]

    def stream_through(self, markers: Collection[str], emit: Emit) -> Reading[str]:
        """Reads the marker too, which must come."""
        marker = yield from self.stream_until(markers, emit)
        if marker is None:
            raise CutOffError
        return self.take(len(marker))

    def rest(self) -> str:
        return self.take(len(self._text))

    def _read_run_or_end(self, run: re.Pattern[str]) -> Reading[str]:
        pieces = []
        while True:
            found = run.match(self._text, self._position)
            pieces.append(self.take(len(found[0]) if found else 0))
            if self._position < len(self._text) or self.is_closed:
                return "".join(pieces)
            yield

    def _wait(self) -> Reading[None]:
        if self.is_closed:
            raise CutOffError
        yield
