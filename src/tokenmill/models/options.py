"""Typed access to config.json, with errors that name the key."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from tokenmill.errors import LoadError

T = TypeVar("T")


class Options:
    """Null counts as absent, and an absent key without a default is an error."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def count(self, key: str, default: int | None = None) -> int:
        value = self._values.get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self._invalid(key, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._values.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._invalid(key, "a positive number")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self._values.get(key, default)
        if not isinstance(value, bool):
            raise self._invalid(key, "true or false")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        value = self._values.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise LoadError(
                f"config.json has {key} = {value!r}, which Tokenmill does not support. "
                f"Choose a model with one of: {', '.join(choices)}."
            )
        return choices[value]

    def section(self, key: str) -> "Options":
        value = self._values.get(key, {})
        if not isinstance(value, dict):
            raise self._invalid(key, "an object")
        return Options(value)

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise LoadError(f"Tokenmill cannot run this config.json: {rule}.")

    def _invalid(self, key: str, expected: str) -> LoadError:
        found = f"is {self._values[key]!r}" if key in self._values else "is missing"
        return LoadError(f"In config.json, {key} {found}. It must be {expected}.")
