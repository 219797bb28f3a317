"""POST /v1/chat/completions."""

from collections.abc import Iterator, Sequence

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.events import CallPiece, Choice, Delta, Event, Finished, Reply, Started, Token
from tokenmill.core.request import Request, ToolCall
from tokenmill.pipeline.input.message_dicts import Node, is_custom, name_of, to_messages
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.http import find_model
from tokenmill.server.api.openai.bodies import ChoicesBody
from tokenmill.server.api.openai.custom_input import CustomInputDecoder
from tokenmill.server.api.openai.logprobs import LogprobWriter
from tokenmill.server.api.openai.messages import LegacyChatOptions
from tokenmill.server.api.openai.rendering import finish_fields, respond
from tokenmill.server.api.wire import Json, WireList, charge_repeats


class ChatBody(ChoicesBody, LegacyChatOptions):
    messages: WireList[Json]
    logprobs: bool = False
    include_reasoning: bool = True
    return_prompt_text: bool = False

    @property
    def sent_as(self) -> dict[str, str]:
        return super().sent_as | self.tools_sent_as

    @property
    def echoed_text(self) -> str:
        """As in vLLM, a chat echoes its last message if that is the assistant's."""
        last = to_messages(self.messages[-1:]) if self.echo else []
        return "\n".join(last[0].texts) if last and last[0].role == "assistant" else ""

    def to_requests(self) -> list[Request]:
        params = self.sampling_params(max_tokens=self.max_tokens)  # None fills the context
        messages = to_messages(self.messages)
        charge_repeats(self.echoed_text, params.n, "echo")
        return [Request(self.to_chat(messages), params, priority=self.priority)]


async def create_chat_completion(body: ChatBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model)
    generation = await body.prepare(model, body.to_requests)
    renderer = _ChatRenderer(body, body.logprob_writer(http), model)
    return respond(generation, renderer, body, model.name)


class _ChatRenderer:
    """A reply that is only calls has null for its content, whole or streamed."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, logprobs: LogprobWriter, model: Pipeline) -> None:
        self._model = model
        self._body = body
        self._logprobs = logprobs
        self._may_call = bool(body.tools or body.functions)
        self._choices_with_calls: set[int] = set()
        tools = Node(body.tools, "tools").items()
        self._custom_names = set(map(name_of, filter(is_custom, tools)))
        self._decoders: dict[int, CustomInputDecoder] = {}  # by choice, while in a custom call
        self._echoed = body.echoed_text

    def whole(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        choices = [
            self._choice(own.finished.choice, own.tokens, own.finished, message=self._message(own))
            for own in reply.choices
        ]
        return {"choices": choices} | self._prompt_fields(reply.started)

    def chunks(self, event: Event) -> Iterator[Json]:
        match event:
            case Started():
                # Clients need every choice to appear in order, and its role only once.
                content = self._echoed or (None if self._may_call else "")
                extras = self._prompt_fields(event)
                for choice in range(self._body.num_choices):
                    yield self._chunk(choice, {"role": "assistant", "content": content}) | extras
                    extras = {}
            case Delta():
                delta = self._reasoning(event.reasoning)
                if event.text:
                    delta["content"] = event.text
                if delta or self._body.logprobs or self._body.return_token_ids:
                    yield self._chunk(event.choice, delta, event.tokens)
                for piece in event.calls:  # clients cannot join two pieces within one chunk
                    self._choices_with_calls.add(event.choice)
                    yield self._chunk(event.choice, self._call_piece(event.choice, piece))
            case Finished():
                lacks_content = self._may_call and event.choice not in self._choices_with_calls
                yield self._chunk(event.choice, {"content": ""} if lacks_content else {}, end=event)

    def _prompt_fields(self, started: Started) -> Json:
        fields = self._body.prompt_fields(started)
        if self._body.return_prompt_text:
            fields["prompt_text"] = self._model.prompts.tokenizer.decode(started.prompt_ids)
        return fields

    def _message(self, choice: Choice) -> Json:
        content = self._echoed + choice.text or (None if choice.calls else "")
        message = {"role": "assistant", "content": content} | self._reasoning(choice.reasoning)
        if not choice.calls:
            return message
        calls = [self._open_call(choice.finished.choice, call) for call in choice.calls]
        if self._body.is_legacy:
            return message | {"function_call": calls[0]["function"]}
        return message | {"tool_calls": calls}

    def _open_call(self, choice: int, call: ToolCall) -> Json:
        self._decoders.pop(choice, None)
        if call.name in self._custom_names:
            self._decoders[choice] = CustomInputDecoder()
        kind, fields = self._arguments(choice, call.arguments)
        return {"id": call.id, "type": kind, kind: {"name": call.name} | fields}

    def _arguments(self, choice: int, arguments: str) -> tuple[str, Json]:
        if decoder := self._decoders.get(choice):
            return "custom", {"input": decoder.decode(arguments)}
        return "function", {"arguments": arguments}

    def _call_piece(self, choice: int, piece: CallPiece) -> Json:
        if piece.name is None:
            call: Json = dict([self._arguments(choice, piece.arguments)])
        else:
            call = self._open_call(choice, ToolCall(piece.id or "", piece.name, piece.arguments))
        if self._body.is_legacy:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": piece.index} | call]}

    def _reasoning(self, text: str) -> Json:
        is_shown = text and self._body.include_reasoning
        return {"reasoning": text, "reasoning_content": text} if is_shown else {}

    def _chunk(
        self,
        choice: int,
        delta: Json,
        tokens: Sequence[Token] | None = None,
        end: Finished | None = None,
    ) -> Json:
        return {"choices": [self._choice(choice, tokens, end, delta=delta)]}

    def _choice(
        self, index: int, tokens: Sequence[Token] | None, end: Finished | None, **content: Json
    ) -> Json:
        fields = {"index": index, **content, "logprobs": None, **finish_fields(end)}
        if tokens is not None:
            fields |= self._body.ids_field(tokens)
            if self._body.logprobs:
                fields["logprobs"] = {"content": self._logprobs.entries(tokens)}
        if self._body.is_legacy and fields["finish_reason"] == "tool_calls":
            fields["finish_reason"] = "function_call"
        return fields
