"""A loaded model that runs calls, for threads and for asyncio."""

import asyncio
import contextlib
import os
import secrets
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from tokenmill.core.config import DEFAULT_MAX_SEQUENCES, ModelConfig
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.events import Event, fold
from tokenmill.core.vllm.flags import FLAGS
from tokenmill.llm.adapters import RequestedAdapters
from tokenmill.llm.calls import Call, Calls, Output
from tokenmill.llm.outputs import CompletionOutput, Pieces
from tokenmill.llm.progress import Progress

if TYPE_CHECKING:
    from tokenmill.pipeline.output.generation import Generation
    from tokenmill.pipeline.prepared import PreparedRequest

_SETTINGS = {field.name for field in fields(ModelConfig)}

_TOKENS_PER_WHOLE_UPDATE = 32  # nobody reads a whole reply early, and each update has a cost


class Executor:
    """The asynchronous methods take a function that makes the call, which runs off the loop."""

    def __init__(self, model: Any, keywords: Mapping[str, Any]) -> None:
        from tokenmill.loader.load import load, load_objects  # keeps the package quick to import

        settings = FLAGS.translate(keywords, _SETTINGS)
        if isinstance(model, str | os.PathLike):
            self.model = load(ModelConfig.from_keywords(model, settings)).model
        else:
            self.model = load_objects(model, settings.pop("tokenizer", None), settings).model
        # Enough to keep the engine full. The rest of a long batch waits here, where it is small.
        self._max_running = 2 * (settings.get("max_num_seqs") or DEFAULT_MAX_SEQUENCES)
        self.calls = Calls(self.model.prompts, RequestedAdapters(self.model))
        self.close = weakref.finalize(self, self.model.close)

    def run(self, call: Call[Output], shows_progress: bool) -> list[Output]:
        generation = self._prepare(call, _TOKENS_PER_WHOLE_UPDATE)
        with (
            _progress(call, shows_progress) as progress,
            contextlib.closing(generation.events()) as events,
        ):
            return _collect(call, map(progress.count, events))

    async def run_async(
        self, make_call: Callable[[], Call[Output]], shows_progress: bool
    ) -> list[Output]:
        call = await asyncio.to_thread(make_call)
        generation = await asyncio.to_thread(self._prepare, call, _TOKENS_PER_WHOLE_UPDATE)
        with _progress(call, shows_progress) as progress:
            async with contextlib.aclosing(generation.async_events()) as events:
                collected = [progress.count(event) async for event in events]
        return await asyncio.to_thread(_collect, call, collected)

    def stream(self, call: Call[Any]) -> Generator[CompletionOutput, None, None]:
        pieces = _pieces(call)
        with contextlib.closing(self._prepare(call).events()) as events:
            for event in events:
                yield from pieces.of(event)

    async def stream_async(
        self, make_call: Callable[[], Call[Any]]
    ) -> AsyncGenerator[CompletionOutput, None]:
        call = await asyncio.to_thread(make_call)
        pieces = _pieces(call)
        generation = await asyncio.to_thread(self._prepare, call)
        async with contextlib.aclosing(generation.async_events()) as events:
            async for event in events:
                for piece in pieces.of(event):
                    yield piece

    def _prepare(self, call: Call[Any], tokens_per_update: int = 1) -> "Generation":
        """Nothing runs unless every request is valid."""
        prepared: list[PreparedRequest] = []
        request_id = secrets.token_hex(8)  # one for the call, so that threads get equal shares
        for index, request in enumerate(call.requests):
            try:
                previous = prepared[-1] if prepared else None
                prepared.append(self.model.prepare(request, previous, request_id=request_id))
            except InvalidRequestError as error:
                if len(call.requests) > 1:
                    error.add_note(f"It is the prompt at index {index}.")
                raise
        ordered = [_with_updates_of(tokens_per_update, prepared[index]) for index in call.order]
        return self.model.generate(ordered, self._max_running)


def _with_updates_of(num_tokens: int, prepared: "PreparedRequest") -> "PreparedRequest":
    if prepared.request.params.stop_strings:  # the engine runs on until their text is seen
        return prepared
    return replace(prepared, job=replace(prepared.job, tokens_per_update=num_tokens))


def _progress(call: Call[Any], is_wanted: bool) -> Progress:
    return Progress(sum(request.params.n for request in call.requests), bool(is_wanted))


def _collect(call: Call[Output], events: Iterable[Event]) -> list[Output]:
    replies = dict(zip(call.order, fold(events), strict=True))
    return [call.to_output(index, replies[index]) for index in range(len(replies))]


def _pieces(call: Call[Any]) -> Pieces:
    if len(call.requests) != 1:
        raise InvalidRequestError("A stream takes one prompt. Open one for each.", "prompt")
    params = call.requests[0].params
    if params.prompt_logprobs is not None:
        raise InvalidRequestError(
            "A stream has no prompt_logprobs. Use generate.", "prompt_logprobs"
        )
    return Pieces(params)
