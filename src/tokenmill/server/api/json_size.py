"""Refuses JSON of too many pieces before any is built.

The parser holds the GIL from start to end, and an empty list takes twenty times its two bytes.
"""

from tokenmill.core.errors import InvalidRequestError

MAX_JSON_CONTAINERS = 50_000
MAX_JSON_STRINGS = 300_000  # a logit_bias can name a whole vocabulary
MAX_JSON_VALUES = 2**20
_PIECE_BYTES = 2**17  # other threads get their turn between two


def check_json_size(content: bytes) -> None:
    if len(content) <= MAX_JSON_CONTAINERS:
        return
    num_commas = num_containers = num_quotes = 0
    open_escape = b""
    for start in range(0, len(content), _PIECE_BYTES):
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
