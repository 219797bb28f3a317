"""Reads the input, one line at a time."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json

from tokenmill.core.errors import TokenmillError
from tokenmill.server.api.wire import MAX_BODY_BYTES

MAX_LINE_CHARACTERS = MAX_BODY_BYTES
# How UTF-16 and UTF-32 start when they are read as UTF-8, with a byte order mark or without.
_WIDE_STARTS = ("\udcff\udcfe", "\udcfe\udcff", "\0\0", "{\0", "\0{")


@dataclass(frozen=True)
class Line:
    number: int
    content: bytes | None  # None if it is too long
    digest: str  # of the line, its place and the model's settings


def read_lines(path: Path, model_key: str) -> Iterator[Line]:
    for place, (number, text, is_whole) in enumerate(_filled_lines(path)):
        content = text.encode(errors="surrogateescape")
        digest = hashlib.sha256(f"{model_key} {place} ".encode() + content).hexdigest()
        yield Line(number, content if is_whole else None, digest[:32])


def count_lines(path: Path) -> int | None:
    """None for a pipe, which can be read only once."""
    return sum(1 for _ in _filled_lines(path)) if path.is_file() else None


def find_model_name(path: Path) -> str:
    """The first that a line names."""
    for _, text, _ in _filled_lines(path) if path.is_file() else ():
        with contextlib.suppress(ValueError):
            match from_json(text.encode()):
                case {"body": {"model": str(name)}}:
                    return name
    raise TokenmillError(f"Found no model in {path}. Name one with --model.")


def _filled_lines(path: Path) -> Iterator[tuple[int, str, bool]]:
    # Bytes that are not UTF-8 pass through, so that they spoil only their own line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number in itertools.count(1):
            if not (start := file.readline(MAX_LINE_CHARACTERS + 1)):
                return
            if number == 1 and start.startswith(_WIDE_STARTS):
                raise TokenmillError(f"{path} is not UTF-8 text. Save it as UTF-8.")
            piece, is_whole = start, True
            while len(piece) > MAX_LINE_CHARACTERS and not piece.endswith("\n"):
                piece, is_whole = file.readline(MAX_LINE_CHARACTERS + 1), False
            if start.strip() or not is_whole:
                yield number, start.strip(), is_whole
