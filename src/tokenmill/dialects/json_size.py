"""Refuses JSON of too many pieces before any is built.

The parser holds the GIL from start to end, and an empty list takes twenty times its two bytes.
"""

from tokenmill.errors import InvalidRequestError

MAX_JSON_VALUES = 2**20
MAX_JSON_STRUCTURES = 300_000  # objects, arrays and keys; a logit_bias can name a whole vocabulary
_PIECE_BYTES = 2**17  # other threads get their turn between two


def check_json_size(content: bytes) -> None:
    if len(content) <= MAX_JSON_STRUCTURES:
        return
    num_commas = num_structures = num_quotes = 0
    open_escape = b""
    for start in range(0, len(content), _PIECE_BYTES):
        piece = (open_escape + content[start : start + _PIECE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(runs[num_quotes % 2 :: 2])
        num_quotes += len(runs) - 1
        num_commas += outside_strings.count(b",")
        num_structures += sum(map(outside_strings.count, b"{[:"))
        if max(num_commas, num_quotes // 4) > MAX_JSON_VALUES:
            raise InvalidRequestError(f"The body has over {MAX_JSON_VALUES} values. Split it.")
        if num_structures > MAX_JSON_STRUCTURES:
            raise InvalidRequestError(
                f"The body has over {MAX_JSON_STRUCTURES} objects, arrays and keys. Split it."
            )
