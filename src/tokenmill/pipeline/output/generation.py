"""Running requests, as one stream of events, for threads and for asyncio."""

import asyncio
import functools
import queue
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from dataclasses import replace

from tokenmill.core.errors import GenerationError
from tokenmill.core.events import Event, Finished, Started
from tokenmill.core.jobs import JobHandle, Prefilled, TokenSource, Update
from tokenmill.pipeline.output.best_of import SampleSelector
from tokenmill.pipeline.output.pacing import paced_calls
from tokenmill.pipeline.output.replies import ReplyDecoder
from tokenmill.pipeline.prepared import PreparedRequest
from tokenmill.pipeline.tokenizer import Tokenizer

_IndexedUpdate = tuple[int, Update]  # the request's index, and its job's update
# Hears of each event before the consumer does, and of the error that ends them.
Watch = Callable[[Event | GenerationError], None]

_MAX_UNREAD_UPDATES = 1024  # beyond these, jobs are paused until the consumer has caught up


class Generation:
    """Iterating submits the jobs; closing the iterator, for any reason, cancels what is left.

    Text is decoded by the consumer, so it overlaps with the engine's next step.
    """

    def __init__(
        self,
        source: TokenSource,
        tokenizer: Tokenizer | None,
        requests: Sequence[PreparedRequest],
        max_running: int,
        watch: Watch | None = None,
    ) -> None:
        self._source = source
        self._requests = requests
        self._max_running = max_running
        self._watch = watch
        self._decoders = [ReplyDecoder(i, request, tokenizer) for i, request in enumerate(requests)]
        self._selectors = {
            index: SampleSelector(params)
            for index, params in enumerate(request.request.params for request in requests)
            if params.num_samples > params.n
        }
        self._handles: list[JobHandle] = []
        self._submitted_at: list[float] = []
        self._num_running = 0  # choices that were submitted and have not finished

    def events(self) -> Generator[Event, None, None]:
        updates: queue.SimpleQueue[_IndexedUpdate] = queue.SimpleQueue()
        try:
            while self._top_up(updates.put):
                yield from self._decode(*updates.get())
        finally:
            self._cancel()

    async def async_events(self) -> AsyncGenerator[Event, None]:
        updates: asyncio.Queue[_IndexedUpdate] = asyncio.Queue()
        call_on_loop = paced_calls()
        paused: set[int] = set()

        def receive(item: _IndexedUpdate) -> None:
            updates.put_nowait(item)
            if updates.qsize() > _MAX_UNREAD_UPDATES and self._handles:
                paused.add(item[0])
                self._handles[item[0]].pause()

        try:
            while self._top_up(lambda item: call_on_loop(functools.partial(receive, item))):
                while paused and updates.empty():
                    self._handles[paused.pop()].resume()
                for event in self._decode(*await updates.get()):
                    yield event
        finally:
            self._cancel()

    def _top_up(self, put: Callable[[_IndexedUpdate], object]) -> bool:
        """Submits what there is room for, and returns whether anything is running."""

        def deliver(index: int, update: Update) -> None:
            put((index, update))

        for index in range(len(self._handles), len(self._requests)):
            job = self._requests[index].job
            num_choices = len(job.generated_ids)
            if self._num_running and self._num_running + num_choices > self._max_running:
                break
            self._submitted_at.append(time.monotonic())
            self._handles.append(self._source.submit(job, functools.partial(deliver, index)))
            self._num_running += num_choices
        return self._num_running > 0

    def _decode(self, index: int, update: Update) -> Iterator[Event]:
        if isinstance(update, GenerationError):
            if self._watch:
                self._watch(update)
            raise update
        for event in self._decoders[index].decode(update):
            if isinstance(event, Finished):
                self._num_running -= 1
                if not isinstance(update, Prefilled) and update.ended_by is None:
                    self._handles[index].cancel(event.choice)  # it knows nothing of stop strings
            elif isinstance(event, Started) and isinstance(update, Prefilled):
                prefill_s = time.monotonic() - self._submitted_at[index] - update.queued_s
                event = replace(event, queued_s=update.queued_s, prefill_s=max(prefill_s, 0))
            if self._watch:
                self._watch(event)
            yield from self._selectors[index].select(event) if index in self._selectors else [event]

    def _cancel(self) -> None:
        if self._num_running:
            for handle in self._handles:
                handle.cancel()
        self._handles.clear()  # they lead back here, and a cycle would wait for the collector
