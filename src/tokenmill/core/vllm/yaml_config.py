"""Reads the YAML file of `vllm serve --config`, whose keys are flags without their dashes."""

from typing import Any

import yaml

from tokenmill.core.errors import LoadError
from tokenmill.core.settings import SWITCH_WORDS
from tokenmill.core.vllm.spelling import MAX_NESTING, set_nested, split_name
from tokenmill.core.vllm.values import Values

_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level == MAX_NESTING:  # the scanner's time grows with the square of the depth
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        super().fetch_flow_collection_start(token_class)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few aliases of aliases can stand for gigabytes
            raise LoadError("Write the value in place of each *alias, and put a plain * in quotes.")
        return super().compose_node(parent, index)


def read_yaml(text: str) -> Values:
    """Scalars stay text, as on a command line, so that a key such as 0123 is not read as octal."""
    try:
        return _read_mapping(_Loader(text))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Not the error's own text, which quotes the line, and the line may hold a key.
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        place = f", at line {mark.line + 1}" if mark else ""
        raise LoadError(f"It is not valid YAML: {cause}{place}.") from None


def _read_mapping(loader: _Loader) -> Values:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode | None):
        raise LoadError("Write one setting on each line, such as: max-model-len: 8k")
    found: Values = {}
    for key, node in root.value if root else ():
        name, keys = split_name(str(_value_of(key, loader)).strip().lstrip("-"))
        name, value = name.lower(), _value_of(node, loader)
        if node.tag == _NULL:
            continue
        if name.startswith("no_") and (word := str(value).lower()) in SWITCH_WORDS:
            name, value = name.removeprefix("no_"), not SWITCH_WORDS[word]
        if keys and isinstance(value, str):
            set_nested(found, name, keys, value)
        elif keys:
            raise LoadError(f"A key with dots takes one value. Nest the keys under {name} instead.")
        elif name in found:
            raise LoadError(f"{name} is given twice. Keep one.")
        else:
            found[name] = value
    return found


def _value_of(node: yaml.Node, loader: _Loader) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value_of(item, loader) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return loader.construct_object(node, deep=True)
    return node.value
