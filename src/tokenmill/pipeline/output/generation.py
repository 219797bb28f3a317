"""Running requests, as one stream of events, for threads and for asyncio."""

import functools
import queue
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace

from tokenmill.core.budget import RequestBudget, current_budget
from tokenmill.core.errors import GenerationError, TokenmillError
from tokenmill.core.events import Event, Finished, Started
from tokenmill.core.jobs import Generated, GeneratedText, JobHandle, Prefilled, TokenSource, Update
from tokenmill.pipeline.output import reply_cost
from tokenmill.pipeline.output.best_of import SampleSelector
from tokenmill.pipeline.output.pacing import Inbox
from tokenmill.pipeline.output.replies import ReplyDecoder
from tokenmill.pipeline.prepared import PreparedRequest
from tokenmill.pipeline.tokenizer import Tokenizer

_IndexedUpdate = tuple[int, Update]  # the request's index, and its job's update
# Hears of each event before the consumer does, and of the error that ends them.
Watch = Callable[[Event | TokenmillError], None]

# Beyond so many unread updates, jobs are paused until the consumer has caught up.
_UNREAD_UPDATES_PER_CHOICE = 128
_MAX_UNREAD_UPDATES = 1024
_MAX_MERGED_UPDATES = 4096
_TOKENS_PER_CHARGE = 32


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
        num_choices = sum(len(request.job.generated_ids) for request in requests)
        self._max_unread = min(_UNREAD_UPDATES_PER_CHOICE * num_choices, _MAX_UNREAD_UPDATES)
        reply_cost.charge_replies(requests, max_running, self._max_unread)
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
        self._num_charged_tokens = 0  # that have not come yet

    @property
    def is_accepted(self) -> bool:
        """False where an upstream server may still refuse it."""
        return not getattr(self._source, "is_upstream", False)

    def events(self) -> Generator[Event, None, None]:
        """A consumer that has fallen behind gets several tokens in one delta."""
        updates: queue.SimpleQueue[_IndexedUpdate] = queue.SimpleQueue()
        try:
            while self._submit_more(updates.put):
                num_ready = min(max(updates.qsize(), 1), _MAX_MERGED_UPDATES)
                for index, update in _merge(updates.get() for _ in range(num_ready)):
                    yield from self._report(index, update, self._decode(index, update))
        finally:
            self._cancel()

    async def async_events(self, keeps_tokens: bool = True) -> AsyncGenerator[Event, None]:
        """While the loop is behind with a crowd of streams, a delta has several tokens.

        A server's request is charged for each token's events, or else only for its text.
        """
        paused: set[int] = set()

        def pause(unread: list[_IndexedUpdate]) -> None:
            for index in {index for index, _ in unread} if self._handles else ():
                paused.add(index)
                self._handles[index].pause()

        inbox = Inbox(self._max_unread, pause)
        updates = inbox.items
        if budget := current_budget.get():
            jobs = [request.job for request in self._requests]
            token_bytes = max(reply_cost.bytes_per_token(r, keeps_tokens) for r in self._requests)
            self._num_charged_tokens = sum(map(reply_cost.num_certain_tokens, jobs))
            num_bytes = self._num_charged_tokens * token_bytes
            await budget.hold(num_bytes, "the reply", "max_tokens", has_started=False)
        try:
            while self._submit_more(inbox.put):
                while not updates:
                    while paused:
                        self._handles[paused.pop()].resume()
                    await inbox.wait()
                ready: Iterable[_IndexedUpdate]
                if len(updates) > 1 and inbox.is_loop_behind:
                    ready = _merge(updates.popleft() for _ in range(len(updates)))
                else:
                    ready = (updates.popleft(),)
                for index, update in ready:
                    events = self._decode(index, update)
                    if budget and isinstance(update, (Generated, GeneratedText)):
                        self._num_charged_tokens -= _num_tokens_in(update)
                        if self._num_charged_tokens < 0:
                            await self._charge_more(budget, token_bytes)
                    elif budget and self._decoders[index].describes_prompt:
                        describe = functools.partial(list[Event], events)
                        events = await budget.run(describe, is_repeatable=False)
                    for event in self._report(index, update, events):
                        yield event
        finally:
            self._cancel()

    async def _charge_more(self, budget: RequestBudget, token_bytes: int) -> None:
        num_tokens = _TOKENS_PER_CHARGE - self._num_charged_tokens
        try:
            num_bytes = num_tokens * token_bytes
            await budget.hold(num_bytes, "the reply so far", "max_tokens", has_started=True)
        except TokenmillError as error:
            if self._watch:
                self._watch(error)
            raise
        self._num_charged_tokens += num_tokens

    def _submit_more(self, put: Callable[[_IndexedUpdate], object]) -> bool:
        """Submits jobs up to `max_running` choices, and returns whether anything is running."""
        while (index := len(self._handles)) < len(self._requests):
            job = self._requests[index].job
            num_choices = len(job.generated_ids)
            if self._num_running and self._num_running + num_choices > self._max_running:
                break
            self._submitted_at.append(time.monotonic())
            self._handles.append(self._source.submit(job, functools.partial(_deliver, put, index)))
            self._num_running += num_choices
        return self._num_running > 0

    def _decode(self, index: int, update: Update) -> Iterable[Event]:
        if isinstance(update, GenerationError):
            if self._watch:
                self._watch(update)
            raise update
        return self._decoders[index].decode(update)

    def _report(self, index: int, update: Update, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Finished):
                self._num_running -= 1
                if isinstance(update, Generated | GeneratedText) and update.ended_by is None:
                    self._handles[index].cancel(event.choice)  # it knows nothing of stop strings
            elif isinstance(event, Started) and isinstance(update, Prefilled):
                prefill_s = time.monotonic() - self._submitted_at[index] - update.queued_s
                event = replace(event, queued_s=update.queued_s, prefill_s=max(prefill_s, 0))
            if self._watch:
                self._watch(event)
            if index in self._selectors:
                yield from self._selectors[index].select(event)
            else:
                yield event

    def _cancel(self) -> None:
        if self._num_running:
            for handle in self._handles:
                handle.cancel()
        self._handles.clear()  # they lead back here, and a cycle would wait for the collector


def _deliver(put: Callable[[_IndexedUpdate], object], index: int, update: Update) -> None:
    put((index, update))


def _num_tokens_in(update: Generated | GeneratedText) -> int:
    return len(update.token_ids) if isinstance(update, Generated) else update.num_tokens


def _merge(items: Iterable[_IndexedUpdate]) -> Iterator[_IndexedUpdate]:
    """Joins the tokens of each choice, at the place of its first."""
    runs: list[tuple[int, Update, list[Generated]]] = []
    later: dict[tuple[int, int], list[Generated]] = {}  # by request and choice
    for index, update in items:
        if not isinstance(update, Generated):
            runs.append((index, update, []))
        elif (rest := later.get((index, update.choice))) is None:
            runs.append((index, update, later.setdefault((index, update.choice), [])))
        else:
            rest.append(update)
    for index, update, rest in runs:
        if rest and isinstance(update, Generated):
            token_ids = [token_id for each in (update, *rest) for token_id in each.token_ids]
            scores = [score for each in (update, *rest) for score in each.scores]
            update = Generated(update.choice, token_ids, scores, rest[-1].ended_by)
        yield index, update
