"""Reads messages and tools in OpenAI's form, for the wire and for Python alike."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log_once import warn_once
from tokenmill.core.request import (
    CUSTOM_TOOL_PARAMETER,
    Image,
    Message,
    NamedTool,
    Part,
    Tool,
    ToolCall,
    ToolChoice,
    ToolGrammar,
)
from tokenmill.core.unknown_fields import warn_of_unknown

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_READ_KEYS = frozenset(
    {"role", "content", "refusal", "reasoning", "reasoning_content"}
    | {"tool_calls", "tool_call_id", "function_call"}
)
_TOOL_KEYS = frozenset(
    {"type", "name", "description", "parameters", "strict", "format"}
    | {"allowed_callers", "async", "defer_loading", "output_schema"}  # which are ignored
)
# By the type of a content part: the key of its text.
_TEXT_KEYS = dict.fromkeys(
    ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
) | {"refusal": "refusal"}
# By the type of an image part: the keys that may hold it. `image` is transformers' and Anthropic's.
_IMAGE_KEYS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "source"),
}
_MEDIA = ("image", "audio", "video", "document", "file")
_REQUIRED: Any = object()


class Node:
    """A value of unknown type, which knows its place in the request. None counts as absent."""

    def __init__(self, value: Any, field: str, path: str = "") -> None:
        self.value = value
        self._field = field
        self._path = path

    def __getitem__(self, key: str) -> "Node":
        return Node(self.mapping().get(key), self._field, f"{self._path}.{key}")

    @property
    def place(self) -> str:
        return self._field + self._path

    def items(self) -> list["Node"]:
        values = self._expect(list | tuple, "a list", ())
        return [Node(v, self._field, f"{self._path}[{i}]") for i, v in enumerate(values)]

    def text(self, default: Any = _REQUIRED) -> Any:
        return self._expect(str, "a string", default)

    def flag(self) -> bool:
        return bool(self._expect(bool, "true or false", False))

    def one_of(self, choices: Sequence[str], default: Any = _REQUIRED) -> Any:
        if self.value is None and default is not _REQUIRED:
            return default
        if self.value not in choices:
            self.refuse(f"this must be one of {', '.join(choices)}")
        return self.value

    def to_json(self) -> str:
        try:
            return json.dumps(self.value, ensure_ascii=False)
        except (TypeError, ValueError):
            self.refuse("this must hold only what JSON can")

    def mapping(self, default: Any = _REQUIRED) -> Any:
        return self._expect(Mapping, "an object", default)

    def warn_of_unknown(self, known: frozenset[str], where: str) -> None:
        given = (key for key, value in self.mapping().items() if value is not None)
        warn_of_unknown((str(key) for key in given if key not in known), where)

    def refuse(self, cause: str) -> NoReturn:
        raise InvalidRequestError(
            f"{self.place}: {cause}, not {reprlib.repr(self.value):.80}.", self._field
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
    nodes = Node(messages, "messages").items()
    roles = [node["role"].one_of(_ROLES) for node in nodes]
    opening = opening_index(roles)
    for index, (node, role) in enumerate(zip(nodes, roles, strict=True)):
        calls = [
            _read_call(call, f"call_{index}_{position}")
            for position, call in enumerate(node["tool_calls"].items())
        ]
        if (legacy := node["function_call"]).value is not None:
            calls.append(to_call(legacy, f"call_{index}", legacy["name"].text()))
        last_call_id = calls[-1].id if calls else last_call_id
        is_legacy = role == "function"
        converted.append(
            Message(
                "tool" if is_legacy else role,
                to_content(node["content"], role, index == opening) or node["refusal"].text(""),
                {k: v for k, v in node.value.items() if k not in _READ_KEYS and v is not None},
                reasoning=_reasoning_of(node),
                tool_calls=tuple(calls),
                tool_call_id=last_call_id if is_legacy else node["tool_call_id"].text(None),
            )
        )
    return converted


def opening_index(roles: Sequence[object]) -> int | None:
    """Of the user's last message, if the model has not spoken yet.

    Only there is a part refused that the model cannot read. Clients keep their history, so a later
    refusal would recur on every turn and end the conversation.
    """
    if "assistant" in roles:
        return None
    return max((index for index, role in enumerate(roles) if role == "user"), default=None)


def to_content(content: Node, role: str, is_opening: bool = False) -> str | list[Part]:
    if role == "tool" and _is_data(content.value):
        return content.to_json()
    if not isinstance(content.value, list | tuple):
        return str(content.text(""))
    parts: list[Part] = []
    for part in content.items():
        if isinstance(part.value, str):
            parts.append(part.value)
        elif key := _TEXT_KEYS.get(kind := part["type"].text("text")):
            parts.append(part[key].text())
        elif not (kind == "thinking" and role == "assistant"):
            parts += to_media(part, role, is_opening)
    return parts


def to_texts(content: Node) -> list[str]:
    """Of what an assistant said or thought."""
    return Message("assistant", to_content(content, "assistant")).texts


def to_media(part: Node, role: str, is_opening: bool) -> Sequence[Part]:
    """What stands for a part that is not text. A faulty image is refused only once it is read."""
    keys = _IMAGE_KEYS.get(part["type"].text())
    if keys is None or role == "assistant":
        return replace_unreadable(part, role, is_opening)
    source = next((part[key].value for key in keys if part[key].value is not None), "")
    if isinstance(source, Mapping):
        data = source.get("data")
        source = f"data:;base64,{data}" if isinstance(data, str) else source.get("url", "")
    return [Image(source, part.place, is_optional=not is_opening)]


def replace_unreadable(part: Node, role: str, is_opening: bool) -> list[str]:
    """The texts that stand for a part that no model reads."""
    kind = part["type"].text()
    if is_opening:
        part["type"].refuse("models read only text and images, so this must be one of those")
    warn_once(f"content of the type {kind!r:.60} is left out, since the model cannot read it.")
    if role == "assistant":  # the model would imitate a notice in its own turns
        return []
    noun = next((noun for noun in _MEDIA if noun in kind), "content")
    return [f"[The {noun} here was left out, because this model cannot read it.]"]


def to_call(function: Node, call_id: str, name: str) -> ToolCall:
    """The arguments are JSON text, or, as in transformers, data."""
    arguments = function["arguments"]
    if isinstance(arguments.value, str | None):
        return ToolCall(call_id, name, arguments.value or "{}")
    return ToolCall(call_id, name, arguments.to_json())


def to_custom_call(custom: Node, call_id: str, name: str) -> ToolCall:
    arguments = {CUSTOM_TOOL_PARAMETER: custom["input"].text("")}
    return ToolCall(call_id, name, json.dumps(arguments, ensure_ascii=False))


def to_tools(tools: Any) -> list[Tool]:
    return list(map(to_tool, Node(tools, "tools").items()))


def to_tool(tool: Node, name_prefix: str = "") -> Tool:
    fields = _fields_of(tool)
    fields.warn_of_unknown(_TOOL_KEYS, "tools[]")
    name, description = name_prefix + fields["name"].text(), fields["description"].text(None)
    if is_custom(tool):
        return Tool.custom(name, description, _to_grammar(fields["format"]))
    return Tool(name, description, fields["parameters"].mapping(None), fields["strict"].flag())


def is_custom(tool: Node) -> bool:
    return bool(tool["type"].value == "custom")


def name_of(tool: Node) -> str:
    return str(_fields_of(tool)["name"].text())


def to_tool_choice(choice: Any) -> ToolChoice:
    node = Node(choice, "tool_choice")
    mode: ToolChoice
    if limit := allowed_tools_in(choice):
        mode = limit["mode"].one_of(("auto", "required"), "auto")
    elif isinstance(choice, Mapping):
        mode = NamedTool(name_of(node))
    elif choice in (None, "none", "auto", "required"):
        mode = choice or "auto"
    else:
        node.refuse("this must be 'none', 'auto', 'required' or an object that names a function")
    return mode


def to_allowed_tools(choice: Any) -> list[str] | None:
    limit = allowed_tools_in(choice)
    return list(map(name_of, limit["tools"].items())) if limit else None


def allowed_tools_in(choice: Any) -> Node | None:
    """The `mode` and `tools` of a tool_choice of that type."""
    if not (isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"):
        return None
    limit = _nested(Node(choice, "tool_choice"), "allowed_tools")
    if limit["tools"].value is None:
        limit["tools"].refuse("this must be a list")
    return limit


def _is_data(content: Any) -> bool:
    """A function's own return value, such as a number or a list of rows, in place of text."""
    if not isinstance(content, list | tuple):
        return not isinstance(content, str | None)
    return not all(
        isinstance(item, str) or (isinstance(item, Mapping) and ("type" in item or "text" in item))
        for item in content
    )


def _read_call(call: Node, default_id: str) -> ToolCall:
    read = to_custom_call if is_custom(call) else to_call
    return read(_fields_of(call), call["id"].text(default_id), name_of(call))


def _reasoning_of(message: Node) -> str:
    """Mistral's clients and vLLM's also put it among the content's parts."""
    content = message["content"]
    parts = content.items() if isinstance(content.value, list | tuple) else []
    thoughts = (
        "".join(to_texts(part["thinking"]))
        for part in parts
        if isinstance(part.value, Mapping) and part["type"].value == "thinking"
    )
    given = message["reasoning"].text("") or message["reasoning_content"].text("")
    return str(given) or "\n".join(thoughts)


def _to_grammar(format: Node) -> ToolGrammar | None:
    if format.value is None or format["type"].one_of(("text", "grammar")) == "text":
        return None
    grammar = _nested(format, "grammar")
    return ToolGrammar(grammar["syntax"].one_of(("lark", "regex")), grammar["definition"].text())


def _fields_of(tool: Node) -> Node:
    return _nested(tool, tool["type"].one_of(("function", "custom"), "function"))


def _nested(node: Node, key: str) -> Node:
    """Chat nests an object's fields under its type. Responses and the legacy `functions` do not."""
    return node if node[key].value is None else node[key]
