"""What /metrics shows, under vLLM's names wherever it has one."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import prometheus_client as prometheus
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.events import Started, Usage
from tokenmill.core.jobs import Stats
from tokenmill.core.memory_pool import MemoryPool
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.openai.errors import error_response
from tokenmill.server.registry import ModelRegistry

_LABELS = ["model_name", "engine"]
_ENGINE = "0"  # vLLM numbers its replicas here; ours are summed
_SECONDS = [base * 10**power / 1000 for power in range(6) for base in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]
# The field of `Stats` that each shows, and what it means.
_GAUGES = {
    "num_requests_running": ("num_running", "Sequences in the batch."),
    "num_requests_waiting": ("num_waiting", "Sequences that wait for a place in the batch."),
    "kv_cache_usage_perc": ("cache_use", "Share of the KV cache that sequences hold, from 0 to 1."),
    "gpu_cache_usage_perc": ("cache_use", "The older name of kv_cache_usage_perc."),
}
_COUNTERS = {
    "num_preemptions": ("num_preemptions", "Sequences that had to give up their pages."),
    "spec_decode_num_drafts": ("num_drafts", "Drafts that were verified."),
    "spec_decode_num_draft_tokens": ("num_draft_tokens", "Tokens in those drafts."),
    "spec_decode_num_accepted_tokens": ("num_accepted_tokens", "Draft tokens that were right."),
}


class ModelMetrics:
    """What is counted from a model's events. It lasts while the model comes and goes."""

    def __init__(self, name: str, family: Callable[..., Any]) -> None:
        def counter(metric: str, meaning: str) -> prometheus.Counter:
            child: prometheus.Counter = family(prometheus.Counter, metric, meaning)
            return child.labels(name, _ENGINE)

        def histogram(metric: str, meaning: str) -> prometheus.Histogram:
            buckets = _SECONDS if metric.endswith("_seconds") else _TOKENS
            child: prometheus.Histogram = family(
                prometheus.Histogram, metric, meaning, buckets=buckets
            )
            return child.labels(name, _ENGINE)

        self.name = name
        self.num_prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self.num_output_tokens = counter("generation_tokens", "Tokens generated.")
        self._num_looked_up = counter("prefix_cache_queries", "Prompt tokens that were looked up.")
        self.num_cached_tokens = counter("prefix_cache_hits", "Prompt tokens that were found.")
        endings = family(prometheus.Counter, "request_success", "Endings.", "finished_reason")
        self.endings: dict[str, prometheus.Counter] = {
            reason: endings.labels(name, _ENGINE, reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "Between a choice's steps.")
        self.total_time = histogram("e2e_request_latency_seconds", "From arrival to last token.")
        self._queue_time = histogram("request_queue_time_seconds", "Waiting for a first step.")
        self._prefill_time = histogram("request_prefill_time_seconds", "Computing the prompt.")
        self.decode_time = histogram("request_decode_time_seconds", "From first to last token.")
        self._prompt_length = histogram("request_prompt_tokens", "Tokens of a prompt.")
        self.output_length = histogram("request_generation_tokens", "Tokens of a choice.")
        self.longest_output = histogram(
            "request_max_num_generation_tokens", "Tokens of a prompt's longest choice."
        )
        self.time_per_token = histogram(
            "request_time_per_output_token_seconds", "A choice's mean time between tokens."
        )
        self.inference_time = histogram(
            "request_inference_time_seconds", "From the first step to the last token."
        )

    def count_start(self, started: Started) -> None:
        self.num_prompt_tokens.inc(len(started.prompt_ids))
        self._num_looked_up.inc(len(started.prompt_ids))
        self.num_cached_tokens.inc(started.num_cached_tokens)
        self._prompt_length.observe(len(started.prompt_ids))
        self._queue_time.observe(started.queued_s)
        self._prefill_time.observe(started.prefill_s)


class Metrics:
    """Each app has its own, so that several can share a process."""

    def __init__(
        self, models: ModelRegistry, count_requests: Callable[[], int], pool: MemoryPool
    ) -> None:
        self._models = models
        self._by_model: dict[str, ModelMetrics] = {}
        self._families: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self.num_requests = prometheus.Counter(
            "tokenmill:requests", "Requests that ended.", ["route", "status"], registry=registry
        )
        for metric, meaning, read in (
            ("requests_in_flight", "POST requests and gRPC inferences.", count_requests),
            ("request_memory_bytes", "Memory that requests are charged.", lambda: pool.used_bytes),
            ("requests_waiting_for_memory", "Requests that wait for it.", lambda: pool.num_waiting),
        ):
            prometheus.Gauge(f"tokenmill:{metric}", meaning, registry=registry).set_function(read)
        self.dialect = Dialect(
            "Prometheus", [Endpoint("GET", "/metrics", self._show)], error_response
        )

    def of(self, model_name: str) -> ModelMetrics:
        with self._lock:
            if model_name not in self._by_model:
                self._by_model[model_name] = ModelMetrics(model_name, self._family)
            return self._by_model[model_name]

    def totals(self, model_name: str) -> Usage:
        model = self.of(model_name)
        counters = (model.num_prompt_tokens, model.num_cached_tokens, model.num_output_tokens)
        return Usage(*(int(next(iter(c.collect())).samples[0].value) for c in counters))

    def stats(self) -> dict[str, Stats]:
        """Of the models that are loaded."""
        return {model.name: model.source.stats for model in self._models.loaded()}

    def _show(self, http: HttpRequest) -> Response:
        if not self._models.is_loading:  # only then has a fronted server told its model's name
            for name in self._models.names:
                self.of(name)  # a rate needs a series that starts at 0
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator[Metric]:
        """What is read from the sources at each scrape."""
        loaded = self.stats()
        everyone = dict.fromkeys(self._models.names, Stats()) | loaded
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for metric, (field, meaning) in table.items():
                family = kind(f"vllm:{metric}", meaning, labels=_LABELS)
                for name, stats in everyone.items():
                    family.add_metric([name, _ENGINE], getattr(stats, field))
                yield family

        yield from _step_metrics(everyone)
        is_loaded = GaugeMetricFamily("tokenmill:model_loaded", "1 in memory.", labels=_LABELS[:1])
        for name in everyone:
            is_loaded.add_metric([name], name in loaded)
        cache_labels = [*_LABELS, "block_size", "num_gpu_blocks"]
        cache = GaugeMetricFamily(
            "vllm:cache_config_info", "The cache's size.", labels=cache_labels
        )
        for name, stats in loaded.items():
            cache.add_metric([name, _ENGINE, str(stats.page_tokens), str(stats.num_pages)], 1)
        yield from (is_loaded, cache, _adapters_metric(list(loaded.values())))
        yield from self._under_old_name(
            "inter_token_latency_seconds", "time_per_output_token_seconds"
        )

    def _under_old_name(self, metric: str, old_name: str) -> Iterator[Metric]:
        for family in self._families[metric].collect() if metric in self._families else ():
            copy = Metric(f"vllm:{old_name}", f"The older name of {metric}.", family.type)
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    copy.add_sample(sample.name.replace(metric, old_name), *sample[1:3])
            yield copy

    def _family(self, kind: Any, metric: str, meaning: str, *labels: str, **options: Any) -> Any:
        if metric not in self._families:
            self._families[metric] = kind(
                f"vllm:{metric}", meaning, [*_LABELS, *labels], registry=self._registry, **options
            )
        return self._families[metric]


def _adapters_metric(stats: list[Stats]) -> Metric:
    labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
    family = GaugeMetricFamily("vllm:lora_requests_info", "The adapters in use.", labels=labels)
    running = ",".join(name for own in stats for name in sorted(own.running_adapters))
    waiting = ",".join(name for own in stats for name in sorted(own.waiting_adapters))
    most = sum(own.max_adapters for own in stats)
    family.add_metric([str(most), running, waiting], time.time())  # gateways take the latest
    return family


def _step_metrics(stats_by_model: Mapping[str, Stats]) -> Iterator[Metric]:
    steps = HistogramMetricFamily(
        "vllm:iteration_tokens_total", "Tokens computed in a step.", labels=_LABELS
    )
    accepted = CounterMetricFamily(
        "vllm:spec_decode_num_accepted_tokens_per_pos",
        "Draft tokens that were right, by their place in the draft.",
        labels=[*_LABELS, "position"],
    )
    for name, stats in stats_by_model.items():
        counts = dict(stats.num_steps_by_tokens).items()
        buckets = [
            (
                "+Inf" if most == math.inf else str(float(most)),
                sum(count for size, count in counts if size <= most),
            )
            for most in [*_TOKENS, math.inf]
        ]
        steps.add_metric([name, _ENGINE], buckets, sum(size * count for size, count in counts))
        for position, count in sorted(dict(stats.num_accepted_by_position).items()):
            accepted.add_metric([name, _ENGINE, str(position)], count)
    yield from (steps, accepted)
