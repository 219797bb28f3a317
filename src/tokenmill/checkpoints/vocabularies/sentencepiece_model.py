"""The fields of a SentencePiece file, which is a protobuf message.

They are read by number. The sentencepiece package's processor hides which pieces are user-defined,
and the normalizer; and its schema needs protobuf 7, which Triton's client rules out.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_BPE = 2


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
        fields = _read_fields(content)
        specs = dict(fields)
        if 3 not in specs:  # which comes after the pieces
            raise ValueError("it ends early")
        pieces = [dict(_read_fields(value)) for number, value in fields if number == 1]
        trainer, normalizer = (dict(_read_fields(specs.get(number, b""))) for number in (2, 3))
        score_bits = np.array([piece.get(2, 0) for piece in pieces], np.uint32)
        return cls(
            spellings=[piece[1].decode() for piece in pieces],
            scores=score_bits.view(np.float32).tolist(),
            kinds=[piece.get(3, 1) for piece in pieces],
            is_bpe=trainer.get(3) == _BPE,
            charsmap=normalizer.get(2, b""),
            adds_space=bool(normalizer.get(3, True)),
            collapses_spaces=bool(normalizer.get(4, True)),
        )


def _read_fields(message: bytes) -> list[tuple[int, Any]]:
    """Each field's number, and its value: bytes, a whole number, or a float's bits."""
    from google.protobuf import empty_pb2, unknown_fields  # few checkpoints need it

    fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]
