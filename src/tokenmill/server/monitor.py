"""The one path by which a request is admitted, charged, measured and logged."""

import contextlib
import logging
from collections.abc import Iterator

from tokenmill.core.budget import RequestBudget, current_budget
from tokenmill.core.memory_pool import MemoryPool
from tokenmill.core.server_config import ServerConfig
from tokenmill.core.workers import Workers
from tokenmill.server.api.failures import describe
from tokenmill.server.api.http import current_request
from tokenmill.server.logs import log_facts
from tokenmill.server.metrics import Metrics
from tokenmill.server.registry import ModelRegistry
from tokenmill.server.request_tracker import CLIENT_LEFT, ConcurrencyLimiter, RequestTracker
from tokenmill.server.throughput import ThroughputLog

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(self, models: ModelRegistry, config: ServerConfig) -> None:
        self.pool = MemoryPool(config.request_pool_bytes)
        self._workers = Workers()
        self._max_request_bytes = config.max_request_bytes
        self._limiter = limiter = ConcurrencyLimiter(config.max_concurrent_requests)
        self.metrics = Metrics(models, lambda: limiter.num_in_flight, self.pool)
        self._throughput = None if config.disable_log_stats else ThroughputLog(self.metrics)
        self._logs_requests = not config.disable_log_requests

    @contextlib.contextmanager
    def track(
        self,
        method: str,
        route: str,
        client: str | None,
        request_id: str | None,
        is_routine: bool = False,
    ) -> Iterator[RequestTracker]:
        """Charges and watches the block. A routine request is logged only if it fails."""

        def report(tracker: RequestTracker) -> None:
            self.metrics.num_requests.labels(route, tracker.status).inc()
            if self._logs_requests and not (is_routine and tracker.status == 200):
                head = {
                    "method": method,
                    "route": route,
                    "status": tracker.status,
                    "client": client,
                }
                log_facts(logger, "request", head | tracker.facts())

        budget = RequestBudget(self.pool, self._workers, self._max_request_bytes)
        tracker = RequestTracker(
            request_id, self._limiter, budget, self.metrics, self._wake_throughput_log, report
        )
        request_token, budget_token = current_request.set(tracker), current_budget.set(budget)
        try:
            yield tracker
        except Exception as error:
            tracker.end(describe(error).status)
            raise
        finally:
            budget.close()
            current_budget.reset(budget_token)
            current_request.reset(request_token)
            tracker.end(CLIENT_LEFT)  # unless it has ended

    def _wake_throughput_log(self) -> None:
        if self._throughput:
            self._throughput.wake()
