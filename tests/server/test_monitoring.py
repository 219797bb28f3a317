"""Metrics, request ids and logs."""

import json
import logging
import re
import threading

import pytest

from tests.support.reciter import reciting
from tests.support.servers import serve, wait_until
from tokenmill.core.errors import UpstreamError
from tokenmill.server import throughput
from tokenmill.server.logs import log_facts

# What vLLM's dashboards and the Kubernetes inference gateway read.
GAUGES = "num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc"
COUNTERS = """prompt_tokens generation_tokens request_success num_preemptions prefix_cache_queries
    prefix_cache_hits spec_decode_num_drafts spec_decode_num_draft_tokens
    spec_decode_num_accepted_tokens"""
HISTOGRAMS = """time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds
    request_queue_time_seconds request_prompt_tokens request_generation_tokens
    request_prefill_time_seconds request_decode_time_seconds request_inference_time_seconds
    request_max_num_generation_tokens request_time_per_output_token_seconds
    time_per_output_token_seconds iteration_tokens_total"""


def facts_of(caplog, event):
    return [record.facts for record in caplog.records if getattr(record, "event", "") == event]


def test_metrics_have_vllms_names_from_the_start_and_agree_with_usage(babbling):
    with babbling() as server:
        text = server.get("/metrics").text
        for names, suffix in [(GAUGES, ""), (COUNTERS, "_total"), (HISTOGRAMS, "_count")]:
            for name in names.split():
                assert re.search(rf'\nvllm:{name}{suffix}{{engine="0",.*model_name="m"}} 0', text)
        assert (
            'vllm:cache_config_info{block_size="16"' in text and "vllm:lora_requests_info{" in text
        )

        body = {"prompt": "One, two. " * 9, "max_tokens": 30, "logit_bias": {"17": 100}}
        usages = [server.complete(**body, n=n)["usage"] for n in (1, 2)]
        usages.append(server.complete(**body, stop="!")["usage"])
        metrics = server.metrics()
    for metric, expected in {
        "prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
        "generation_tokens_total": sum(usage["completion_tokens"] for usage in usages),
        "request_generation_tokens_sum": 91,
        "request_max_num_generation_tokens_sum": 61,
        "request_time_per_output_token_seconds_count": 3,
        "time_per_output_token_seconds_sum": metrics["vllm:inter_token_latency_seconds_sum"],
        "prefix_cache_hits_total": sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages),
        "request_success_total length": 3,
        "request_success_total stop": 1,
        "time_to_first_token_seconds_count": 4,
        "request_queue_time_seconds_count": 3,
    }.items():
        assert metrics[f"vllm:{metric}"] == expected > 0, metric
    num_drafted = metrics["vllm:spec_decode_num_draft_tokens_total"]
    assert 0 < metrics["vllm:spec_decode_num_accepted_tokens_total"] <= num_drafted
    by_position = metrics["vllm:spec_decode_num_accepted_tokens_per_pos_total"]
    assert by_position == metrics["vllm:spec_decode_num_accepted_tokens_total"]
    assert (
        3
        < metrics["vllm:iteration_tokens_total_count"]
        < metrics["vllm:iteration_tokens_total_sum"]
    )
    first_s = metrics["vllm:time_to_first_token_seconds_sum"]
    assert 0 < first_s < metrics["vllm:e2e_request_latency_seconds_sum"]
    assert metrics["tokenmill:requests_total /v1/completions"] == 3


def test_the_throughput_line_and_its_thread_exist_only_while_busy(babbling, caplog, monkeypatch):
    monkeypatch.setattr(throughput, "PERIOD_S", 0.02)
    caplog.set_level("INFO", "tokenmill")
    with babbling() as server:
        earlier = set(threading.enumerate())
        server.get("/health")
        assert not facts_of(caplog, "throughput")
        options = {"max_tokens": 8000, "extra_body": {"ignore_eos": True}, "stream": True}
        with server.client.completions.create(model="m", prompt="Hi", **options):
            wait_until(
                lambda: any(f["output_tokens_per_s"] for f in facts_of(caplog, "throughput"))
            )
            metrics = server.metrics()
            assert (
                metrics["vllm:num_requests_running"] == 1 > metrics["vllm:kv_cache_usage_perc"] > 0
            )
            (thread,) = (t for t in {*threading.enumerate()} - earlier if "throughput" in t.name)
        wait_until(lambda: not thread.is_alive())
        assert server.metrics()["vllm:request_success_total abort"] == 1
    assert [facts["status"] for facts in facts_of(caplog, "request")] == [499]


def test_a_stream_that_fails_is_counted_and_logged_as_a_failure(caplog):
    caplog.set_level("INFO", "tokenmill")
    with reciting() as server:
        server.source.say("Partly", then=UpstreamError("Gone."))
        assert server.post("/v1/completions", prompt="Hi", stream=True).status_code == 200
        assert server.metrics()["vllm:request_success_total error"] == 1
    assert [facts["status"] for facts in facts_of(caplog, "request")] == [502]


def test_a_value_cannot_forge_a_line_or_a_field(caplog):
    caplog.set_level("INFO")
    log_facts(logging.getLogger("any"), "event", {"a": 'x y="1"\n', "b": None, "c": 1.5})
    assert caplog.messages == [r'event a="x y=\"1\"\n" c=1.5']


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_the_command_logs_a_line_per_request_and_nothing_private(
    babbler_folder, monkeypatch, log_format
):
    monkeypatch.setenv("TOKENMILL_API_KEY", "other,secret-key")
    with serve(babbler_folder, "--load-format", "dummy", "--log-format", log_format) as server:

        def post(path, headers=(), **body):
            return server.request(
                "POST", path, {"x-api-key": "secret-key", **dict(headers)}, json=body
            )

        body = {"prompt": "A secret", "guided_choice": ["secret reply"], "cache_salt": "secret"}
        responses = [
            post("/v1/completions?secret", {"x-request-id": "mine-1"}, **body),
            post("/v1/completions", {"x-request-id": "a secret"}, prompt="Hi", model="secret"),
            post("/v2/models/secret/generate", text_input="secret"),
            post("/secret", {"x-api-key": "wrong-secret"}),
        ]
        assert server.get("/health").headers["x-request-id"]
        assert responses[0].json()["choices"][0]["text"] == "secret reply"
        log = server.read_log()
    assert "secret" not in log + server.greeting and "without a key" not in log

    if log_format == "json":
        lines = [line for line in map(json.loads, log.splitlines()) if line["event"] == "request"]
    else:
        found = re.findall(r"^\S+Z request (.*)", log, re.MULTILINE)
        lines = [dict(pair.split("=") for pair in line.split()) for line in found]
    ids = [response.headers["x-request-id"] for response in responses]
    assert [line["id"] for line in lines] == ids and ids[0] == "mine-1" and len(set(ids)) == 4
    assert [int(line["status"]) for line in lines] == [200, 404, 404, 401]
    first, usage = lines[0], responses[0].json()["usage"]
    assert int(first["prompt_tokens"]) == usage["prompt_tokens"]
    assert int(first["output_tokens"]) == usage["completion_tokens"]
    assert float(first["queue_ms"]) < float(first["first_token_ms"]) < float(first["total_ms"])
