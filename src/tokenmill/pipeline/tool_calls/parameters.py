"""Which tools a reply may call, and what their arguments must fit."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Chat, NamedTool, Tool, ToolGrammar
from tokenmill.pipeline.schemas import (
    TYPES,
    Schema,
    SchemaError,
    close_object,
    listed,
    parse_schema,
)


@dataclass(frozen=True)
class Parameters:
    schema: Schema  # of an object
    is_strict: bool = False
    input_grammar: ToolGrammar | None = None  # for the only string of a custom tool


def callable_tools(chat: Chat) -> dict[str, Parameters]:
    allowed = None if chat.allowed_tools is None else set(chat.allowed_tools)
    return {
        tool.name: Parameters(_schema_of(tool), tool.strict, tool.grammar)
        for tool in chat.tools
        if chat.tool_choice in ("auto", "required", NamedTool(tool.name))
        and (allowed is None or tool.name in allowed)
    }


@contextlib.contextmanager
def blaming(tool_name: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise InvalidRequestError(
            f"The parameters of the tool {tool_name!r} cannot be used: {error}.", "tools"
        ) from error


def _schema_of(tool: Tool) -> Schema:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    with blaming(tool.name):
        schema = parse_schema(tool.parameters or {"properties": {}})
        types = listed(schema, "type") or [schema.get("type", "object")]
        # A word that is no type, such as Python's "dict" or Gemini's "OBJECT", is only malformed.
        if "object" not in types and (tool.strict or any(type in TYPES for type in types)):
            raise SchemaError('their type must be "object"')
    schema["type"] = "object"
    schema.pop("nullable", None)
    return close_object(schema)
