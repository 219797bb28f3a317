"""Reads messages and tools in OpenAI's form, for the wire and for Python alike."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Message, NamedTool, Tool, ToolCall, ToolChoice

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_READ_KEYS = frozenset(
    {"role", "content", "reasoning", "reasoning_content"}
    | {"tool_calls", "tool_call_id", "function_call"}
)
_REQUIRED: Any = object()


class Node:
    """A value of unknown type, which knows its place in the request. None counts as absent."""

    def __init__(self, value: Any, field: str, path: str = "") -> None:
        self.value = value
        self._field = field
        self._path = path

    def __getitem__(self, key: str) -> "Node":
        return Node(self.mapping().get(key), self._field, f"{self._path}.{key}")

    def items(self) -> list["Node"]:
        values = self._expect(list | tuple, "a list", ())
        return [Node(v, self._field, f"{self._path}[{i}]") for i, v in enumerate(values)]

    def text(self, default: Any = _REQUIRED) -> Any:
        return self._expect(str, "a string", default)

    def mapping(self, default: Any = _REQUIRED) -> Any:
        return self._expect(Mapping, "an object", default)

    def refuse(self, cause: str) -> NoReturn:
        raise InvalidRequestError(
            f"{self._field}{self._path}: {cause}, not {reprlib.repr(self.value):.80}.", self._field
        )

    def _expect(self, kind: Any, description: str, default: Any) -> Any:
        if self.value is None and default is not _REQUIRED:
            return default
        if not isinstance(self.value, kind):
            self.refuse(f"this must be {description}")
        return self.value


def to_messages(messages: Any) -> list[Message]:
    converted = []
    last_call_id = None  # a legacy function's result answers the call before it
    for index, node in enumerate(Node(messages, "messages").items()):
        role = node["role"].value
        if role not in _ROLES:
            node["role"].refuse(f"the roles are {', '.join(_ROLES)}")
        calls = [
            to_call(call["function"], call["id"].text(f"call_{index}_{position}"))
            for position, call in enumerate(node["tool_calls"].items())
        ]
        if node["function_call"].value is not None:
            calls.append(to_call(node["function_call"], f"call_{index}"))
        last_call_id = calls[-1].id if calls else last_call_id
        is_legacy = role == "function"
        converted.append(
            Message(
                "tool" if is_legacy else role,
                to_content(node["content"], ("text",)),
                {k: v for k, v in node.value.items() if k not in _READ_KEYS and v is not None},
                reasoning=node["reasoning"].text("") or node["reasoning_content"].text(""),
                tool_calls=tuple(calls),
                tool_call_id=last_call_id if is_legacy else node["tool_call_id"].text(None),
            )
        )
    return converted


def to_tools(tools: Any) -> list[Tool]:
    functions = map(_function_of, Node(tools, "tools").items())
    return [
        Tool(f["name"].text(), f["description"].text(None), f["parameters"].mapping(None))
        for f in functions
    ]


def to_tool_choice(choice: Any) -> ToolChoice:
    node = Node(choice, "tool_choice")
    if isinstance(choice, Mapping):
        return NamedTool(_function_of(node)["name"].text())
    if choice not in (None, "none", "auto", "required"):
        node.refuse("this must be 'none', 'auto', 'required' or an object that names a function")
    mode: ToolChoice = choice or "auto"
    return mode


def to_content(content: Node, text_types: Sequence[str]) -> str | list[str]:
    if not isinstance(content.value, list | tuple):
        return str(content.text(""))
    parts = content.items()
    for part in parts:
        if part["type"].value not in text_types:
            part["type"].refuse(f"this model reads only text, so this must be {text_types[0]!r}")
    return [part["text"].text() for part in parts]


def to_call(function: Node, call_id: str) -> ToolCall:
    arguments = function["arguments"]
    if not isinstance(arguments.value, Mapping):  # which is transformers' form
        return ToolCall(call_id, function["name"].text(), arguments.text("") or "{}")
    try:
        encoded = json.dumps(arguments.value, ensure_ascii=False)
    except (TypeError, ValueError):
        arguments.refuse("this must hold only what JSON can")
    return ToolCall(call_id, function["name"].text(), encoded)


def _function_of(tool: Node) -> Node:
    """Chat nests a function's keys. Responses and the legacy `functions` do not."""
    if tool["type"].value not in (None, "function"):
        tool["type"].refuse("the only type that is supported is 'function'")
    return tool if tool["function"].value is None else tool["function"]
