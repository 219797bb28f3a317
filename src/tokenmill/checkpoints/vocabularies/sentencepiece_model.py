"""The fields of a SentencePiece file, which is a protobuf message.

The library's processor hides the pieces' kinds and the normalizer, and its schema imports only
under the very newest protobuf, which gRPC clients rule out.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

_BPE = 2
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


@dataclass(frozen=True)
class SentencePieceModel:
    spellings: list[str]
    scores: list[float]
    kinds: list[int]
    is_bpe: bool
    charsmap: bytes
    adds_space: bool
    collapses_spaces: bool

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """The numbers and defaults are those of sentencepiece_model.proto."""
        fields = list(_read_fields(content))
        specs = dict(fields)
        if 3 not in specs:  # which comes after the pieces
            raise ValueError("it ends early")
        pieces = [dict(_read_fields(value)) for number, value in fields if number == 1]
        trainer, normalizer = (dict(_read_fields(specs.get(number, b""))) for number in (2, 3))
        return cls(
            spellings=[piece[1].decode() for piece in pieces],
            scores=[struct.unpack("<f", piece.get(2, bytes(4)))[0] for piece in pieces],
            kinds=[piece.get(3, 1) for piece in pieces],
            is_bpe=trainer.get(3) == _BPE,
            charsmap=normalizer.get(2, b""),
            adds_space=bool(normalizer.get(3, True)),
            collapses_spaces=bool(normalizer.get(4, True)),
        )


def _read_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its value as a whole number or as bytes."""
    position = 0

    def read_varint() -> int:
        nonlocal position
        value = 0
        for index, byte in enumerate(message[position : position + 10]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                position += index + 1
                return value
        raise ValueError("it ends early")

    while position < len(message):
        number, wire_type = divmod(read_varint(), 8)
        if wire_type == _VARINT:
            yield number, read_varint()
            continue
        size = read_varint() if wire_type == _SIZED else _FIXED_SIZES.get(wire_type)
        if size is None or position + size > len(message):
            raise ValueError("it ends early, or is not a SentencePiece model")
        position += size
        yield number, message[position - size : position]
