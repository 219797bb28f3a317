"""POST /v1/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from tokenmill.dialects.http import Json, find_model, prepare
from tokenmill.dialects.openai.bodies import GenerationBody
from tokenmill.dialects.openai.rendering import (
    finish_fields,
    logprob_of,
    prompt_logprobs_field,
    respond,
)
from tokenmill.dialects.wire import JsonRoute, WireList
from tokenmill.errors import InvalidRequestError
from tokenmill.events import Delta, Event, Finished, Reply, Started, Token
from tokenmill.request import MAX_LISTED_IDS, Request, Text, TokenIds

router = APIRouter(route_class=JsonRoute)

MAX_CHOICES_IN_ALL = 4096
_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody):
    prompt: str | WireList[int] | WireList[str] | WireList[WireList[int]]
    logprobs: int | bool = False
    add_special_tokens: bool = True

    def to_requests(self) -> list[Request]:
        params = self.sampling_params(self.logprobs, _DEFAULT_MAX_TOKENS)
        if self.echo and params.logprobs is not None:
            num_top = max(params.logprobs, params.prompt_logprobs or 0)
            params = replace(params, prompt_logprobs=num_top)
        return [Request(prompt, params, self.echo) for prompt in self._prompts()]

    def _prompts(self) -> list[Text | TokenIds]:
        if isinstance(self.prompt, str):
            return [Text(self.prompt, self.add_special_tokens)]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if not prompts:
            return [TokenIds([item for item in self.prompt if isinstance(item, int)])]
        if len(prompts) * self.n > MAX_CHOICES_IN_ALL:
            raise InvalidRequestError(
                f"The number of prompts times n is over {MAX_CHOICES_IN_ALL}. Split the request.",
                "prompt",
            )
        if (
            len(prompts) * (len(self.logit_bias) + len(self.stop_token_ids or ()))
            > 4 * MAX_LISTED_IDS
        ):
            raise InvalidRequestError(
                "There are too many prompts for so long a logit_bias or stop_token_ids. Split the "
                "request.",
                "prompt",
            )
        return [
            Text(item, self.add_special_tokens) if isinstance(item, str) else TokenIds(item)
            for item in prompts
        ]


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, http: HttpRequest) -> Response:
    model = find_model(http, body.model)
    generation = await prepare(model, body.to_requests)
    return respond(generation, _CompletionRenderer(body), body, model.name)


class _CompletionRenderer:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody) -> None:
        self._body = body
        self._num_top = (body.top_logprobs or 0) if body.logprobs is True else body.logprobs
        self._echoed_lengths: dict[int, int] = {}  # by request

    def whole(self, replies: list[Reply]) -> Json:
        choices = []
        for reply in replies:
            text, tokens = self._echo(reply.started)
            extras = prompt_logprobs_field(reply.started.prompt_tokens, self._body)
            for choice in reply.choices:
                end = choice.finished
                all_tokens = [*tokens, *self._after_echo(end.request, choice.tokens)]
                fields = self._choice(end.request, end.choice, text + choice.text, all_tokens, end)
                choices.append(fields | extras)
        return {"choices": choices}

    def chunks(self, event: Event) -> Iterator[Json]:
        body = self._body
        match event:
            case Started() if body.echo or body.prompt_logprobs is not None:
                text, tokens = self._echo(event)
                extras = prompt_logprobs_field(event.prompt_tokens, body)
                for choice in range(body.n):
                    yield {"choices": [self._choice(event.request, choice, text, tokens) | extras]}
            case Delta():
                tokens = self._after_echo(event.request, event.tokens)
                yield {"choices": [self._choice(event.request, event.choice, event.text, tokens)]}
            case Finished():
                yield {"choices": [self._choice(event.request, event.choice, "", (), event)]}

    def _echo(self, started: Started) -> tuple[str, Sequence[Token]]:
        if not self._body.echo:
            return "", ()
        self._echoed_lengths[started.request] = len(started.prompt_text)
        return started.prompt_text, started.prompt_tokens

    def _after_echo(self, request: int, tokens: Sequence[Token]) -> Sequence[Token]:
        if not (shift := self._echoed_lengths.get(request)):
            return tokens
        return [replace(token, text_offset=token.text_offset + shift) for token in tokens]

    def _choice(
        self,
        request: int,
        choice: int,
        text: str,
        tokens: Sequence[Token],
        finished: Finished | None = None,
    ) -> Json:
        index = request * self._body.n + choice
        fields = {"index": index, "text": text, "logprobs": self._logprobs(tokens)}
        return fields | finish_fields(finished)

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        if self._body.logprobs is False:
            return None
        return {
            "tokens": [token.utf8.decode(errors="replace") for token in tokens],
            "token_logprobs": [token.score and logprob_of(token.score) for token in tokens],
            "top_logprobs": [self._top_by_text(token) or None for token in tokens],
            "text_offset": [token.text_offset for token in tokens],
        }

    def _top_by_text(self, token: Token) -> dict[str, float]:
        """The likeliest, and the token itself. Of those that read alike, the best one counts."""
        top: dict[str, float] = {}
        for candidate in sorted(token.candidates, key=lambda c: c.rank):
            if candidate.rank <= self._num_top or candidate.id == token.id:
                top.setdefault(candidate.text, logprob_of(candidate))
        return top
