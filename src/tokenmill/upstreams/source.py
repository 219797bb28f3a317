"""An upstream server as a source of tokens."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from tokenmill.core.errors import EngineStoppedError, GenerationError, InvalidRequestError
from tokenmill.core.io_loop import io_loop, is_io_thread
from tokenmill.core.jobs import GeneratedText, Job, Prefilled, Stats, Update
from tokenmill.pipeline.tokenizer import Tokenizer
from tokenmill.upstreams.address import Address
from tokenmill.upstreams.calls import CallMaker
from tokenmill.upstreams.layout import Call
from tokenmill.upstreams.replies import ReplyReader
from tokenmill.upstreams.transport import Connection

logger = logging.getLogger(__name__)

_CLOSED = "The connection to the upstream server was closed."


@dataclass(eq=False)
class _Run:
    """A job under way. Apart from its `JobHandle` methods, it belongs to the I/O loop."""

    job: Job
    receiver: Callable[[Update], None]
    tasks: list[asyncio.Task[None]] = field(default_factory=list)  # by choice
    has_started: bool = False
    has_failed: bool = False
    resumed: asyncio.Event | None = None  # while it is paused

    def deliver(self, update: Update) -> None:
        """A job starts with its first output, so an earlier failure can still be a status."""
        if self.has_failed:
            return
        # The receiver's own event loop may have closed meanwhile.
        with contextlib.suppress(RuntimeError):
            if isinstance(update, GenerationError):
                self.has_failed = True
                self._cancel(None)
            elif not self.has_started:
                self.has_started = True
                self.receiver(Prefilled(0, ()))
            self.receiver(update)

    def cancel(self, choice: int | None = None) -> None:
        io_loop.call_soon_threadsafe(self._cancel, choice)

    def pause(self) -> None:
        io_loop.call_soon_threadsafe(self._pause)

    def resume(self) -> None:
        io_loop.call_soon_threadsafe(self._resume)

    def _pause(self) -> None:
        self.resumed = self.resumed or asyncio.Event()

    def _resume(self) -> None:
        if self.resumed:
            self.resumed.set()
        self.resumed = None

    def _cancel(self, choice: int | None) -> None:
        for task in self.tasks if choice is None else self.tasks[choice : choice + 1]:
            task.cancel()


class Upstream:
    """A `TokenSource`. It stays healthy while the server is down, and recovers with it."""

    is_upstream = True  # so it may still refuse a job that it has accepted

    def __init__(
        self, address: Address, connection: Connection, tokenizer: Tokenizer, end_ids: Set[int]
    ) -> None:
        self.vocab_size = tokenizer.backend.get_vocab_size()
        self.max_model_len = connection.max_model_len
        self.is_healthy = True
        self._address = address
        self._transport = connection.transport
        self._layout = connection.layout
        self._tokenizer = tokenizer
        self._calls = CallMaker(connection.layout, tokenizer, end_ids)
        self._runs: dict[asyncio.Task[None], _Run] = {}
        # Orders each submission before or after the close, so that none is left unanswered.
        self._close_lock = threading.RLock()

    @property
    def stats(self) -> Stats:
        return Stats(num_running=len(self._runs))

    def check(self, job: Job) -> None:
        self._calls.check(job)

    def submit(self, job: Job, deliver: Callable[[Update], None]) -> _Run:
        run, calls = _Run(job, deliver), self._calls.calls(job)
        with self._close_lock:
            if not self.is_healthy:
                raise EngineStoppedError(_CLOSED)
            io_loop.call_soon_threadsafe(self._start, run, calls)
        return run

    def close(self) -> None:
        """Fails the unfinished jobs, and cancels them upstream."""
        with self._close_lock:
            was_open, self.is_healthy = self.is_healthy, False
        if was_open:
            closing = asyncio.run_coroutine_threadsafe(self._close(), io_loop)
            if not is_io_thread():  # where a garbage collection can close an `LLM`
                closing.result()

    async def _close(self) -> None:
        for run in self._runs.values():
            run.deliver(EngineStoppedError(_CLOSED))
        await asyncio.gather(*self._runs, return_exceptions=True)
        await self._transport.close()

    def _start(self, run: _Run, calls: list[Call]) -> None:
        for choice, call in enumerate(calls):
            task = io_loop.create_task(self._generate(run, choice, call))
            run.tasks.append(task)
            self._runs[task] = run
            task.add_done_callback(self._runs.pop)

    async def _generate(self, run: _Run, choice: int, call: Call) -> None:
        if run.job.max_tokens == 0:
            run.deliver(GeneratedText(choice, "", 0, "length"))
            return
        timeout_s, is_over = self._address.timeout_s, False
        reader = ReplyReader(run.job, choice, call, self._layout, self._tokenizer)
        try:
            replies = self._transport.stream(self._layout.encode(call))
            async with asyncio.timeout(timeout_s) as silence, contextlib.aclosing(replies):
                async for reply in replies:
                    if run.resumed:  # what is not read holds the upstream back
                        silence.reschedule(None)
                        await run.resumed.wait()
                    silence.reschedule(io_loop.time() + timeout_s)
                    piece = self._layout.decode(reply)
                    if is_over and piece.token_ids:
                        break  # it runs on; otherwise, reading to the end keeps the connection
                    if not is_over and (update := reader.read(piece)):
                        run.deliver(update)
                        is_over = update.ended_by is not None
            if not is_over:
                run.deliver(reader.finish())
        except Exception as error:  # of the upstream's making, or of a user's layout
            if not is_over:
                failure = self._address.explain(error)
                if not isinstance(failure, InvalidRequestError):  # a refusal may quote the prompt
                    logger.warning("%s", failure)
                run.deliver(failure)
