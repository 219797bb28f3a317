"""Tool definitions, and the blocks that add and remove tools."""

import json

from tokenmill.core.request import Tool
from tokenmill.pipeline.input.message_dicts import Node
from tokenmill.pipeline.input.tool_set import ToolSet

_TOOL_KEYS = frozenset(
    {"type", "name", "description", "input_schema", "input_examples", "strict", "defer_loading"}
    | {"allowed_callers", "cache_control", "eager_input_streaming"}  # which are ignored
)


def declare_tools(definitions: Node) -> ToolSet:
    tools, nodes = ToolSet(), definitions.items()
    # A hosted search is left out, so nothing would ever find the tools that were deferred for it.
    may_defer = not any(_type_of(node).startswith("tool_search_tool") for node in nodes)
    for node in nodes:
        if tool := _to_tool(node, tools):
            tools.declare(tool, may_defer and node["defer_loading"].flag())
    return tools


def change_tools(block: Node, tools: ToolSet) -> list[str]:
    """Applies a `tool_addition` or a `tool_removal`. Returns the texts that tell the model."""
    subject = block["tool"]
    match subject["type"].text():
        case "tool_reference":
            change = tools.load if block["type"].value == "tool_addition" else tools.remove
            return [change(subject["name"].text())]
        case "tool_definition":
            tool = _to_tool(subject["definition"], tools)
            return [tools.add(tool)] if tool else []
        case hosted:
            tools.leave_out(hosted)
            return []


def _to_tool(definition: Node, tools: ToolSet) -> Tool | None:
    """Only the type `custom` comes with a schema. The others are built into Anthropic's models."""
    if (kind := _type_of(definition)) != "custom":
        tools.leave_out(kind)
        return None
    definition.warn_of_unknown(_TOOL_KEYS, "tools[]")
    description = definition["description"].text(None)
    if examples := [example.mapping() for example in definition["input_examples"].items()]:
        listed = json.dumps(examples, ensure_ascii=False)
        description = f"{description or ''}\nExamples of input: {listed}".lstrip()
    schema = definition["input_schema"].mapping()
    return Tool(definition["name"].text(), description, schema, definition["strict"].flag())


def _type_of(definition: Node) -> str:
    return str(definition["type"].text("custom"))
