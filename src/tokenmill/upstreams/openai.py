"""An OpenAI-compatible server, through its /completions, since the chat template is ours."""

import contextlib
from collections.abc import Sequence

from tokenmill.core.errors import LoadError, UpstreamError
from tokenmill.core.jobs import Score
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.upstreams.address import Address
from tokenmill.upstreams.http import HttpTransport, NoAnswerError
from tokenmill.upstreams.layout import (
    VLLM_PARAMETERS,
    VLLM_SPELL_ALL,
    Call,
    Layout,
    Message,
    Piece,
    score_of,
)
from tokenmill.upstreams.transport import Connection

_STANDARD = frozenset(
    {
        *("max_tokens", "temperature", "top_p", "seed"),
        *("frequency_penalty", "presence_penalty", "logit_bias"),
    }
)
_VLLM = _STANDARD | VLLM_PARAMETERS | {"logprobs", "cache_salt", "priority"}
# By a model's `owned_by`. Other servers may ignore what OpenAI's API lacks, without a word.
_EXTENDED = {"vllm": _VLLM, "tokenmill": _VLLM | {"typical_p"}}
_REFUSALS = frozenset({400, 413, 422})
_PROBE_ID = 64  # an ordinary token in every real vocabulary


class CompletionsLayout(Layout):
    name = "OpenAI"
    reports_finish = True
    takes_ids = True

    def __init__(self, model: str, owner: str | None) -> None:
        self._model = model
        self.is_extended = owner in _EXTENDED
        self.takes_our_grammars = owner == "tokenmill"
        self.parameters = _EXTENDED.get(owner or "", _STANDARD)

    def takes_constraint(self, form: StructuredOutputsParams) -> bool:
        return self.is_extended

    def encode(self, call: Call) -> Message:
        body = {"model": self._model, "prompt": call.prompt, **call.sampling}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.is_extended:
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            body |= VLLM_SPELL_ALL
        return body

    def decode(self, reply: Message) -> Piece:
        (choice,) = reply.get("choices") or [{}]
        token_ids, scores = choice.get("token_ids") if self.is_extended else None, []
        if self.is_extended and choice.get("logprobs"):
            token_ids = list(map(_id_of, choice["logprobs"]["tokens"]))
            scores = _read_scores(token_ids, choice["logprobs"])
        return Piece(
            text=choice.get("text") or "",
            token_ids=token_ids,
            scores=scores,
            num_tokens_in_all=(reply.get("usage") or {}).get("completion_tokens"),
            finish_reason=choice.get("finish_reason") or None,
        )


async def connect_openai(
    address: Address, model: str | None, cleanup: contextlib.AsyncExitStack
) -> Connection:
    root = address.http_root + (address.path or "/v1")
    transport = HttpTransport(f"{root}/completions", address.headers, _REFUSALS)
    cleanup.push_async_callback(transport.close)
    models = {entry["id"]: entry for entry in (await transport.get(f"{root}/models"))["data"]}
    if model is None and len(models) == 1:
        (model,) = models
    if model is None or model not in models:
        raise LoadError(f"Give --upstream-model one of the server's: {', '.join(models):.500}.")
    layout = CompletionsLayout(model, models[model].get("owned_by"))
    if not layout.is_extended:
        try:
            await _probe(transport, layout, [_PROBE_ID])
        except NoAnswerError:
            raise
        except UpstreamError:
            layout.takes_ids = False
            await _probe(transport, layout, "a")
    return Connection(transport, layout, model, models[model].get("max_model_len") or 0)


async def _probe(transport: HttpTransport, layout: Layout, prompt: str | list[int]) -> None:
    """Nothing but a request tells whether a server takes ids."""
    async for _ in transport.stream(layout.encode(Call(prompt, {"max_tokens": 1}, {}))):
        pass


def _read_scores(token_ids: Sequence[int], logprobs: Message) -> list[Score]:
    rows = zip(token_ids, logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return [
        score_of(id, {_id_of(token): value for token, value in (top or {}).items()} | {id: own})
        for id, own, top in rows
    ]


def _id_of(token: str) -> int:
    return int(token.removeprefix("token_id:"))
