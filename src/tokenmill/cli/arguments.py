"""Reads a command line as vLLM does, and leaves to Typer the part that it can read."""

import collections
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenmill.core.errors import LoadError
from tokenmill.core.settings import SWITCH_WORDS, flag, merge
from tokenmill.core.vllm.fates import Arity, Honoured
from tokenmill.core.vllm.flags import FLAGS, SHORT_FLAGS
from tokenmill.core.vllm.spelling import YAML_SUFFIXES, read_object, set_nested, split_name
from tokenmill.core.vllm.values import Values

logger = logging.getLogger(__name__)

_INPUT_FLAGS = {"-i", "--input-file"}


@dataclass(frozen=True)
class OwnFlag:
    takes_value: bool
    is_repeatable: bool
    takes_object: bool  # JSON, which keys after dots can add to


@dataclass
class CommandLine:
    words: list[str] = field(default_factory=list)  # for Typer
    settings: Values = field(default_factory=dict)  # as text, for `FLAGS.translate`


def read_command_line(arguments: Sequence[str], own: Mapping[str, OwnFlag]) -> CommandLine:
    """`own` has every spelling that Typer knows, with its dashes."""
    return _Reader(arguments, own).read()


class _Reader:
    def __init__(self, arguments: Sequence[str], own: Mapping[str, OwnFlag]) -> None:
        self._rest = collections.deque(arguments)
        self._own = own
        # These stand for the command's positional argument.
        self._argument_flags = _INPUT_FLAGS & own.keys() or {"--model"}
        self._has_argument = False
        self._line = CommandLine()

    def read(self) -> CommandLine:
        line = self._line
        while self._rest and self._rest[0] != "--":
            if _is_flag(word := self._rest.popleft()):
                self._read_flag(word)
            else:
                self._has_argument = True
                line.words.append(word)
        names = line.settings.get("served_model_name")
        if not (self._has_argument or self._rest) and isinstance(names, list) and len(names) > 1:
            line.words.append(names.pop())  # as in: --served-model-name NAME MODEL
        line.words += self._rest
        return line

    def _read_flag(self, word: str) -> None:
        if word[:2] == "-O" and word[2:3].isalnum():
            word = f"-O={word[2:]}"
        spelling, has_value, attached = word.partition("=")
        values = [attached] if has_value else []
        spelling, keys = self._expand(spelling)
        name = spelling.removeprefix("--").replace("-", "_")
        own, settings = self._own.get(spelling), self._line.settings
        option = FLAGS.options.get(name)
        negated = FLAGS.options.get(name.removeprefix("no_"))
        self._has_argument |= spelling in self._argument_flags

        if keys and (own or option):
            set_nested(settings, name, keys, *self._take(spelling, "one", values))
        elif own and own.takes_object:
            self._add_object(name, *self._take(spelling, "one", values))
        elif own and not (option and isinstance(option.fate, Honoured)):
            self._pass_on(spelling, own, values)
        elif option and option.arity == "none":
            settings[name] = next(iter(values or self._take_boolean()), True)
        elif option:
            values = self._take(spelling, option.arity, values)
            if own and own.is_repeatable:
                values = settings.get(name, []) + values
            is_list = option.arity == "many" or (own and own.is_repeatable)
            settings[name] = values if is_list else values[0]
        elif negated and negated.arity == "none":
            settings[name.removeprefix("no_")] = False
        else:
            self._line.words.append(word)  # Typer names the nearest flag

    def _expand(self, spelling: str) -> tuple[str, list[str]]:
        """The whole flag, for a short or an abbreviated one, and the keys after its dots."""
        name, keys = split_name(spelling.removeprefix("--"))
        if not spelling.startswith("--"):
            short = spelling.partition(".")[0]
            return (flag(SHORT_FLAGS[short]) if short in SHORT_FLAGS else short), keys
        start = flag(name)
        matches = [f for f in {*self._own, *map(flag, FLAGS.options)} if f.startswith(start)]
        return (matches[0] if len(matches) == 1 else start), keys

    def _take(self, spelling: str, arity: Arity, values: list[str]) -> list[str]:
        if values:
            return values
        while self._rest and not _is_flag(self._rest[0]) and (arity == "many" or not values):
            values.append(self._rest.popleft())
        if not values:
            raise LoadError(f"{spelling} needs a value.")
        return values

    def _take_boolean(self) -> list[str]:
        """Manifests for older releases of vLLM give some switches a value."""
        is_given = self._rest and self._rest[0].lower() in ("true", "false")
        return [self._rest.popleft()] if is_given else []

    def _add_object(self, name: str, text: str) -> None:
        settings = self._line.settings
        settings[name] = merge(settings.get(name, {}), read_object(name, text))

    def _pass_on(self, spelling: str, own: OwnFlag, values: list[str]) -> None:
        if not own.takes_value:
            values = values or self._take_boolean()
            is_on = SWITCH_WORDS.get(values[0].lower()) if values else None
            opposite = f"--no-{spelling.removeprefix('--')}"
            if is_on is not None and opposite in self._own:
                spelling, values = spelling if is_on else opposite, []
            self._line.words.append("=".join([spelling, *values]))
            return
        if not values and self._rest:
            values = [self._rest.popleft()]
        self._line.words += [spelling, *values]
        if spelling == "--config" and "".join(values).lower().endswith(YAML_SUFFIXES):
            self._has_argument = True  # its file names the model
        if spelling == "--api-key" and self._has_argument and self._rest:
            following = self._rest[0]
            if not (_is_flag(following) or "/" in following or os.path.exists(following)):  # noqa: PTH110
                logger.warning(
                    "The word after the value of --api-key is read as a model. For several keys, "
                    "repeat the flag."
                )


def _is_flag(word: str) -> bool:
    return word.startswith("-") and len(word) > 1 and not word[1].isdigit()
