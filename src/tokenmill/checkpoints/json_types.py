"""The types of the keys that we read from a checkpoint's small JSON files.

Null always counts as absent. The keys that describe a model's layers are checked by its family.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class _Type(NamedTuple):
    description: str
    holds: Callable[[Any], bool]


def _is_token(value: Any) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _is_id(value: Any) -> bool:
    return type(value) is int


def _is_list_of(holds: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list) and all(map(holds, value))


def _is_named_template(value: Any) -> bool:
    keys = ("name", "template")
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in keys)


def _is_added_tokens(value: Any) -> bool:
    return isinstance(value, dict) and all(
        id.isdecimal() and isinstance(token, dict) and _is_token(token)
        for id, token in value.items()
    )


_FLAG = _Type("true or false", lambda value: isinstance(value, bool))
_TEXT = _Type("a string", lambda value: isinstance(value, str))
_ID = _Type("a token id", _is_id)
_IDS = _Type("a token id or a list of them", lambda v: _is_id(v) or _is_list_of(_is_id, v))
_TOKEN = _Type('a string, or an object whose "content" is one', _is_token)
_TOKENS = _Type("a list of tokens", lambda v: isinstance(v, dict) or _is_list_of(_is_token, v))
_TEMPLATE = _Type(
    'Jinja text, or a list of objects with a "name" and a "template"',
    lambda value: isinstance(value, str) or _is_list_of(_is_named_template, value),
)

_SPECIAL_TOKENS = {
    **{f"{name}_token": _TOKEN for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")},
    **dict.fromkeys(("additional_special_tokens", "extra_special_tokens"), _TOKENS),
}
_TYPES = {
    "config.json": {"eos_token_id": _IDS, "tokenizer_class": _TEXT},
    "generation_config.json": {"eos_token_id": _IDS, "do_sample": _FLAG},
    "special_tokens_map.json": _SPECIAL_TOKENS,
    "tokenizer_config.json": {
        **_SPECIAL_TOKENS,
        **dict.fromkeys(("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"), _FLAG),
        "added_tokens_decoder": _Type(
            'an object from ids to objects with a "content"', _is_added_tokens
        ),
        "chat_template": _TEMPLATE,
        "tokenizer_class": _TEXT,
    },
}


def find_wrong_type(file_name: str, content: Mapping[str, Any]) -> str | None:
    """The first such fault, in words."""
    is_by_token = file_name == "added_tokens.json"
    types = dict.fromkeys(content, _ID) if is_by_token else _TYPES.get(file_name, {})
    for key, expected in types.items():
        value = content.get(key)
        if (value is not None or is_by_token) and not expected.holds(value):
            return f"{key!r:.80} is {value!r:.80}, and must be {expected.description}"
    return None
