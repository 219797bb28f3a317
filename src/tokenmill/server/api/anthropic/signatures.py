"""The signature of a thinking block, which holds its text and proves nothing.

Clients send it back even where the text was omitted, and some drop a block that has none.
"""

import base64

_PREFIX = "tokenmill/AA"  # so that the whole is base64, as Anthropic's are


def sign(thinking: str) -> str:
    return _PREFIX + base64.b64encode(thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Nothing, if another server wrote it, or if it is damaged."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
