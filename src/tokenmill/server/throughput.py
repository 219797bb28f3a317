"""A line for each busy model, every few seconds. Nothing runs while the server is idle."""

import logging
import threading
import time
from collections import defaultdict

from tokenmill.core.events import Usage
from tokenmill.core.jobs import Stats
from tokenmill.server.logs import log_facts
from tokenmill.server.metrics import Metrics

logger = logging.getLogger(__name__)

PERIOD_S = 10.0


class ThroughputLog:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._reported: defaultdict[str, Usage] = defaultdict(Usage)
        self._lock = threading.Lock()
        self._is_running = False
        self._was_woken = False

    def wake(self) -> None:
        with self._lock:
            self._was_woken = True
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="tokenmill-throughput", daemon=True).start()

    def _run(self) -> None:
        while True:
            self._was_woken, started_at = False, time.monotonic()
            time.sleep(PERIOD_S)
            elapsed_s = time.monotonic() - started_at
            reports = [self._report(*model, elapsed_s) for model in self._metrics.stats().items()]
            with self._lock:
                if not any(reports) and not self._was_woken:
                    self._is_running = False
                    return

    def _report(self, name: str, stats: Stats, elapsed_s: float) -> bool:
        """Returns whether the model is busy."""
        before, now = self._reported[name], self._metrics.totals(name)
        self._reported[name] = now
        if now == before and not stats.num_running and not stats.num_waiting:
            return False
        num_prompt_tokens = now.num_prompt_tokens - before.num_prompt_tokens
        num_cached_tokens = now.num_cached_tokens - before.num_cached_tokens
        num_output_tokens = now.num_completion_tokens - before.num_completion_tokens
        facts = {
            "model": name,
            "prompt_tokens_per_s": round(num_prompt_tokens / elapsed_s, 1),
            "output_tokens_per_s": round(num_output_tokens / elapsed_s, 1),
            "running": stats.num_running,
            "waiting": stats.num_waiting,
            "cache_use": round(stats.cache_use, 3),
            "prefix_hit_rate": round(num_cached_tokens / max(num_prompt_tokens, 1), 3),
        }
        log_facts(logger, "throughput", facts)
        return True
