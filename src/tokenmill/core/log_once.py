"""Warnings that clients can cause. Each is logged once, and their number is bounded."""

import logging
import threading

logger = logging.getLogger(__name__)

MAX_WARNINGS = 1000
_MAX_CHARACTERS = 400

_logged: set[str] = set()
_lock = threading.Lock()


def warn_once(message: str) -> None:
    """The message may hold a client's words: it is cut short, and written in printable ASCII."""
    message = message[:_MAX_CHARACTERS]
    with _lock:
        if message in _logged or len(_logged) >= MAX_WARNINGS:
            return
        _logged.add(message)
        is_last = len(_logged) == MAX_WARNINGS
    logger.warning("Warning: %s", message.encode("unicode_escape").decode())
    if is_last:
        logger.warning("Warning: that makes %d such warnings. No more are logged.", MAX_WARNINGS)
