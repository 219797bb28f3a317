"""The Python API, shaped as vLLM's."""

import contextlib
import itertools
import numbers
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.config import ModelConfig
from tokenmill.errors import InvalidRequestError
from tokenmill.events import Choice, FinishReason, Reply, Token, fold
from tokenmill.request import Request, SamplingParams, Text, TokenIds

# Text, token ids, or vLLM's {"prompt": ...} and {"prompt_token_ids": ...}.
PromptInput = str | Sequence[int] | Mapping[str, Any]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    # Both None unless `logprobs` was set. Each position has its own token and the likeliest ones.
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason
    stop_reason: str | int | None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


class LLM:
    """A model in this process. Its keywords are the engine's flags, listed in docs/reference.md.

    Threads may call it at the same time; their prompts are batched together.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        from tokenmill.loader import load  # so that importing the package stays quick

        self._model = load(ModelConfig.from_keywords(model, settings)).model
        self._request_ids = itertools.count()
        self._close = weakref.finalize(self, self._model.close)

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. Nothing runs unless every prompt is valid."""
        listed = _list_prompts(prompts)
        params = sampling_params or SamplingParams()
        params_list = [params] * len(listed) if isinstance(params, SamplingParams) else params
        if not all(isinstance(own, SamplingParams) for own in params_list):
            raise InvalidRequestError(
                "sampling_params must be a SamplingParams, or a list of them.", "sampling_params"
            )
        if len(params_list) != len(listed):
            raise InvalidRequestError(
                f"There are {len(listed)} prompts and {len(params_list)} sampling_params. "
                "Give one for all, or one for each.",
                "sampling_params",
            )
        requests = list(map(Request, listed, params_list))
        generation = self._model.generate([self._model.prepare(request) for request in requests])
        with contextlib.closing(generation.events()) as events:
            return list(map(self._to_output, requests, fold(events)))

    def close(self) -> None:
        """Stops the engine. This also happens when the object is collected, and at exit."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _to_output(self, request: Request, reply: Reply) -> RequestOutput:
        started = reply.started
        prompt_logprobs = [_logprobs_at(token) or None for token in started.prompt_tokens]
        return RequestOutput(
            request_id=str(next(self._request_ids)),
            prompt=request.prompt.text if isinstance(request.prompt, Text) else None,
            prompt_token_ids=list(started.prompt_ids),
            prompt_logprobs=prompt_logprobs or None,
            outputs=[_to_completion(choice, request.params) for choice in reply.choices],
            num_cached_tokens=started.num_cached_tokens,
        )


def _list_prompts(prompts: Any) -> list[Text | TokenIds]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [_to_prompt(prompts)]
    items = list(prompts)
    is_one_prompt = bool(items) and isinstance(items[0], numbers.Integral)
    return [_to_prompt(prompt) for prompt in ([items] if is_one_prompt else items)]


def _to_prompt(prompt: Any) -> Text | TokenIds:
    if isinstance(prompt, Mapping):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return Text(prompt)
    try:
        return TokenIds(list(prompt))
    except TypeError:
        raise InvalidRequestError(
            "A prompt is a string or a list of token ids.", "prompt"
        ) from None


def _to_completion(choice: Choice, params: SamplingParams) -> CompletionOutput:
    has_logprobs = params.logprobs is not None
    total = sum(token.score.logprob for token in choice.tokens if token.score)
    return CompletionOutput(
        index=choice.finished.choice,
        text=choice.text,
        token_ids=[token.id for token in choice.tokens],
        cumulative_logprob=total if has_logprobs else None,
        logprobs=list(map(_logprobs_at, choice.tokens)) if has_logprobs else None,
        finish_reason=choice.finished.reason,
        stop_reason=choice.finished.stop_reason,
    )


def _logprobs_at(token: Token) -> dict[int, Logprob]:
    return {c.id: Logprob(c.logprob, c.rank, c.text) for c in token.candidates}
