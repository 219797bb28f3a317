"""The tools of a conversation that gains and loses some as it goes on.

The prompt lists its tools at the start, so a change to that list would cost the whole prefix
cache. A change is told as text instead, at the point where it happened.
"""

import json
import reprlib
from collections.abc import Iterable
from dataclasses import replace

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log_once import warn_once
from tokenmill.core.request import Chat, NamedTool, Tool, ToolChoice
from tokenmill.pipeline.tool_calls.prompting import describe


class ToolSet:
    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}  # those that the model knows of
        self._deferred: dict[str, Tool] = {}  # hidden until the conversation refers to them
        self._removed: set[str] = set()
        self._has_hosted = False

    @property
    def names(self) -> list[str]:
        return list(self._tools)

    def declare(self, tool: Tool, is_deferred: bool = False) -> None:
        """A tool that is there from the start."""
        if tool.name in self._tools or tool.name in self._deferred:
            raise InvalidRequestError(
                f"tools has two tools named {reprlib.repr(tool.name)}. Rename one.", "tools"
            )
        (self._deferred if is_deferred else self._tools)[tool.name] = tool

    def leave_out(self, kind: str) -> None:
        """A tool that only its provider can run or describe, such as a web search."""
        warn_once(f"tools of the type {kind!r:.60} are left out, since only their host has them.")
        self._has_hosted = True

    def add(self, tool: Tool) -> str:
        """Returns the text that tells the model, as `load` and `remove` do."""
        self._deferred.pop(tool.name, None)
        self._removed.discard(tool.name)
        known = self._tools.get(tool.name)
        self._tools[tool.name] = tool = replace(tool, is_listed=bool(known and known.is_listed))
        if tool == known:
            return self.load(tool.name)
        definition = json.dumps(describe(tool)["function"], ensure_ascii=False)
        return f"You can now call this tool: {definition}"

    def load(self, name: str) -> str:
        """A tool that was declared or added earlier."""
        if name in self._deferred:
            return self.add(self._deferred[name])
        if name not in self._tools:
            return self.remove(name)
        self._removed.discard(name)
        return f"You can call the tool {name}."

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is not available."

    def offer(self, chat: Chat, choice: ToolChoice, allowed: Iterable[str] | None = None) -> Chat:
        """The chat with these tools. `allowed` limits those that may be called."""
        tools = list(self._tools.values())
        if isinstance(choice, NamedTool) and choice.name in self._deferred:
            tools.append(self._deferred[choice.name])
        if not any(tool.is_listed for tool in tools):  # the list also explains how to call them
            tools = [replace(tool, is_listed=True) for tool in tools]
        names = [tool.name for tool in tools]
        is_missing = isinstance(choice, NamedTool) and choice.name not in names
        if self._has_hosted and (is_missing or (choice == "required" and not names)):
            raise hosted_tool_forced()
        if allowed is not None or self._removed:
            allowed = [n for n in (names if allowed is None else allowed) if n not in self._removed]
        return replace(chat, tools=tools, tool_choice=choice, allowed_tools=allowed)


def hosted_tool_forced() -> InvalidRequestError:
    return InvalidRequestError(
        "tool_choice forces a tool that this server does not have. Hosted tools, such as a web "
        "search, are left out. Define a tool of your own, or set tool_choice to auto.",
        "tool_choice",
    )
