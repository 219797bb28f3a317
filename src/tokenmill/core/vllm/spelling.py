"""The ways in which vLLM lets a flag be spelt, on a command line and in a YAML file."""

from collections.abc import Mapping
from typing import Any

from tokenmill.core.errors import LoadError
from tokenmill.core.settings import flag, merge
from tokenmill.core.vllm import values
from tokenmill.core.vllm.values import Values

YAML_SUFFIXES = (".yaml", ".yml")
MAX_NESTING = 32


def split_name(spelling: str) -> tuple[str, list[str]]:
    """`hf-overrides.rope_scaling.factor` is the setting `hf_overrides`, and two keys inside it."""
    name, *keys = spelling.split(".", MAX_NESTING)
    return name.replace("-", "_"), keys


def set_nested(found: Values, name: str, keys: list[str], text: str) -> None:
    """Adds to the JSON object that `found` has under `name`. A last key with + takes a list."""
    *outer, last = keys
    nested: Any = {last[:-1]: text.split(",")} if last.endswith("+") else {last: _guess_type(text)}
    for key in reversed(outer):
        nested = {key: nested}
    found[name] = merge(read_object(name, found.get(name, {})), nested)


def read_object(name: str, value: Any) -> Mapping[str, Any]:
    try:
        return values.json_object(value)
    except ValueError as error:
        raise LoadError(f"{flag(name)} {error}.") from None


def _guess_type(text: str) -> Any:
    for parse in (values.parse_json, values.count):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
