"""The one path by which a request is admitted, measured and logged."""

import contextlib
import logging
from collections.abc import Iterator

from tokenmill.core.server_config import ServerConfig
from tokenmill.pipeline.output.generation import Watch
from tokenmill.server.api.failures import describe
from tokenmill.server.api.http import start_watching
from tokenmill.server.logs import log_facts
from tokenmill.server.metrics import Metrics
from tokenmill.server.registry import ModelRegistry
from tokenmill.server.request_tracker import CLIENT_LEFT, ConcurrencyLimiter, RequestTracker
from tokenmill.server.throughput import ThroughputLog

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(self, models: ModelRegistry, config: ServerConfig) -> None:
        self._limiter = limiter = ConcurrencyLimiter(config.max_concurrent_requests)
        self.metrics = Metrics(models, lambda: limiter.num_in_flight)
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
        """Watches what is generated within the block. A routine request is logged if it fails."""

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

        def watch(model_name: str) -> Watch:
            if self._throughput:
                self._throughput.wake()
            return tracker.watch(model_name)

        tracker = RequestTracker(request_id, self._limiter, self.metrics, on_end=report)
        token = start_watching.set(watch)
        try:
            yield tracker
        except Exception as error:
            tracker.end(describe(error).status)
            raise
        finally:
            start_watching.reset(token)
            tracker.end(CLIENT_LEFT)  # unless it has ended
