"""Reads a reply's calls, from their format. It forgives the spacing, and evaluates nothing."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence

from tokenmill.core.events import CallPiece
from tokenmill.core.request import TOOL_NAME_CHARACTER
from tokenmill.pipeline.reader import MismatchError, Reader, Reading
from tokenmill.pipeline.tool_calls.arguments.json import copy_object
from tokenmill.pipeline.tool_calls.format import NAME_LAST, ToolFormat
from tokenmill.pipeline.tool_calls.parameters import Parameters

_HOLES = dict.fromkeys(["$name", "$id"], re.compile(f"{TOOL_NAME_CHARACTER}*"))


class CallParser:
    def __init__(
        self,
        format: ToolFormat,
        tools: Mapping[str, Parameters],
        is_parallel: bool,
        reader: Reader,
        emit: Callable[[CallPiece], None],
    ) -> None:
        self._format = format
        self._tools = tools
        self._is_parallel = is_parallel
        self._reader = reader
        self._emit = emit
        self._pieces: list[str] = []  # of the latest call's arguments
        self.num_begun = 0
        self.num_whole = 0

    def read(self) -> Reading[bool]:
        """False, with nothing read, if no call comes. Else it reads to the end of the reply."""
        format, reader = self._format, self._reader
        for opening in format.openings:
            if (yield from self._read_call(opening)):
                break
        else:
            return False
        while self._is_parallel and (yield from self._read_call(format.separator or "")):
            pass
        yield from reader.expect(format.closing)
        yield from reader.skip_blanks()  # so that it waits for the end of text
        return True

    def _read_call(self, before: str) -> Reading[bool]:
        format, reader = self._format, self._reader
        if filled := (yield from self._read_any([before + head for head in format.heads])):
            parameters = self._tools[filled["$name"]]
            self._begin(filled["$name"])
            reading = format.arguments.read(parameters, reader, self._add_arguments)
            try:
                yield from reading
            except (ValueError, RecursionError) as error:
                raise MismatchError from error
        elif call := (yield from reader.attempt(self._read_with_name_last(before))):
            self._begin(call[0])
            self._add_arguments(call[1])
        else:
            return False
        self._end()
        yield from self._read_any(format.tails)
        return True

    def _read_with_name_last(self, before: str) -> Reading[tuple[str, str]]:
        """The name and the arguments, which cannot stream before the name is known."""
        heads = [before + head for head in self._format.nameless_heads]
        if (yield from self._read_any(heads)) is None:
            raise MismatchError
        pieces: list[str] = []
        yield from copy_object(self._reader, pieces.append)
        return (yield from self._match(NAME_LAST))["$name"], "".join(pieces)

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

    def _begin(self, name: str) -> None:
        self._emit(CallPiece(self.num_begun, id=f"call_{secrets.token_hex(12)}", name=name))
        self._pieces = []
        self.num_begun += 1

    def _add_arguments(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            self._emit(CallPiece(self.num_begun - 1, piece))

    def _end(self) -> None:
        try:
            json.loads("".join(self._pieces))  # it can fail only if the source follows no grammar
        except (ValueError, RecursionError) as error:
            raise MismatchError from error
        self.num_whole += 1
