"""Declares and checks settings. Each is at once a flag, a variable, a key and a keyword."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import field, fields
from typing import Any, Literal, get_args, get_origin

from tokenmill.core.errors import LoadError

SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True)
SWITCH_WORDS |= dict.fromkeys(("0", "false", "no", "off"), False)


def setting(default: Any, description: str, *, is_secret: bool = False) -> Any:
    return field(default=default, repr=not is_secret, metadata={"help": description})


def check_choices(config: Any) -> None:
    for each in fields(config):
        value = getattr(config, each.name)
        if get_origin(each.type) is Literal and value not in get_args(each.type):
            choices = ", ".join(get_args(each.type))
            raise LoadError(f"{flag(each.name)} must be one of {choices}, not {value!r}.")


def check_seconds(config: object, name: str) -> None:
    value = getattr(config, name)
    if not (isinstance(value, int | float) and 0 < value < 1e9):
        raise LoadError(f"{flag(name)} takes seconds, above 0, not {value!r}.")


def size_bytes(config: object, name: str) -> int | None:
    if (value := getattr(config, name)) is None:
        return None
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).lower())
    if not size:
        raise LoadError(f"{flag(name)} takes a size like 24MiB or 4GB, not {value!r}.")
    number, prefix, is_binary = size.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def suggest(wrong: str, names: Iterable[str]) -> str:
    """The cure for a name that is not one of `names`."""
    known = list(names)
    nearest = difflib.get_close_matches(wrong, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known)}."


def merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Under one key, two mappings are merged too, and two lists are joined."""
    merged = {**lower, **upper}
    for key in lower.keys() & upper.keys():
        if isinstance(lower[key], Mapping) and isinstance(upper[key], Mapping):
            merged[key] = merge(lower[key], upper[key])
        elif isinstance(lower[key], list | tuple) and isinstance(upper[key], list | tuple):
            merged[key] = [*lower[key], *upper[key]]
    return merged


def flag(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")
