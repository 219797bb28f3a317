"""Conversations as blocks of content."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, get_args

from tokenmill.core.request import Message, Part, ToolCall
from tokenmill.pipeline.input.message_dicts import Node, opening_index, to_media
from tokenmill.pipeline.input.tool_set import ToolSet
from tokenmill.server.api.anthropic.signatures import thinking_in
from tokenmill.server.api.anthropic.tools import change_tools
from tokenmill.server.api.wire import Json, to_json

Effort = Literal["low", "medium", "high", "xhigh", "max"]

_ROLES = ("user", "assistant", "system")
_ONLY_FROM = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}
# Claude Code starts its system prompt with this line, which is meant for Anthropic's servers. It
# changes between requests, so with it no prefix would ever be reused.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Conversation:
    """Reads the turns into `messages`, and their changes of tools into `tools`."""

    def __init__(self, system: str | list[Json], turns: list[Json], tools: ToolSet) -> None:
        self.messages: list[Message] = []
        self.effort: Effort | None = None  # as the latest system turn set it
        self._tools = tools
        parts = self._parts(_blocks(Node(system or [], "system")), "system")
        self._add_system([kept for part in parts if (kept := _without_billing(part)) or not part])
        self._read(Node(turns, "messages").items())

    def _read(self, turns: Sequence[Node]) -> None:
        """Neighbouring turns of one role count as one."""
        roles = [turn["role"].one_of(_ROLES) for turn in turns]
        opening = opening_index(roles)
        last_user = max((i for i, role in enumerate(roles) if role == "user"), default=0)
        for role, same in itertools.groupby(range(len(turns)), key=roles.__getitem__):
            indexes = list(same)
            if role == "system":
                self._read_system([turns[i] for i in indexes], is_past=indexes[0] < last_user)
            else:
                blocks = [(b, i == opening) for i in indexes for b in _blocks(turns[i]["content"])]
                self._read_turn(role, blocks)

    def _read_system(self, turns: Sequence[Node], is_past: bool) -> None:
        parts = []
        for turn in turns:
            if turn["output_config"].value is not None:
                self.effort = turn["output_config"]["effort"].one_of(get_args(Effort), self.effort)
            own = self._parts(_blocks(turn["content"]), "system")
            if not (is_past and turn["clear_at"].value == "next_user_message"):
                parts += own
        self._add_system(parts)

    def _add_system(self, parts: list[Part]) -> None:
        if parts:
            self.messages.append(Message("system", parts))

    def _read_turn(self, role: str, blocks: Sequence[tuple[Node, bool]]) -> None:
        """Each block comes with whether it is of the opening turn.

        Chat templates want each tool result as a message of its own, right after the calls.
        """
        thoughts, calls, others = [], [], []
        for block, is_opening in blocks:
            kind = block["type"].text()
            if (owner := _ONLY_FROM.get(kind, role)) != role:
                block["type"].refuse(f"only the role {owner} has such blocks, so use another type")
            if kind == "tool_result":
                self.messages.append(self._result(block))
            elif kind == "tool_use":
                arguments = to_json(block["input"].value or {}).decode()
                calls.append(ToolCall(block["id"].text(), block["name"].text(), arguments))
            elif kind in ("thinking", "redacted_thinking"):
                thinking = block["thinking"].text("") or thinking_in(block["signature"].text(""))
                thoughts.append(thinking)
            else:
                others.append((block, is_opening))
        if others or not blocks or role == "assistant":
            parts = [part for block, opens in others for part in self._parts_of(block, role, opens)]
            self.messages.append(
                Message(role, parts, reasoning="".join(thoughts), tool_calls=calls)
            )

    def _result(self, block: Node) -> Message:
        parts = self._parts(_blocks(block["content"]), "tool")
        result = Message("tool", parts, tool_call_id=block["tool_use_id"].text())
        # Templates have no place for the flag, so the model is told in words.
        opening = "Error: " if block["is_error"].flag() else ""
        if result.images:
            return replace(result, content=[opening, *parts] if opening else parts)
        return replace(result, content=opening + "\n".join(result.texts))

    def _parts(self, blocks: Iterable[Node], role: str, is_opening: bool = False) -> list[Part]:
        return [part for block in blocks for part in self._parts_of(block, role, is_opening)]

    def _parts_of(self, block: Node, role: str, is_opening: bool) -> Sequence[Part]:
        def labelled(keys: Sequence[str], content: Node) -> list[Part]:
            labels = [f"{key.title()}: {text}" for key in keys if (text := block[key].text(""))]
            return [*labels, *self._parts(_blocks(content), role, is_opening)]

        match block["type"].text():
            case "text":
                return [block["text"].text()]
            case "document" if (form := block["source"]["type"].value) in ("text", "content"):
                content = block["source"]["data" if form == "text" else "content"]
                return labelled(("title", "context"), content)
            case "search_result":
                return labelled(("title", "source"), block["content"])
            case "compaction":  # a summary that another server wrote
                return labelled((), block["content"])
            case "tool_reference":
                return [self._tools.load(block["tool_name"].text())]
            case "tool_addition" | "tool_removal":
                return change_tools(block, self._tools)
            case _:
                return to_media(block, role, is_opening)


def _without_billing(part: Part) -> Part:
    return _BILLING_HEADER.sub("", part) if isinstance(part, str) else part


def _blocks(content: Node) -> list[Node]:
    if isinstance(content.value, str):
        return [Node({"type": "text", "text": content.value}, "messages")]
    return content.items()
