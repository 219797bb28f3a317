"""POST /v1/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.budget import charge
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.events import Delta, Event, Finished, Reply, Started, Token
from tokenmill.core.request import Infill, Prompt, Request, Text, TokenIds
from tokenmill.core.sampling_params import MAX_LISTED_IDS
from tokenmill.server.api.http import find_model
from tokenmill.server.api.openai.bodies import ChoicesBody
from tokenmill.server.api.openai.logprobs import LogprobWriter
from tokenmill.server.api.openai.rendering import finish_fields, respond
from tokenmill.server.api.wire import Json, WireList

MAX_CHOICES_IN_ALL = 4096
_BYTES_PER_ID = 16  # in a reply as JSON
_GAP = "<FILL_ME>"


class CompletionBody(ChoicesBody):
    prompt: str | WireList[int] | WireList[str] | WireList[WireList[int]]
    add_special_tokens: bool = True
    suffix: str = ""
    infilling: bool = False
    suffix_first: bool = False

    @property
    def sent_as(self) -> dict[str, str]:
        names = super().sent_as
        if not self.suffix:
            names["suffix"] = "infilling"
        if self.prompt_logprobs is None:
            names["prompt_logprobs"] = "echo"
        return names

    def to_requests(self) -> list[Request]:
        params = self.sampling_params()
        if self.echo and params.logprobs is not None:
            num_top = max(params.logprobs, params.prompt_logprobs or 0)
            params = replace(params, prompt_logprobs=num_top)
        items = self._list_prompts()
        if self.return_token_ids:
            num_bytes = _BYTES_PER_ID * params.n * sum(map(len, items))
            charge(num_bytes, "prompt_token_ids in each choice", "return_token_ids")
        return [Request(self._to_prompt(item), params, self.echo, self.priority) for item in items]

    def _list_prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if not prompts:
            return [[item for item in self.prompt if isinstance(item, int)]]
        if len(prompts) * max(self.num_choices, self.best_of or 0) > MAX_CHOICES_IN_ALL:
            raise InvalidRequestError(
                f"The number of prompts times n, or best_of, is over {MAX_CHOICES_IN_ALL}. Split "
                "the request.",
                "prompt",
            )
        num_listed_ids = len(self.logit_bias or ()) + len(self.stop_token_ids or ())
        num_listed_ids += sum(map(len, self.bad_words or ()))  # about one for each character
        if len(prompts) * num_listed_ids > 4 * MAX_LISTED_IDS:
            raise InvalidRequestError(
                "There are too many prompts for so long a logit_bias, stop_token_ids or bad_words. "
                "Split the request.",
                "prompt",
            )
        return prompts

    def _to_prompt(self, item: str | list[int]) -> Prompt:
        if not (self.suffix or self.infilling):
            if self.suffix_first:
                raise InvalidRequestError("suffix_first needs suffix or infilling.", "suffix_first")
            return Text(item, self.add_special_tokens) if isinstance(item, str) else TokenIds(item)
        if not isinstance(item, str):
            raise InvalidRequestError("suffix needs a prompt of text, not token ids.", "suffix")
        sides = item.split(_GAP, 2) if self.infilling else [item]
        if self.suffix:
            sides.append(self.suffix)
        if len(sides) != 2:
            raise InvalidRequestError(
                f"infilling needs exactly one gap: either {_GAP} in the prompt, or a suffix.",
                "infilling",
            )
        return Infill(sides[0], sides[1], self.suffix_first)


async def create_completion(body: CompletionBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model)
    generation = await body.prepare(model, body.to_requests)
    renderer = _CompletionRenderer(body, body.logprob_writer(http))
    return respond(generation, renderer, body, model.name)


class _CompletionRenderer:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, logprobs: LogprobWriter) -> None:
        self._body = body
        self._logprobs = logprobs
        self._echoed_lengths: dict[int, int] = {}  # by request

    def whole(self, replies: list[Reply]) -> Json:
        choices = []
        for reply in replies:
            text, tokens = self._echo(reply.started)
            extras = self._body.prompt_fields(reply.started)
            for choice in reply.choices:
                end = choice.finished
                all_tokens = [*tokens, *self._after_echo(end.request, choice.tokens)]
                fields = self._choice(end.request, end.choice, text + choice.text, all_tokens, end)
                choices.append(fields | extras | self._body.ids_field(choice.tokens))
        return {"choices": choices}

    def chunks(self, event: Event) -> Iterator[Json]:
        body = self._body
        match event:
            case Started() if (extras := body.prompt_fields(event)) or body.echo:
                text, tokens = self._echo(event)
                for choice in range(body.num_choices):
                    yield {"choices": [self._choice(event.request, choice, text, tokens) | extras]}
            case Delta():
                tokens = self._after_echo(event.request, event.tokens)
                fields = self._choice(event.request, event.choice, event.text, tokens)
                yield {"choices": [fields | body.ids_field(tokens)]}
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
        num_top = self._body.num_logprobs
        return {
            "index": request * self._body.num_choices + choice,
            "text": text,
            "logprobs": None if num_top is None else self._logprobs.columns(tokens, num_top),
            **finish_fields(finished),
        }
