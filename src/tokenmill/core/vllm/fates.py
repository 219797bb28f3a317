"""The three fates of an option of vLLM's, and a table that applies them."""

import logging
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokenmill.core.errors import TokenmillError
from tokenmill.core.settings import SWITCH_WORDS, merge
from tokenmill.core.vllm.values import Values, json_object

logger = logging.getLogger(__name__)

Arity = Literal["none", "one", "many"]  # of the values after a flag
_ARITIES: dict[str, Arity] = {"": "none", "=": "one", "=...": "many"}
_NOTHING = ("none", "false", "", "[]")


@dataclass(frozen=True)
class Fate:
    """`options` is written as for getopt: `switch`, `one_value=` and `several_values=...`."""

    options: str
    reason: str


@dataclass(frozen=True)
class Honoured(Fate):
    """Under another name or in another form. One that is just like ours needs no row."""

    translate: Callable[[Any], Values]  # to our settings; a ValueError says what it takes


@dataclass(frozen=True)
class Ignored(Fate):
    """It cannot change a result."""


@dataclass(frozen=True)
class Refused(Fate):
    unless: tuple[object, ...] = ()  # values that ask for what happens anyway, and are ignored
    unless_keys: tuple[str, ...] = ()  # the same for the keys of a JSON object

    def accepts(self, value: object) -> bool:
        """Compares as text, which is all that a command line has."""
        if str(value).lower() in (*_NOTHING, *(str(each).lower() for each in self.unless)):
            return True
        try:
            return json_object(value).keys() <= set(self.unless_keys)
        except ValueError:
            return False


class Option(NamedTuple):
    arity: Arity
    fate: Fate


class Table:
    def __init__(self, error: Callable[[str, str], TokenmillError], *rows: Fate) -> None:
        """`error` is made from a message and the option at fault."""
        self.rows = rows
        self.options: dict[str, Option] = {}
        self._error = error
        self._logged: set[str] = set()
        for row in rows:
            for option in row.options.split():
                name = option.partition("=")[0]
                self.options[name] = Option(_ARITIES[option.removeprefix(name)], row)

    def translate(
        self, given: Mapping[str, Any], own: Container[str], spell: Callable[[str], str] = str
    ) -> Values:
        """Values are typed, or text. The caller's `own` names and unknown ones pass through.

        No message shows a value, since it may be a secret.
        """
        passed: Values = {}
        translated: Values = {}
        for name, value in given.items():
            arity, fate = self.options.get(name, (None, None))
            if fate is None or (name in own and not isinstance(fate, Honoured)):
                passed[name] = value
                continue
            if arity == "none" and isinstance(value, str):
                value = SWITCH_WORDS.get(value.lower(), value)
            if value is None:
                continue
            if isinstance(fate, Honoured):
                try:
                    settings = fate.translate(value)
                except ValueError as error:
                    raise self._error(f"{spell(name)} {error}.", name) from None
                for key in [key for key in settings if key not in own]:
                    self._log_once(spell(key), "Only a server has this setting.")
                    del settings[key]
                translated = merge(translated, settings)
            elif not isinstance(fate, Refused):
                self._log_once(spell(name), fate.reason)
            elif fate.accepts(value):
                self._log_once(spell(name), "This value changes nothing here.")
            else:
                is_by_value = fate.unless or fate.unless_keys
                subject = f"This value of {spell(name)}" if is_by_value else spell(name)
                raise self._error(f"{subject} is not supported. {fate.reason}", name)
        return merge(translated, passed)

    def _log_once(self, spelling: str, reason: str) -> None:
        if spelling not in self._logged:
            self._logged.add(spelling)
            logger.warning("%s is ignored. %s", spelling, reason)
