"""Reads a reply's calls, from their format. It forgives the spacing, and evaluates nothing."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence

from tokenmill.core.events import CallPiece
from tokenmill.core.request import TOOL_NAME_CHARACTER
from tokenmill.pipeline.reader import MismatchError, Reader, Reading
from tokenmill.pipeline.schemas import Schema
from tokenmill.pipeline.tool_calls.format import ToolFormat

_HOLES = dict.fromkeys(["$name", "$id"], re.compile(f"{TOOL_NAME_CHARACTER}*"))


class CallParser:
    def __init__(
        self,
        format: ToolFormat,
        tools: Mapping[str, Schema],
        is_parallel: bool,
        reader: Reader,
        emit: Callable[[CallPiece], None],
    ) -> None:
        self._format = format
        self._tools = tools
        self._is_parallel = is_parallel
        self._reader = reader
        self._emit = emit
        self.num_begun = 0
        self.num_whole = 0

    def read(self) -> Reading[bool]:
        """False, with nothing read, if no call comes. Else it reads to the end of the reply."""
        format, reader = self._format, self._reader
        name = yield from self._read_head(format.opening)
        if name is None:
            return False
        while name is not None:
            yield from self._read_arguments(name)
            yield from self._read_any(format.tails)
            name = (
                (yield from self._read_head(format.separator or "")) if self._is_parallel else None
            )
        yield from reader.expect(format.closing)
        yield from reader.skip_blanks()  # so that it waits for the end of text
        return True

    def _read_head(self, before: str) -> Reading[str | None]:
        filled = yield from self._read_any([before + head for head in self._format.heads])
        return None if filled is None else filled["$name"]

    def _read_any(self, patterns: Sequence[str]) -> Reading[dict[str, str] | None]:
        for pattern in patterns:
            if (filled := (yield from self._reader.attempt(self._match(pattern)))) is not None:
                return filled
        return None

    def _match(self, pattern: str) -> Reading[dict[str, str]]:
        filled = yield from self._reader.expect(pattern, _HOLES)
        if "$name" in filled and filled["$name"] not in self._tools:
            raise MismatchError
        return filled

    def _read_arguments(self, name: str) -> Reading[None]:
        index, pieces = self.num_begun, []

        def emit(piece: str) -> None:
            if piece:
                pieces.append(piece)
                self._emit(CallPiece(index, piece))

        self.num_begun += 1
        self._emit(CallPiece(index, id=f"call_{secrets.token_hex(12)}", name=name))
        try:
            yield from self._format.arguments.read(self._tools[name], self._reader, emit)
            json.loads("".join(pieces))  # which can fail only if the source follows no grammar
        except (ValueError, RecursionError) as error:
            raise MismatchError from error
        self.num_whole += 1
