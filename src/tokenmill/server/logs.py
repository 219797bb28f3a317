"""Log lines of named facts, as text or as JSON."""

import json
import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime

_BARE_VALUE = re.compile(r"[-\w.,:/{}]+", re.ASCII)


def log_facts(logger: logging.Logger, event: str, facts: Mapping[str, object]) -> None:
    """The message is `event name=value ...`, and the record keeps `event` and `facts`."""
    if logger.isEnabledFor(logging.INFO):
        known = {name: value for name, value in facts.items() if value is not None}
        pairs = " ".join(f"{name}={_quote(str(value))}" for name, value in known.items())
        logger.info("%s %s", event, pairs, extra={"event": event, "facts": known})


def use_log_format(name: str) -> None:
    """For a process that is ours alone."""
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_JsonFormatter() if name == "json" else _TextFormatter())
    logging.captureWarnings(name == "json")


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        return f"{_time_of(record)} {line}" if hasattr(record, "facts") else line


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time_of(record), "level": record.levelname.lower()}
        if hasattr(record, "event") and hasattr(record, "facts"):
            return json.dumps(entry | {"event": record.event, **record.facts})
        return json.dumps(entry | {"event": "message", "message": super().format(record)})


def _time_of(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _quote(value: str) -> str:
    return value if _BARE_VALUE.fullmatch(value) else json.dumps(value)
