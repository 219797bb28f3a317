"""Arguments in a notation that is built like JSON but spelled otherwise: Gemma's, or Python's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.pipeline.lark import Lark
from tokenmill.pipeline.reader import Emit, MismatchError, Reader, Reading
from tokenmill.pipeline.tool_calls.arguments.json import escaping, to_json
from tokenmill.pipeline.tool_calls.arguments.shapes import Shapes
from tokenmill.pipeline.tool_calls.arguments.strings import PYTHON_LETTERS, PYTHON_QUOTINGS
from tokenmill.pipeline.tool_calls.arguments.values import (
    JSON_OF_WORD,
    Notation,
    Pairs,
    ValueGrammar,
    is_bare,
)
from tokenmill.pipeline.tool_calls.parameters import Parameters

PYTHON = Notation(objects=Pairs("{", ": ", "}", quotes_keys=True), quotings=PYTHON_QUOTINGS)

_WORD = re.compile(r"[-+.$@\w]*")  # a number, a keyword or a key
_BRACKETS = {"[": "]", "(": ")"}
_ESCAPED = {letter: character for character, letter in PYTHON_LETTERS.items()}
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


@dataclass(frozen=True, kw_only=True)
class LiteralArguments:
    arguments: Pairs
    notation: Notation
    comma: str = ", "
    sorts_keys: bool = False  # as the family's templates write them

    @property
    def markers(self) -> Sequence[str]:
        return [quoting.mark for quoting in self.notation.quotings]

    @property
    def _is_python(self) -> bool:
        return self.notation.quotings[0].is_python

    def grammar(self, shapes: Shapes, lark: Lark) -> str:
        return ValueGrammar(self.notation, shapes, lark).arguments(self.arguments)

    def read(self, parameters: Parameters, reader: Reader, emit: Emit) -> Reading[None]:
        yield from reader.expect(self.arguments.opening)
        yield from self._read_items(self.arguments.closing, self.arguments, reader, emit)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self._write_object(arguments, self.arguments)

    def _write_object(self, value: Mapping[str, Any], pairs: Pairs) -> str:
        written = (
            (key if is_bare(key, pairs) else self._write(key))
            + pairs.assignment
            + self._write(value[key])
            for key in (sorted(value, key=str.lower) if self.sorts_keys else value)
        )
        return pairs.opening + self.comma.join(written) + pairs.closing

    def _write(self, value: Any) -> str:
        if isinstance(value, dict):
            return self._write_object(value, self.notation.objects)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._write, value))}]"
        if self._is_python:
            return repr(value)
        return (
            self.markers[0] + value + self.markers[0] if isinstance(value, str) else to_json(value)
        )

    def _read_items(
        self, closing: str, pairs: Pairs | None, reader: Reader, emit: Emit
    ) -> Reading[None]:
        """Of an object or an array, whose opening has been read."""
        emit("{" if pairs else "[")
        separator = ""
        yield from reader.skip_blanks()
        while not (yield from reader.accept(closing)):
            emit(separator)
            if pairs:
                if not (yield from self._read_string(reader, emit)):
                    emit(to_json((yield from reader.read_run(_WORD))))
                yield from reader.expect(pairs.assignment)
                emit(": ")
            yield from self._read_value(reader, emit)
            yield from reader.skip_blanks()
            yield from reader.accept(",")
            yield from reader.skip_blanks()
            separator = ", "
        emit("}" if pairs else "]")

    def _read_value(self, reader: Reader, emit: Emit) -> Reading[None]:
        yield from reader.skip_blanks()
        if (yield from reader.accept(self.notation.objects.opening)):
            yield from self._read_items(
                self.notation.objects.closing, self.notation.objects, reader, emit
            )
        elif bracket := (yield from reader.accept(*_BRACKETS)):
            yield from self._read_items(_BRACKETS[bracket], None, reader, emit)
        elif not (yield from self._read_string(reader, emit)):
            if not (word := (yield from reader.read_run(_WORD))):
                raise MismatchError
            emit(JSON_OF_WORD.get(word, word))

    def _read_string(self, reader: Reader, emit: Emit) -> Reading[bool]:
        triples = [mark * 3 for mark in self.markers if self._is_python]
        mark = (yield from reader.accept(*triples)) or (yield from reader.accept(*self.markers))
        if not mark:
            return False
        emit('"')
        ends = [mark, "\\"] if self._is_python else [mark]
        while (yield from reader.stream_through(ends, escaping(emit))) != mark:
            letter, digits = (yield from reader.read_character()), ""
            for _ in range(_NUM_HEX_DIGITS.get(letter, 0)):
                digits += yield from reader.read_character()
            character = chr(int(digits, 16)) if digits else _ESCAPED.get(letter, f"\\{letter}")
            # Half of a surrogate pair stays an escape, which JSON joins to its other half.
            emit(to_json(character)[1:-1].encode(errors="backslashreplace").decode())
        emit('"')
        return True
