"""Chat messages on the wire."""

import contextlib
from typing import Any, Literal

import pydantic_core
from pydantic import Field, field_validator

from tokenmill.dialects.wire import WireList, WireModel
from tokenmill.request import Chat, Message


class TextPart(WireModel):
    type: str
    text: str

    @field_validator("type")
    @classmethod
    def _refuse_media(cls, kind: str) -> str:
        if kind != "text":
            raise ValueError(f"this model reads only text, not parts of type {kind!r:.40}")
        return kind


class FunctionCall(WireModel):
    name: str
    arguments: Any = "{}"

    @field_validator("arguments")
    @classmethod
    def _decode(cls, arguments: Any) -> Any:
        """Templates expect an object, and would encode a string twice."""
        with contextlib.suppress(ValueError):
            return pydantic_core.from_json(arguments) if isinstance(arguments, str) else arguments
        return arguments


class ToolCall(WireModel):
    function: FunctionCall


class WireMessage(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | WireList[TextPart] = ""
    tool_calls: WireList[ToolCall] = Field(default_factory=list)

    def to_message(self) -> Message:
        content = self.content if isinstance(self.content, str) else [p.text for p in self.content]
        extras = dict(self.model_extra or {})
        if self.tool_calls:
            extras["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return Message(self.role, content, extras)


class ChatOptions(WireModel):
    add_generation_prompt: bool | None = None  # default: unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def to_chat(self, messages: list[WireMessage]) -> Chat:
        opens_turn = self.add_generation_prompt
        return Chat(
            [message.to_message() for message in messages],
            add_generation_prompt=not self.continue_final_message
            if opens_turn is None
            else opens_turn,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            template_kwargs=self.chat_template_kwargs,
        )
