"""POST /v1/chat/completions."""

from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from tokenmill.dialects.http import Json, find_model, prepare
from tokenmill.dialects.openai.bodies import GenerationBody
from tokenmill.dialects.openai.messages import ChatOptions, WireMessage
from tokenmill.dialects.openai.rendering import (
    finish_fields,
    logprob_of,
    prompt_logprobs_field,
    respond,
)
from tokenmill.dialects.wire import JsonRoute, WireList
from tokenmill.events import Candidate, Delta, Event, Finished, Reply, Started, Token
from tokenmill.request import Request

router = APIRouter(route_class=JsonRoute)


class ChatBody(GenerationBody, ChatOptions):
    messages: WireList[WireMessage]
    logprobs: bool = False

    def to_requests(self) -> list[Request]:
        params = self.sampling_params(self.logprobs, default_max_tokens=None)
        return [Request(self.to_chat(self.messages), params)]


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, http: HttpRequest) -> Response:
    model = find_model(http, body.model)
    return respond(await prepare(model, body.to_requests), _ChatRenderer(body), body, model.name)


class _ChatRenderer:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody) -> None:
        self._body = body
        # As in vLLM, a chat echoes its last message if that is the assistant's.
        last = body.messages[-1].to_message()
        self._echoed = "\n".join(last.texts) if body.echo and last.role == "assistant" else ""

    def whole(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        choices = [
            {
                "index": choice.finished.choice,
                "message": {"role": "assistant", "content": self._echoed + choice.text},
                "logprobs": self._logprobs(choice.tokens),
                **finish_fields(choice.finished),
            }
            for choice in reply.choices
        ]
        return {"choices": choices} | prompt_logprobs_field(reply.started.prompt_tokens, self._body)

    def chunks(self, event: Event) -> Iterator[Json]:
        match event:
            case Started():
                # Clients need every choice to appear in order, and its role only once.
                extras = prompt_logprobs_field(event.prompt_tokens, self._body)
                for choice in range(self._body.n):
                    yield _chunk(choice, {"role": "assistant", "content": self._echoed}) | extras
                    extras = {}
            case Delta() if event.text or self._body.logprobs:
                yield _chunk(event.choice, {"content": event.text}, self._logprobs(event.tokens))
            case Finished():
                yield _chunk(event.choice, {}, finished=event)

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        if not self._body.logprobs:
            return None
        content = [
            _entry(token.score) | {"top_logprobs": list(map(_entry, token.top))}
            for token in tokens
            if token.score
        ]
        return {"content": content}


def _chunk(
    choice: int, delta: Json, logprobs: Json | None = None, finished: Finished | None = None
) -> Json:
    fields = {"index": choice, "delta": delta, "logprobs": logprobs}
    return {"choices": [fields | finish_fields(finished)]}


def _entry(candidate: Candidate) -> Json:
    return {
        "token": candidate.text,
        "logprob": logprob_of(candidate),
        "bytes": list(candidate.utf8),
    }
