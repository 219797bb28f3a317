"""Charges for JSON, and refuses that of too many pieces, before any piece is built.

The parser holds the GIL from start to end, and an empty list takes twenty times its two bytes.
"""

from tokenmill.core.budget import charge, check_cancelled
from tokenmill.core.errors import InvalidRequestError

MAX_JSON_CONTAINERS = 50_000
MAX_JSON_STRINGS = 300_000  # a logit_bias can name a whole vocabulary
MAX_JSON_VALUES = 2**20
_PIECE_BYTES = 2**17  # other threads get their turn between two
# In memory, as parsed and then as copied into a body's model.
_CONTAINER_BYTES = 500
_STRING_BYTES = 90
_VALUE_BYTES = 48
_SMALL_JSON_FACTOR = 6


def check_json_size(content: bytes) -> None:
    if len(content) <= MAX_JSON_CONTAINERS:
        charge(_SMALL_JSON_FACTOR * len(content), "the parsed body")
        return
    num_commas = num_containers = num_quotes = 0
    open_escape = b""
    for start in range(0, len(content), _PIECE_BYTES):
        check_cancelled()
        piece = (open_escape + content[start : start + _PIECE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(runs[num_quotes % 2 :: 2])
        num_quotes += len(runs) - 1
        num_commas += outside_strings.count(b",")
        num_containers += sum(map(outside_strings.count, b"{["))
        for count, most, kind in (
            (num_containers, MAX_JSON_CONTAINERS, "objects and arrays"),
            (num_quotes // 2, MAX_JSON_STRINGS, "keys and strings"),
            (num_commas, MAX_JSON_VALUES, "values"),
        ):
            if count > most:
                raise InvalidRequestError(f"The body has over {most} {kind}. Split it.")
    # One character beyond U+FFFF makes every character of its string take four bytes.
    character_bytes = 1 if content.isascii() and b"\\u" not in content else 4
    charge(
        character_bytes * len(content)
        + _CONTAINER_BYTES * num_containers
        + _STRING_BYTES * (num_quotes // 2)
        + _VALUE_BYTES * num_commas,
        "the parsed body",
    )
