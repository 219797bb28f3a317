"""The fields that shape a chat's prompt."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Chat, Message
from tokenmill.pipeline.input.message_dicts import to_allowed_tools, to_tool_choice, to_tools
from tokenmill.server.api.wire import Json, WireList, WireModel

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MAX_THINKING_BUDGET = 2**31 - 1  # tokens; a larger one is never reached


class ChatOptions(WireModel):
    add_generation_prompt: bool | None = None  # default: unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    tools: WireList[Json] = Field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int = Field(-1, ge=-1)  # -1 sets no limit
    documents: WireList[Json] = Field(default_factory=list)

    def to_chat(self, messages: Sequence[Message], effort: ReasoningEffort | None = None) -> Chat:
        opens_turn = self.add_generation_prompt
        if opens_turn is None:
            opens_turn = not self.continue_final_message
        effort = effort or self.reasoning_effort
        budget = self.thinking_token_budget
        documents = {"documents": self.documents} if self.documents else {}
        return Chat(
            messages,
            add_generation_prompt=opens_turn,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            template_kwargs=documents | self.chat_template_kwargs,
            thinking=None if effort is None else effort != "none",
            reasoning_effort=None if effort == "none" else effort,
            thinking_budget_tokens=None if budget == -1 else min(budget, MAX_THINKING_BUDGET),
            **self._tool_options(),
        )

    def _tool_options(self) -> dict[str, Any]:
        return {
            "tools": to_tools(self.tools),
            "tool_choice": to_tool_choice(self.tool_choice),
            "allowed_tools": to_allowed_tools(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class LegacyChatOptions(ChatOptions):
    """Also takes tools under their older names, which allow one call in a reply."""

    functions: WireList[Json] = Field(default_factory=list)
    function_call: str | Json | None = None

    @property
    def is_legacy(self) -> bool:
        return bool(self.functions) or self.function_call not in (None, "none", "auto")

    @property
    def tools_sent_as(self) -> dict[str, str]:
        return {"tools": "functions", "tool_choice": "function_call"} if self.is_legacy else {}

    def _tool_options(self) -> dict[str, Any]:
        if not self.is_legacy:
            return super()._tool_options()
        if self.tools or self.tool_choice not in (None, "auto"):
            raise InvalidRequestError(
                "functions and function_call cannot be mixed with the parameters that replaced "
                "them. Send one pair or the other.",
                "functions" if self.functions else "function_call",
            )
        return {
            "tools": to_tools(self.functions),
            "tool_choice": to_tool_choice(self.function_call),
            "parallel_tool_calls": False,
        }
