"""The body of POST /v1/responses."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from tokenmill.core.budget import charge
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Message, Request
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.pipeline.input.message_dicts import Node
from tokenmill.server.api.openai.bodies import GenerationBody
from tokenmill.server.api.openai.constraints import ResponseFormat
from tokenmill.server.api.openai.messages import ChatOptions, ReasoningEffort
from tokenmill.server.api.openai.responses.items import Conversation
from tokenmill.server.api.openai.responses.tools import ResponseTools
from tokenmill.server.api.openai.unsupported import unsupported
from tokenmill.server.api.wire import Json, WireDict, WireList, WireModel, to_json, validate

_NUM_SNAPSHOTS = 6  # of the response as JSON at once: two events, joined, with room to grow
_REPEATED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
)


class TextOptions(WireModel):
    ignored_fields: ClassVar = frozenset({"verbosity"})

    format: ResponseFormat | None = None


class ReasoningOptions(WireModel):
    ignored_fields: ClassVar = frozenset({"context", "generate_summary", "mode", "summary"})

    effort: ReasoningEffort | None = None


class CacheOptions(WireModel):
    ignored_fields: ClassVar = frozenset({"comparison_response_id", "mode", "ttl"})

    prewarm: bool = False  # only fill the prefix cache


class ResponseBody(GenerationBody, ChatOptions):
    ignored_fields: ClassVar = frozenset(
        {"access_programs", "background_options", "client_metadata", "context_management"}
        | {"image", "logprobs", "max_tool_calls", "prompt", "storage_routing", "stream_options"}
    )

    input: str | WireList[Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: WireList[str] = Field(default_factory=list)
    metadata: WireDict[str] = Field(default_factory=dict)
    prompt_cache_options: CacheOptions = Field(default_factory=CacheOptions)

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input

    @property
    def sent_as(self) -> dict[str, str]:
        names = super().sent_as | {"messages": "input"}
        if self._wants_logprobs:
            names["logprobs"] = "top_logprobs" if self.top_logprobs else "include"
        if self.truncation == "auto" and self.truncate_prompt_tokens is None:
            names["truncate_prompt_tokens"] = "truncation"
        if self.max_output_tokens is not None:
            names["max_tokens"] = "max_output_tokens"
        if self.reasoning.effort:
            names["reasoning_effort"] = "reasoning.effort"
        return names

    def constraints(self) -> dict[str, dict[str, Any]]:
        options = self.text.format and self.text.format.to_options("text.format")
        return super().constraints() | ({"text.format": options} if options else {})

    def to_request(self, earlier: list[Json], items: list[Json], tools: ResponseTools) -> Request:
        """`items` is the input with its references resolved. `tools` learns of every tool."""
        tools.declare(Node(self.tools, "tools"))
        conversation = Conversation(tools)
        conversation.extend(earlier)
        conversation.extend(items)
        if conversation.format is not None:
            self.text = validate(TextOptions, {"format": conversation.format}, "input[].text")
        instructions = [Message("system", self.instructions)] if self.instructions else []
        effort = conversation.effort or self.reasoning.effort
        chat = self.to_chat([*instructions, *conversation.messages], effort)
        num_bytes = _NUM_SNAPSHOTS * len(to_json(self.settings()))
        charge(num_bytes, "the settings that a response repeats", "tools")
        return Request(tools.offer(chat, self.tool_choice), self._params(), priority=self.priority)

    def settings(self) -> Json:
        """What a response repeats of its request."""
        return {name: getattr(self, name) for name in _REPEATED} | {
            "tool_choice": self.tool_choice or "auto",
            "text": {"format": {"type": "text"}}
            | self.text.model_dump(by_alias=True, exclude_unset=True),
            "reasoning": self.reasoning.model_dump(),
        }

    def _tool_options(self) -> dict[str, Any]:
        return {"parallel_tool_calls": self.parallel_tool_calls}  # `ResponseTools` has the rest

    @property
    def _wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def _params(self) -> SamplingParams:
        for name, is_asked in {
            "n": self.num_choices != 1,
            "logprobs": bool((self.model_extra or {}).get("logprobs")),
            "prompt": "prompt" in self.model_fields_set,  # a template that OpenAI keeps
            "prompt_logprobs": self.prompt_logprobs is not None,
        }.items():
            if is_asked:
                raise unsupported(name)
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        if limit == 0:
            raise InvalidRequestError("max_tokens must be at least 1.", "max_tokens")
        overrides: dict[str, int | None] = {
            "max_tokens": 0 if self.prompt_cache_options.prewarm else limit
        }
        if self._wants_logprobs:
            overrides["logprobs"] = self.top_logprobs or 0
        if self.truncation == "auto" and self.truncate_prompt_tokens is None:
            overrides["truncate_prompt_tokens"] = -1
        return self.sampling_params(**overrides)
