"""Conversations as blocks of content."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Message, ToolCall
from tokenmill.server.api.anthropic.signatures import thinking_in
from tokenmill.server.api.wire import WireList, WireModel


class TextBlock(WireModel):
    type: Literal["text"]
    text: str


class ThinkingBlock(WireModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def reasoning(self) -> str:
        return self.thinking or thinking_in(self.signature)


class ToolUseBlock(WireModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(WireModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | WireList[TextBlock] = ""
    is_error: bool = False


Block = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock

_ONLY_FROM = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user"}


class Turn(WireModel):
    role: Literal["user", "assistant", "system"]
    content: str | WireList[Annotated[Block, Field(discriminator="type")]]


def to_messages(system: str | Sequence[TextBlock], turns: Sequence[Turn]) -> list[Message]:
    """Neighbouring turns of one role count as one."""
    messages = [Message("system", _texts(_as_blocks(system)))] if system else []
    for role, same in itertools.groupby(turns, key=lambda turn: turn.role):
        blocks = [block for turn in same for block in _as_blocks(turn.content)]
        messages += _split_turn(role, blocks)
    return messages


def _split_turn(role: str, blocks: Sequence[Block]) -> Iterator[Message]:
    """Chat templates want each tool result as a message of its own, right after the calls."""
    for block in blocks:
        if (owner := _ONLY_FROM.get(type(block), role)) != role:
            raise InvalidRequestError(
                f"A {block.type} block is in a turn of the role {role}. Give it the role {owner}.",
                "messages",
            )
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    yield from map(_result_message, results)
    if not results or len(results) < len(blocks):
        yield Message(
            role,
            _texts(blocks),
            reasoning="".join(b.reasoning for b in blocks if isinstance(b, ThinkingBlock)),
            tool_calls=[
                ToolCall(block.id, block.name, pydantic_core.to_json(block.input).decode())
                for block in blocks
                if isinstance(block, ToolUseBlock)
            ],
        )


def _result_message(result: ToolResultBlock) -> Message:
    text = "\n".join(_texts(_as_blocks(result.content)))
    # Templates have no place for the flag, so the model is told in words.
    content = f"Error: {text}" if result.is_error else text
    return Message("tool", content, tool_call_id=result.tool_use_id)


def _as_blocks(content: str | Sequence[Block]) -> Sequence[Block]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


def _texts(blocks: Sequence[Block]) -> list[str]:
    return [block.text for block in blocks if isinstance(block, TextBlock)]
