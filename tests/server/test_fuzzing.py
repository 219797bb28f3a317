"""schemathesis sends what our OpenAPI schema allows and what it forbids, beside a bystander.

FUZZ_EXAMPLES=500 makes a long run.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from tests.support.servers import DEADLINE_S, serve

NUM_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 8))
BYSTANDER = {"prompt": "Once", "max_tokens": 40, "seed": 1, "temperature": 1, "logprobs": 1}


def scored_tokens(server):
    frames = server.stream("/v1/completions", **BYSTANDER)
    columns = [frame["choices"][0]["logprobs"] for frame in frames]
    return [pair for c in columns for pair in zip(c["tokens"], c["token_logprobs"], strict=True)]


def fuzz(operation, mode, statuses):
    @hypothesis.settings(
        max_examples=NUM_EXAMPLES,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(operation.as_strategy(mode))
    def send(case):
        # Or nearly every case would end at the model's name.
        if "models" in case.path and "name" in case.path_parameters and len(statuses) % 4:
            case.path_parameters["name"] = "m"
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = "m"
        response = case.call_and_validate(checks=[not_a_server_error], timeout=DEADLINE_S)
        statuses.append((operation.method, response.status_code))

    send()


@pytest.fixture
def served(babbler_folder):
    flags = "--load-format dummy --served-model-name m --max-model-len 64 --threads 1"
    with serve(babbler_folder, *flags.split()) as running:
        yield running


def test_nothing_gets_a_server_error_and_a_bystander_stays_exact(served):
    alone, is_over, statuses = scored_tokens(served), threading.Event(), []

    def stand_by():
        replies = []
        while not is_over.wait(0.1):
            replies.append(scored_tokens(served))
        return replies

    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(stand_by)
        try:
            schema = schemathesis.openapi.from_url(f"{served.url}/openapi.json")
            for operation in (result.ok() for result in schema.get_all_operations()):
                fuzz(operation, schemathesis.GenerationMode.POSITIVE, statuses)
                if operation.body:
                    fuzz(operation, schemathesis.GenerationMode.NEGATIVE, statuses)
        finally:
            is_over.set()
    replies = bystander.result()
    assert replies and len(alone) == 40 and all(reply == alone for reply in replies)
    assert {("post", 200), ("post", 400), ("post", 422)} <= set(statuses)
    assert served.metrics()["tokenmill:requests_total 500"] == 0  # in mid-stream, or as TGI's 424
    assert served.metrics()["vllm:request_success_total error"] == 0
