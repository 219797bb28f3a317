"""Typed access to config.json, with errors that name the key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tokenmill.core.errors import LoadError, UnsupportedModelError

T = TypeVar("T")

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Options:
    """A key that is absent or null takes the reader's default. Without one, it is an error."""

    values: Mapping[str, Any]
    context: int | None = None  # the one to be served, if the user chose it
    origin: str = "config.json"  # for errors

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "Options":
        """For absent keys only: as in transformers, a null turns off what a default turns on."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, **values: Any) -> "Options":
        return replace(self, values={**self.values, **values})

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._invalid(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            raise self._invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._invalid(key, "true or false")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        return self._choose(key, self._get(key, default), choices)

    def optional(self, key: str, read: Callable[[str], T]) -> T | None:
        return read(key) if key in self else None

    def choices(self, key: str, choices: Mapping[str, T], length: int | None = None) -> list[T]:
        return [self._choose(key, value, choices) for value in self._list(key, length)]

    def numbers(self, key: str, length: int) -> list[float]:
        if not all(map(_is_positive, values := self._list(key, length))):
            raise self._invalid(key, "a list of positive numbers")
        return values

    def integers(self, key: str, length: int | None = None) -> list[int]:
        if not all(isinstance(value, int) for value in self._list(key, length)):
            raise self._invalid(key, "a list of whole numbers")
        return self._list(key, length)

    def section(self, key: str) -> "Options":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self._invalid(key, "an object")
        return replace(self, values=value)

    def require(self, holds: bool, rule: str) -> None:
        """For a config that contradicts itself."""
        if not holds:
            raise LoadError(f"Tokenmill cannot run this {self.origin}: {rule}.")

    def refuse_unless(self, **supported: Any) -> None:
        """For options that the layers lack: each must be absent or have the given value."""
        for key, value in supported.items():
            if self._get(key, value) != value:
                wanted = f"without {key}" if value is None else f"with {key} = {value!r}"
                raise self._unsupported(key, self.values[key], wanted)

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if key in self else default

    def _list(self, key: str, length: int | None) -> list[Any]:
        value = self._get(key, [])
        if not isinstance(value, list) or length not in (None, len(value)):
            raise self._invalid(key, "a list" if length is None else f"a list of {length} items")
        return value

    def _choose(self, key: str, value: Any, choices: Mapping[str, T]) -> T:
        if not isinstance(value, str) or value not in choices:
            raise self._unsupported(key, value, f"with one of: {', '.join(choices)}")
        return choices[value]

    def _unsupported(self, key: str, value: Any, wanted: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self.origin} has {key} = {value!r:.80}, which Tokenmill does not support. "
            f"Choose a model {wanted}."
        )

    def _invalid(self, key: str, expected: str) -> LoadError:
        found = f"is {self.values[key]!r:.80}" if key in self else "is missing"
        return LoadError(f"In {self.origin}, {key} {found}. It must be {expected}.")


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < 2.0**127
