"""The kinds of tools in Responses, as the flat functions that a model sees."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Chat, NamedTool, Tool
from tokenmill.pipeline.input.message_dicts import (
    Node,
    allowed_tools_in,
    is_custom,
    name_of,
    to_tool,
    to_tool_choice,
)
from tokenmill.pipeline.input.tool_set import ToolSet, hosted_tool_forced

SEARCH_TOOL = "tool_search"
MAX_REFERENCED_TOOLS = 2**14  # in all; one reference can stand for a whole namespace
_NAMED_TYPES = ("function", "custom")


class Origin(NamedTuple):
    """How the client declared a tool, which is how it expects the calls."""

    type: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ResponseTools:
    def __init__(self) -> None:
        self._set = ToolSet()
        self._origins: dict[str, Origin] = {}  # by flat name
        self._members: dict[str, dict[str, None]] = {}  # the flat names in each namespace
        self._aliases: dict[str, str] = {}  # tool_choice has no field for a namespace
        self._num_referenced = 0

    def origin_of(self, name: str) -> Origin:
        return self._origins.get(name, Origin("function", name))

    def declare(self, tools: Node) -> None:
        for node in tools.items():
            for tool in self._flatten(node):
                self._set.declare(tool)

    def add(self, tools: Node) -> list[str]:
        """Returns the texts that tell the model, as `update` does."""
        return [text for node in tools.items() for text in self._add(node)]

    def update(self, change: Node) -> list[str]:
        if change["replace"].value is None:
            added = change["add"]
            removed = [name for node in change["remove"].items() for name in self._resolve(node)]
        else:
            added, removed = change["replace"], self._count(self._set.names)
        notices = list(map(self._set.remove, removed))
        for node in added.items():
            if node["reference"].value is None:
                notices += self._add(node["definition"])
            else:
                notices += map(self._set.load, self._resolve(node["reference"]))
        return notices

    def offer(self, chat: Chat, choice: Any) -> Chat:
        if limit := allowed_tools_in(choice):
            allowed = [name for node in limit["tools"].items() for name in self._resolve(node)]
            return self._set.offer(chat, to_tool_choice(choice), allowed)
        if not isinstance(choice, dict):
            return self._set.offer(chat, to_tool_choice(choice))
        match self._resolve(Node(choice, "tool_choice")):
            case []:
                raise hosted_tool_forced()
            case [name]:
                return self._set.offer(chat, NamedTool(name))
            case names:
                return self._set.offer(chat, "required", names)

    def _add(self, node: Node) -> list[str]:
        return list(map(self._set.add, self._flatten(node)))

    def _flatten(self, node: Node, namespace: str | None = None) -> Iterator[Tool]:
        kind = node["type"].text("function")
        if kind in _NAMED_TYPES:
            tool = to_tool(node, flat_name("", namespace))
            origin = Origin("custom" if is_custom(node) else "function", name_of(node), namespace)
            self._origins[tool.name] = origin
            if namespace:
                self._members.setdefault(namespace, {})[tool.name] = None
                self._aliases[f"{namespace}.{origin.name}"] = tool.name
                self._aliases.setdefault(origin.name, tool.name)
            yield tool
        elif kind == "namespace" and namespace is None:
            name, about = node["name"].text(), node["description"].text("")
            for member in node["tools"].items():
                for tool in self._flatten(member, name):
                    if about:  # once, ahead of the first member's own description
                        heading = f"The tools {flat_name('*', name)}: {about}"
                        tool = replace(tool, description=f"{heading}\n\n{tool.description or ''}")
                        about = ""
                    yield tool
        elif kind == SEARCH_TOOL and node["execution"].value == "client":
            self._origins[SEARCH_TOOL] = Origin("tool_search", SEARCH_TOOL)
            yield Tool(
                SEARCH_TOOL, node["description"].text(None), node["parameters"].mapping(None)
            )
        else:
            self._set.leave_out(kind)

    def _resolve(self, reference: Node) -> list[str]:
        """The flat names that a reference stands for. A hosted tool has none."""
        kind = reference["type"].text("function")
        if kind == "namespace":
            return self._count(list(self._members.get(reference["name"].text(), ())))
        if kind not in _NAMED_TYPES:
            return [SEARCH_TOOL] if kind == SEARCH_TOOL and kind in self._origins else []
        name = flat_name(name_of(reference), reference["namespace"].text(None))
        return [name if name in self._origins else self._aliases.get(name, name)]

    def _count(self, names: list[str]) -> list[str]:
        self._num_referenced += len(names)
        if self._num_referenced > MAX_REFERENCED_TOOLS:
            raise InvalidRequestError(
                f"The request refers to tools over {MAX_REFERENCED_TOOLS} times. Send fewer "
                "references to namespaces, and fewer updates.",
                "tools",
            )
        return names
