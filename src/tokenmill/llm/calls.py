"""Each method of the Python API: the requests that it makes, and what becomes of their replies."""

import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.events import Reply
from tokenmill.core.request import Prompt, Request, Text, TokenIds
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.core.vllm.keywords import METHOD_KEYWORDS
from tokenmill.llm import inputs, outputs
from tokenmill.llm.adapters import RequestedAdapters
from tokenmill.llm.inputs import BeamSearchParams, ChatOptions, Params, Prompts
from tokenmill.llm.outputs import BeamSearchOutput, RequestOutput, ScoreOutput

if TYPE_CHECKING:
    from tokenmill.pipeline.input.prompts import PromptEncoder

Output = TypeVar("Output")


@dataclass(frozen=True)
class Call(Generic[Output]):
    requests: Sequence[Request]
    to_output: Callable[[int, Reply], Output]  # given the request's index

    @property
    def order(self) -> list[int]:
        """In which the requests start. Only so many of a long batch are in the engine at once."""
        return sorted(range(len(self.requests)), key=lambda index: self.requests[index].priority)


class Calls:
    def __init__(self, encoder: "PromptEncoder", adapters: RequestedAdapters) -> None:
        self._encoder = encoder
        self._adapters = adapters
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Prompts, params: Params, options: Mapping[str, Any]
    ) -> Call[RequestOutput]:
        _check_keywords(options, {"priority", "lora_request"})
        return self._complete(inputs.list_prompts(prompts), params, options)

    def chat(
        self, messages: Any, params: Params, options: Mapping[str, Any]
    ) -> Call[RequestOutput]:
        _check_keywords(options, ChatOptions.__optional_keys__)
        chats = inputs.list_chats(messages, cast(ChatOptions, options))
        return self._complete(chats, params, options)

    def beam_search(
        self, prompts: Prompts, params: BeamSearchParams, options: Mapping[str, Any]
    ) -> Call[BeamSearchOutput]:
        _check_keywords(options, {"lora_request"})
        if not isinstance(params, BeamSearchParams):
            raise InvalidRequestError("params must be a BeamSearchParams.", "params")
        requests = inputs.pair_up(inputs.list_prompts(prompts), params.to_sampling_params())
        echoing = [replace(request, echo=True) for request in requests]
        adapted = self._adapt(echoing, options.get("lora_request"))
        return Call(adapted, lambda _, reply: outputs.to_beams(reply))

    def score(
        self, prompts: Prompts, continuations: Prompts | None, lora_request: Any
    ) -> Call[ScoreOutput]:
        contexts = inputs.list_prompts(prompts)
        joined: list[tuple[Prompt, int]] = [(context, 0) for context in contexts]
        if continuations is not None:
            endings = inputs.list_prompts(continuations)
            contexts *= len(endings) if len(contexts) == 1 else 1
            inputs.check_one_each(contexts, endings, "continuations")
            joined = [_join(*pair, self._encoder) for pair in zip(contexts, endings, strict=True)]
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        requests = self._adapt([Request(prompt, params) for prompt, _ in joined], lora_request)

        def to_output(index: int, reply: Reply) -> ScoreOutput:
            whole, num_context_tokens = joined[index]
            if isinstance(whole, TokenIds):  # its start is lost if the model was loaded to truncate
                num_context_tokens -= len(whole.ids) - len(reply.started.prompt_ids)
            return outputs.to_score(reply, max(num_context_tokens, 0))

        return Call(requests, to_output)

    def _complete(
        self, prompts: Sequence[Prompt], params: Params, options: Mapping[str, Any]
    ) -> Call[RequestOutput]:
        requests = inputs.prioritize(inputs.pair_up(prompts, params), options.get("priority"))
        requests = self._adapt(requests, options.get("lora_request"))
        ids = [str(next(self._request_ids)) for _ in requests]
        return Call(
            requests, lambda i, reply: outputs.to_request_output(ids[i], requests[i], reply)
        )

    def _adapt(self, requests: list[Request], lora_request: Any) -> list[Request]:
        if lora_request is None:
            return requests
        adapters = self._adapters.for_prompts(lora_request, len(requests))
        return [replace(r, adapter=own) for r, own in zip(requests, adapters, strict=True)]


def _check_keywords(options: Mapping[str, Any], own: Set[str]) -> None:
    for name in METHOD_KEYWORDS.translate(options, own).keys() - own:
        raise InvalidRequestError(f"There is no argument {name!r}. See docs/python.md.", name)


def _join(
    context: Text | TokenIds, ending: Text | TokenIds, encoder: "PromptEncoder"
) -> tuple[TokenIds, int]:
    """Also how many of the ids are the context's. A token that spans both belongs to the ending."""
    if context.images or ending.images:
        raise InvalidRequestError(
            "With images, score the prompt and its continuation as one prompt.", "continuations"
        )
    context_ids = encoder.encode(context) if isinstance(context, Text) else context.ids
    if isinstance(ending, TokenIds):
        token_ids = [*context_ids, *ending.ids]
    elif isinstance(context, Text):
        token_ids = encoder.encode(Text(context.text + ending.text))
    else:
        token_ids = [*context_ids, *encoder.encode(Text(ending.text, add_special_tokens=False))]
    pairs = zip(context_ids, token_ids, strict=False)
    num_shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if not num_shared:
        raise InvalidRequestError(
            "A continuation is scored after at least one whole token. Lengthen the prompt.",
            "prompt",
        )
    return TokenIds(token_ids), num_shared
