"""Turns a list of items into a chat's messages, and follows the settings that items change."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from tokenmill.core.log_once import warn_once
from tokenmill.core.request import Message, Part, ToolCall
from tokenmill.pipeline.input.message_dicts import (
    Node,
    opening_index,
    replace_unreadable,
    to_call,
    to_content,
    to_custom_call,
    to_texts,
)
from tokenmill.server.api.openai.messages import ReasoningEffort
from tokenmill.server.api.openai.responses.tools import SEARCH_TOOL, ResponseTools, flat_name
from tokenmill.server.api.wire import Json

_ROLES = ("system", "developer", "user", "assistant")


@dataclass
class _AssistantTurn:
    """Its reasoning, text and calls come as separate items, and templates want one message."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def to_message(self) -> Message:
        content = self.texts if len(self.texts) > 1 else "".join(self.texts)
        reasoning = "\n".join(self.thoughts)
        return Message("assistant", content, reasoning=reasoning, tool_calls=tuple(self.calls))


class Conversation:
    def __init__(self, tools: ResponseTools) -> None:
        self.messages: list[Message] = []
        # As the latest `configuration_update` set them.
        self.effort: ReasoningEffort | None = None
        self.format: Json | None = None
        self._tools = tools
        self._turn: _AssistantTurn | None = None

    def extend(self, items: list[Json]) -> None:
        earlier_roles = [message.role for message in self.messages]
        roles = [item.get("role") or "assistant" for item in items]  # calls have no role
        opening = None if "assistant" in earlier_roles else opening_index(roles)
        for index, item in enumerate(Node(items, "input").items()):
            self._read(item, index == opening)
        self._end_turn()

    def _read(self, item: Node, is_opening: bool) -> None:
        match kind := item["type"].text("message"):
            case "message" if (role := item["role"].one_of(_ROLES)) != "assistant":
                self._append(Message(role, to_content(item["content"], role, is_opening)))
            case "message":
                self._assistant.texts += _texts(item["content"])
            case "agent_message":  # in Codex, from another agent
                self._append(Message("user", to_content(item["content"], "user")))
            case "reasoning":
                parts = item["content"] if item["content"].value else item["summary"]
                self._assistant.thoughts += _texts(parts)
            case "function_call" | "custom_tool_call":
                read = to_call if kind == "function_call" else to_custom_call
                name = flat_name(item["name"].text(), item["namespace"].text(None))
                self._assistant.calls.append(read(item, item["call_id"].text(), name))
            case "function_call_output" | "custom_tool_call_output":
                self._append_result(item, to_content(item["output"], "tool"))
            case "tool_search_call":
                self._assistant.calls.append(to_call(item, item["call_id"].text(""), SEARCH_TOOL))
            case "tool_search_output":
                self._append_result(item, self._tools.add(item["tools"]) or "No tool was found.")
            case "additional_tools" if not (self.messages or self._turn):
                self._tools.declare(item["tools"])
            case "additional_tools":
                self._tell(self._tools.add(item["tools"]))
            case "configuration_update":
                self._configure(item)
            case "current_time_reminder":
                self._tell([f"The time is {item['current_time'].text()}."])
            case "compaction":  # encrypted by another server
                self._tell(replace_unreadable(item, "developer", is_opening=False))
            case "compaction_trigger":
                item["type"].refuse("this server compacts nothing, so send a summary as a message")
            case _:
                warn_once(f"input items of the type {kind!r:.60} are left out of the prompt.")

    def _configure(self, update: Node) -> None:
        if update["reasoning"].value is not None:
            effort = update["reasoning"]["effort"]
            self.effort = effort.one_of(get_args(ReasoningEffort), self.effort)
        if update["text"].value is not None:
            self.format = update["text"]["format"].mapping()
        if update["tools"].value is not None:
            self._tell(self._tools.update(update["tools"]))

    @property
    def _assistant(self) -> _AssistantTurn:
        self._turn = self._turn or _AssistantTurn()
        return self._turn

    def _end_turn(self) -> None:
        if self._turn:
            self.messages.append(self._turn.to_message())
        self._turn = None

    def _append(self, message: Message) -> None:
        self._end_turn()
        self.messages.append(message)

    def _append_result(self, item: Node, content: str | Sequence[Part]) -> None:
        self._append(Message("tool", content, tool_call_id=item["call_id"].text("")))

    def _tell(self, texts: list[str]) -> None:
        if texts:
            self._append(Message("developer", texts))


def _texts(parts: Node) -> list[str]:
    return list(filter(None, to_texts(parts)))
