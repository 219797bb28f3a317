"""The `context` of /api/generate: a conversation that the client keeps, as a list of integers.

Clients only send it back. So it holds the turns' texts and not token ids, and the next prompt goes
through the chat template whole. After a version number, each integer is three bytes of JSON.
"""

import json
from collections.abc import Sequence

from tokenmill.core.budget import scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Message

_VERSION = 1
_WIDTH_BYTES = 3
_MEMORY_BYTES_PER_INTEGER = 100


def write_context(texts: Sequence[str]) -> list[int]:
    """`texts` are the user's and the model's, in turn."""
    data = json.dumps(list(texts), ensure_ascii=False).encode()
    data += b" " * (-len(data) % _WIDTH_BYTES)
    starts = range(0, len(data), _WIDTH_BYTES)
    return [_VERSION, *(int.from_bytes(data[start : start + _WIDTH_BYTES]) for start in starts)]


def read_context(context: Sequence[int]) -> list[Message]:
    if not context:
        return []
    try:
        with scratch(_MEMORY_BYTES_PER_INTEGER * len(context), "context", "context"):
            texts = json.loads(b"".join(n.to_bytes(_WIDTH_BYTES) for n in context[1:]).decode())
        "".join(texts).encode()  # they are all text, and none holds half a surrogate pair
    except InvalidRequestError:
        raise
    except (OverflowError, ValueError, TypeError, RecursionError):
        texts = None
    if context[0] != _VERSION or not isinstance(texts, list):
        raise InvalidRequestError(
            "context is not from a reply of this server. Leave it out, or use /api/chat.", "context"
        )
    return [Message(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)]
