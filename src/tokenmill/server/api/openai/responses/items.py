"""Turns a list of items into a chat's messages."""

from dataclasses import dataclass, field

from tokenmill.core.request import Message, ToolCall
from tokenmill.pipeline.input.message_dicts import Node, to_call, to_content
from tokenmill.server.api.wire import Json

_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_ROLES = ("system", "developer", "user", "assistant")
_TEXT_TYPES = ("input_text", "output_text", "text")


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


def items_to_messages(items: list[Json]) -> list[Message]:
    turns: list[Message | _AssistantTurn] = []

    def assistant_turn() -> _AssistantTurn:
        if not turns or not isinstance(turn := turns[-1], _AssistantTurn):
            turns.append(turn := _AssistantTurn())
        return turn

    for item in Node(items, "input").items():
        match item["type"].text("message"):
            case "message" if item["role"].value == "assistant":
                assistant_turn().texts += _texts(item["content"], _TEXT_TYPES)
            case "message":
                if item["role"].value not in _ROLES:
                    item["role"].refuse(f"the roles are {', '.join(_ROLES)}")
                turns.append(Message(item["role"].value, to_content(item["content"], _TEXT_TYPES)))
            case "reasoning":
                parts = item["content"] if item["content"].value else item["summary"]
                assistant_turn().thoughts += _texts(parts, ("reasoning_text", "summary_text"))
            case "function_call":
                assistant_turn().calls.append(to_call(item, item["call_id"].text()))
            case "function_call_output":
                output = to_content(item["output"], _TEXT_TYPES)
                turns.append(Message("tool", output, tool_call_id=item["call_id"].text()))
            case _:
                item["type"].refuse(f"the types that are supported are {', '.join(_TYPES)}")
    return [turn if isinstance(turn, Message) else turn.to_message() for turn in turns]


def _texts(parts: Node, text_types: tuple[str, ...]) -> list[str]:
    content = to_content(parts, text_types)
    return list(filter(None, [content] if isinstance(content, str) else content))
