"""One request, from its arrival to its end, whichever dialect and protocol it came by."""

import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.core.budget import RequestBudget
from tokenmill.core.errors import OverloadedError, TokenmillError
from tokenmill.core.events import Delta, Event, Finished, Started, Usage
from tokenmill.core.pooling import PoolingResult
from tokenmill.pipeline.output.generation import Watch
from tokenmill.server.api.failures import describe
from tokenmill.server.metrics import Metrics, ModelMetrics

CLIENT_LEFT = 499  # as nginx logs it
_REQUEST_ID = re.compile(r"[-\w.:]{1,128}", re.ASCII)


class ConcurrencyLimiter:
    """Shared by HTTP and gRPC, which run on two threads."""

    def __init__(self, max_requests: int | None) -> None:
        self.num_in_flight = 0
        self._max_requests = max_requests
        self._lock = threading.Lock()

    def acquire(self) -> None:
        with self._lock:
            if self.num_in_flight == self._max_requests:
                raise OverloadedError(
                    f"The server is at its limit of {self._max_requests} requests at once "
                    "(--max-concurrent-requests). Try again shortly."
                )
            self.num_in_flight += 1

    def release(self) -> None:
        with self._lock:
            self.num_in_flight -= 1


@dataclass(slots=True)
class _Progress:
    """Of one choice."""

    first_token_at: float
    last_token_at: float
    num_tokens: int = 0


class RequestTracker:
    def __init__(
        self,
        wanted_id: str | None,
        limiter: ConcurrencyLimiter,
        budget: RequestBudget,
        metrics: Metrics,
        on_generation: Callable[[], None],
        on_end: Callable[["RequestTracker"], None],
    ) -> None:
        is_usable = wanted_id is not None and _REQUEST_ID.fullmatch(wanted_id)
        self.scheduling_id = f"req_{secrets.token_hex(12)}"  # which no client can choose
        self.id = str(wanted_id) if is_usable else self.scheduling_id
        self.client_id = ""
        self.budget = budget
        self.status: int | None = None  # once it has ended
        self._arrived_at = time.monotonic()
        self._duration_s = 0.0
        self._on_generation = on_generation
        self._on_end = on_end
        self._limiter = limiter
        self._is_admitted = False
        self._metrics = metrics
        self._model: ModelMetrics | None = None
        self._usage = Usage()
        self._queued_s: float | None = None
        self._first_token_s: float | None = None
        self._reasons: set[str] = set()
        self._failure_status: int | None = None
        self._choices: dict[tuple[int, int], _Progress] = {}
        # By prompt.
        self._first_step_at: dict[int, float] = {}
        self._longest_output: dict[int, int] = {}

    def admit(self) -> None:
        """Counts it toward the limit on concurrent requests."""
        self._limiter.acquire()
        self._is_admitted = True

    def watch(self, model_name: str) -> Watch:
        self._on_generation()
        self._model = model = self._metrics.of(model_name)
        return lambda event: self._see(event, model)

    def watch_pooling(self, model_name: str) -> Callable[[PoolingResult | TokenmillError], None]:
        self._on_generation()
        self._model = model = self._metrics.of(model_name)

        def see(outcome: PoolingResult | TokenmillError) -> None:
            if isinstance(outcome, TokenmillError):
                self._see(outcome, model)
                return
            self._usage.num_prompt_tokens += outcome.num_tokens
            model.num_prompt_tokens.inc(outcome.num_tokens)
            model.endings["stop"].inc(len(outcome.lengths))
            model.total_time.observe(time.monotonic() - self._arrived_at)

        return see

    def end(self, status: int) -> None:
        """Only the first call counts. A stream that failed takes its error's status, not 200."""
        if self.status is not None:
            return
        self.status = (self._failure_status or status) if status == 200 else status
        self._duration_s = time.monotonic() - self._arrived_at
        if self._is_admitted:
            self._limiter.release()
        if self._model and (self._failure_status or status == CLIENT_LEFT):
            self._model.endings["error" if self._failure_status else "abort"].inc()
        if self._model:
            for num_tokens in self._longest_output.values():
                self._model.longest_output.observe(num_tokens)
        self._on_end(self)

    def facts(self) -> dict[str, object]:
        """For the log: counts, times, and names of our own. Of a client's words, only the id."""
        facts: dict[str, object] = {"id": self.id}
        if self._model:
            facts |= {
                "model": self._model.name,
                "prompt_tokens": self._usage.num_prompt_tokens,
                "cached_tokens": self._usage.num_cached_tokens,
                "output_tokens": self._usage.num_completion_tokens,
                "finish": ",".join(sorted(self._reasons)) or None,
                "queue_ms": _to_ms(self._queued_s),
                "first_token_ms": _to_ms(self._first_token_s),
            }
        return facts | {"total_ms": _to_ms(self._duration_s)}

    def _see(self, event: Event | TokenmillError, model: ModelMetrics) -> None:
        if isinstance(event, TokenmillError):
            self._failure_status = describe(event).status
            return
        self._usage.count(event)
        if isinstance(event, Started):
            model.count_start(event)
            self._first_step_at[event.request] = time.monotonic() - event.prefill_s
            if self._queued_s is None:
                self._queued_s = event.queued_s
            return
        now, key = time.monotonic(), (event.request, event.choice)
        if (progress := self._choices.get(key)) is None:
            progress = self._choices[key] = _Progress(now, now)
            model.first_token.observe(now - self._arrived_at)
            self._first_token_s = self._first_token_s or now - self._arrived_at
        elif isinstance(event, Delta):
            model.between_tokens.observe(now - progress.last_token_at)
            progress.last_token_at = now
        num_tokens = len(event.tokens) if isinstance(event, Delta) else event.num_unlisted_tokens
        progress.num_tokens += num_tokens
        model.num_output_tokens.inc(num_tokens)
        if isinstance(event, Finished):
            self._finish(event, self._choices.pop(key), model, now)

    def _finish(self, end: Finished, progress: _Progress, model: ModelMetrics, now: float) -> None:
        self._reasons.add(end.reason)
        longest = self._longest_output.get(end.request, 0)
        self._longest_output[end.request] = max(longest, progress.num_tokens)
        model.endings["length" if end.reason == "length" else "stop"].inc()
        model.output_length.observe(progress.num_tokens)
        decode_s = now - progress.first_token_at
        model.decode_time.observe(decode_s)
        if progress.num_tokens > 1:
            model.time_per_token.observe(decode_s / (progress.num_tokens - 1))
        model.inference_time.observe(now - self._first_step_at[end.request])
        model.total_time.observe(now - self._arrived_at)


def _to_ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 1)
