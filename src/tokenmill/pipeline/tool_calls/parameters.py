"""Which tools a reply may call, and the schemas of their arguments."""

import contextlib
from collections.abc import Iterator

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Chat, NamedTool, Tool
from tokenmill.pipeline.schemas import Schema, SchemaError, clean_schema

_MAY_NEED_OTHER_KEYS = frozenset(
    {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
    | {"$ref", "allOf", "anyOf", "oneOf"}
)


def callable_tools(chat: Chat) -> dict[str, Schema]:
    choice = chat.tool_choice
    return {
        tool.name: _schema_of(tool)
        for tool in chat.tools
        if choice in ("auto", "required", NamedTool(tool.name))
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
        schema = clean_schema(tool.parameters or {"properties": {}}, type="object")
        if schema["type"] != "object":
            raise SchemaError('their type must be "object"')
    properties, required = schema.get("properties"), schema.get("required", [])
    is_listed = (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(str(key) in properties for key in required)
        and _MAY_NEED_OTHER_KEYS.isdisjoint(schema)
    )
    return schema | {"additionalProperties": False} if is_listed else schema
