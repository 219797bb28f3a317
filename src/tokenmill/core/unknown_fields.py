"""Tells the operator of request fields that are ignored, which are often misspelt."""

import itertools
from collections.abc import Iterable

from tokenmill.core.log_once import warn_once

_MAX_NAMES_AT_ONCE = 16  # so that one object cannot use up the log's warnings


def warn_of_unknown(names: Iterable[str], where: str = "") -> None:
    """`where` is the path of the object that has them, such as `messages[]`."""
    for name in itertools.islice(names, _MAX_NAMES_AT_ONCE):
        path = f"{where}.{name:.80}" if where else name[:80]
        warn_once(f"a request has the unknown field '{path}', which is ignored.")
