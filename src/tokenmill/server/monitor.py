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
        self._seats = seats = ConcurrencyLimiter(config.max_concurrent_requests)
        self.metrics = Metrics(models, lambda: seats.num_taken)
        self._throughput = None if config.disable_log_stats else ThroughputLog(self.metrics)
        self._logs_requests = not config.disable_log_requests

    @contextlib.contextmanager
    def visit(
        self,
        method: str,
        route: str,
        client: str | None,
        request_id: str | None,
        is_routine: bool = False,
    ) -> Iterator[RequestTracker]:
        """Watches what is generated within the block. A routine visit is logged if it fails."""

        def report(visit: RequestTracker) -> None:
            self.metrics.num_requests.labels(route, visit.status).inc()
            if self._logs_requests and not (is_routine and visit.status == 200):
                head = {"method": method, "route": route, "status": visit.status, "client": client}
                log_facts(logger, "request", head | visit.facts())

        def watch(model_name: str) -> Watch:
            if self._throughput:
                self._throughput.wake()
            return visit.watch(model_name)

        visit = RequestTracker(request_id, self._seats, self.metrics, on_end=report)
        token = start_watching.set(watch)
        try:
            yield visit
        except Exception as error:
            visit.end(describe(error).status)
            raise
        finally:
            start_watching.reset(token)
            visit.end(CLIENT_LEFT)  # unless it has ended
