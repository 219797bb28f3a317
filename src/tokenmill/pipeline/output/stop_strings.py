"""Finds stop strings in text that arrives piece by piece."""

import bisect
from collections.abc import Iterable


class StopScanner:
    """Holds back any ending that may yet turn out to start a stop string."""

    def __init__(self, stops: Iterable[str], keeps_match: bool) -> None:
        self._stops = sorted(stops)
        self._keeps_match = keeps_match
        self._held = ""
        self.match: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that has become final. Once `match` is set, the reply is over."""
        text = self._held + text
        if not self._stops:
            return text
        # The earliest match wins, and of those that start together, the first to end. A match that
        # lies wholly in the held text was passed over while stopping was not allowed.
        matches = [
            (start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            start, self.match = min(matches)
            self._held = ""
            return text[: start + len(self.match) * self._keeps_match]
        end = next((i for i in range(len(text)) if self._starts_a_stop(text[i:])), len(text))
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _starts_a_stop(self, ending: str) -> bool:
        index = bisect.bisect_right(self._stops, ending)
        return index < len(self._stops) and self._stops[index].startswith(ending)
