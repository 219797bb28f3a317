"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Chat, NamedTool, Request, ToolChoice
from tokenmill.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenmill.pipeline.input.message_dicts import Node
from tokenmill.server.api.anthropic.messages import Conversation, Effort
from tokenmill.server.api.anthropic.tools import declare_tools
from tokenmill.server.api.wire import Json, Unsupported, WireList, WireModel

THREAD_LOST = "thread_not_found"
SENT_AS = {
    "stop": "stop_sequences",
    "structured_outputs": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "truncate_prompt_tokens": "the server's --truncate",
}


class ToolPolicy(WireModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequestError("tool_choice of type tool needs a name.", "tool_choice")
        return NamedTool(self.name)


class Thinking(WireModel):
    ignored_fields: ClassVar = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    # "updates" and "titles" ask for less than the text, and we have nothing shorter to give.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class OutputFormat(WireModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(WireModel):
    ignored_fields: ClassVar = frozenset({"task_budget"})

    format: OutputFormat | None = None
    effort: Effort | None = None


class Thread(WireModel):
    ignored_fields: ClassVar = frozenset({"previous_message_id"})

    type: Literal["create", "continue"]


class ConversationBody(WireModel):
    # Hints, and settings of a hosted service.
    ignored_fields: ClassVar = frozenset(
        {"billing_policy", "cache_control", "container", "context_management", "diagnostics"}
        | {"fallback_credit_token", "fallbacks", "inference_geo", "metadata", "resumption"}
        | {"server_timeout_minutes", "service_tier", "speed"}
    )

    model: str | None = None
    messages: WireList[Json]
    system: str | WireList[Json] = ""
    tools: WireList[Json] = Field(default_factory=list)
    tool_choice: ToolPolicy = Field(default_factory=ToolPolicy)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    thread: Thread | None = None
    compaction: Unsupported = None
    mcp_servers: WireList[Json] = Field(default_factory=list)

    def to_chat(self) -> Chat:
        if self.thread and self.thread.type == "continue":
            # On this code, Anthropic's clients send all of it again, which the prefix cache has.
            raise InvalidRequestError(
                "Threads are not stored here. Send the whole conversation.", "thread", THREAD_LOST
            )
        tools = declare_tools(Node(self.tools, "tools"))
        if self.mcp_servers:
            tools.leave_out("mcp_servers")
        conversation = Conversation(self.system, self.messages, tools)
        messages = conversation.messages
        if not (self.messages and messages):
            raise InvalidRequestError("messages is empty. Send at least one.", "messages")
        is_prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        if is_prefilled and not any(messages[-1].texts):
            messages, is_prefilled = messages[:-1], False
        effort = conversation.effort or self.output_config.effort
        chat = Chat(
            messages,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled" if self.thinking else effort is not None,
            reasoning_effort=effort,
            thinking_budget_tokens=self.thinking.budget_tokens if self.thinking else None,
        )
        return tools.offer(chat, self.tool_choice.to_choice())


class MessageBody(ConversationBody):
    max_tokens: int
    stream: bool = False
    stop_sequences: WireList[str] | None = None
    temperature: float | None = Field(None, le=2)
    top_p: float | None = None
    top_k: int | None = None
    cache_salt: str | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`

    def to_requests(self) -> list[Request]:
        form = self.output_config.format or self.output_format
        params = SamplingParams(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            cache_salt=self.cache_salt,
            structured_outputs=StructuredOutputsParams(json=form.json_schema) if form else None,
        )
        return [Request(self.to_chat(), params, priority=self.priority)]
