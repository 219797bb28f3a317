"""The bodies of /api/chat and /api/generate."""

import abc
import re
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import (
    Chat,
    Image,
    Infill,
    Message,
    Part,
    Prompt,
    Request,
    Text,
    ToolCall,
)
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.pipeline.input.message_dicts import Node, opening_index, to_call, to_tools
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.pipeline.schemas import close_objects
from tokenmill.server.api.ollama.context import read_context
from tokenmill.server.api.ollama.options import ModelBody
from tokenmill.server.api.wire import Json, WireList, WireModel

SENT_AS = {
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
    "structured_outputs": "format",
    "truncate_prompt_tokens": "truncate",
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_BARE_PROMPT = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class GenerationBody(ModelBody, abc.ABC):
    ignored_fields: ClassVar = frozenset({"shift"})  # a reply that fills the context ends

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @property
    @abc.abstractmethod
    def is_empty(self) -> bool:
        """It only asks for the model to be loaded or unloaded."""

    @abc.abstractmethod
    def to_prompt(self, model: Pipeline) -> Prompt: ...

    def to_requests(self, model: Pipeline) -> list[Request]:
        params = self.options.to_params(
            model,
            structured_outputs=self._structured_outputs(),
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return [Request(self.to_prompt(model), params, truncate=self.truncate)]

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        """As in Ollama, an object has only the keys that its schema lists."""
        if isinstance(self.format, str):
            return StructuredOutputsParams(json_object=True) if self.format else None
        return StructuredOutputsParams(json=close_objects(self.format))

    def _fit_to(self, model: Pipeline, chat: Chat) -> Chat:
        """Clients match the first words of these errors."""
        if not model.prompts.has_chat_template:
            raise InvalidRequestError(
                f'"{self.model}" does not support chat: it has no chat template. Send a prompt '
                "alone to /api/generate, or start the server with --chat-template.",
                "messages",
            )
        if not model.prompts.template_for(chat).reasoning:
            if self.think:
                raise InvalidRequestError(f'"{self.model}" does not support thinking', "think")
            return chat
        effort = self.think if isinstance(self.think, str) else None
        return replace(chat, thinking=self.think is not False, reasoning_effort=effort)


class OllamaMessage(WireModel):
    role: str
    content: str = ""
    thinking: str = ""
    images: WireList[str] = Field(default_factory=list)
    tool_calls: WireList[Json] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatBody(GenerationBody):
    messages: WireList[OllamaMessage] = Field(default_factory=list)
    tools: WireList[Json] = Field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def to_prompt(self, model: Pipeline) -> Chat:
        messages = self._to_messages()
        last = messages[-1]
        continues = last.role == "assistant" and not last.tool_calls
        if continues and not any(last.texts) and len(messages) > 1:  # a place for the reply
            messages, continues = messages[:-1], False
        chat = Chat(
            messages,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tools=to_tools(self.tools),
        )
        return self._fit_to(model, chat)

    def _to_messages(self) -> list[Message]:
        messages: list[Message] = []
        unanswered: list[ToolCall] = []
        opening = opening_index([given.role.lower() for given in self.messages])
        for index, given in enumerate(self.messages):
            role = Node(given.role.lower(), "messages", f"[{index}].role").one_of(_ROLES)
            nodes = Node(given.tool_calls, "messages", f"[{index}].tool_calls").items()
            calls = [_to_call(node, f"call_{index}_{place}") for place, node in enumerate(nodes)]
            images = [] if role == "assistant" else given.images
            content = _with_images(given.content, images, f"messages[{index}].", index != opening)
            message = Message(role, content, reasoning=given.thinking, tool_calls=calls)
            if role == "tool":
                extras = {"name": given.tool_name} if given.tool_name else {}
                call_id = _take_call(unanswered, given) or f"call_{index}"
                message = replace(message, extras=extras, tool_call_id=call_id)
            else:
                unanswered = calls.copy()
            messages.append(message)
        return messages


class OllamaGenerateBody(GenerationBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: WireList[str] = Field(default_factory=list)
    context: WireList[int] = Field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def is_templated_for(self, model: Pipeline) -> bool:
        return model.prompts.has_chat_template and not (self.raw or self.suffix or self.template)

    def to_prompt(self, model: Pipeline) -> Prompt:
        if self.template and not _BARE_PROMPT.fullmatch(self.template):
            raise InvalidRequestError(
                "template is in Go's syntax, of which only {{ .Prompt }} is read. Write out the "
                "prompt and set raw, or start the server with a Jinja --chat-template.",
                "template",
            )
        turns = read_context(self.context)
        if self.images and not self.is_templated_for(model):
            raise InvalidRequestError(
                "images need the chat template. Leave out raw, suffix and template.", "images"
            )
        if self.suffix:
            return Infill(self.prompt, self.suffix)
        if self.is_templated_for(model):
            system = [Message("system", self.system)] if self.system else []
            question = Message("user", _with_images(self.prompt, self.images, "", False))
            return self._fit_to(model, Chat([*system, *turns, question]))
        if self.raw and (self.system or self.context):
            raise InvalidRequestError("raw cannot be combined with system or context.", "raw")
        return Text("".join([*(turn.texts[0] for turn in turns), self.prompt]))


def _with_images(text: str, images: list[str], place: str, is_optional: bool) -> str | list[Part]:
    """Images go first. Each is bare base64, or a data URL, and so never an address to fetch."""
    parts: list[Part] = [
        Image(
            image if image.startswith("data:") else f"data:;base64,{image}",
            f"{place}images[{index}]",
            is_optional,
        )
        for index, image in enumerate(images)
    ]
    return [*parts, *filter(None, [text])] if parts else text


def _to_call(call: Node, default_id: str) -> ToolCall:
    function = call["function"]
    return to_call(function, call["id"].text("") or default_id, function["name"].text())


def _take_call(unanswered: list[ToolCall], result: OllamaMessage) -> str:
    """The id of the call that a result answers. Many clients send no id, and some no name."""
    by_id = (call for call in unanswered if call.id == result.tool_call_id)
    by_name = (call for call in unanswered if call.name == result.tool_name)
    if call := next(by_id, None) or next(by_name, None) or next(iter(unanswered), None):
        unanswered.remove(call)
    return call.id if call else result.tool_call_id
