"""A crowd of streams of every kind, to be compared with a single engine's, and ways to upset it."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.servers import DEADLINE_S, run_command

# Every start of Ray costs a quarter of a minute, so most of these are left to `make test-cluster`.
IS_FULL = os.environ.get("CLUSTER_TESTS") == "full"
full_only = pytest.mark.skipif(not IS_FULL, reason="run by `make test-cluster`")

FLAGS = ("--max-model-len", "1024", "--kv-cache-memory", "128MiB", "--threads", "1")
ENDLESS = {"prompt": "Count:", "max_tokens": 1000, "ignore_eos": True}

_STORY = {"prompt": "Once upon a time", "max_tokens": 40, "ignore_eos": True, "logprobs": 2}
_CHAT = {"max_tokens": 40, "logprobs": True, "seed": 5, "temperature": 0.8}
_LONG_TEXT = {"type": "string", "minLength": 150, "maxLength": 200}
_SCHEMA = {"type": "object", "properties": {"text": _LONG_TEXT}, "required": ["text"]}
REQUESTS = {
    "greedy": _STORY | {"temperature": 0, "echo": True},
    "penalized": _STORY | {"seed": 1, "top_p": 0.9, "frequency_penalty": 0.5},
    "choices": _STORY | {"seed": 2, "n": 3, "stop": ["."]},
    "schema": _CHAT
    | {
        "messages": [{"role": "user", "content": "Describe a mill."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    },
    "tool": _CHAT
    | {
        "messages": [{"role": "user", "content": "Post a note about mills."}],
        "tools": [{"type": "function", "function": {"name": "post", "parameters": _SCHEMA}}],
        "tool_choice": "required",
        "max_tokens": 60,
    },
}


class Crowd:
    """Starts all of `REQUESTS` at once."""

    def __init__(self, server):
        self.chunks = {name: [] for name in REQUESTS}
        self._pool = ThreadPoolExecutor(len(REQUESTS))
        self._reading = {name: self._pool.submit(self._read, server, name) for name in REQUESTS}

    def wait_for_chunks(self, count, name=None):
        """Of that stream, or of all together."""
        streams = [self.chunks[name]] if name else self.chunks.values()
        wait_until(lambda: sum(map(len, streams)) >= count or not self.unfinished(), pause_s=0.005)

    def unfinished(self):
        return [name for name, reading in self._reading.items() if not reading.done()]

    def replies(self):
        with self._pool:
            for reading in self._reading.values():
                reading.result()
        return {name: _fold(chunks) for name, chunks in self.chunks.items()}

    def _read(self, server, name):
        with open_stream(server, **REQUESTS[name]) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    self.chunks[name].append(json.loads(line.removeprefix("data: ")))


def open_stream(server, **body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    return httpx2.stream("POST", server.url + path, json=body, timeout=DEADLINE_S, verify=False)


def _fold(chunks):
    """Every text, logprob, ending and count. Drafts decide only where chunks are cut."""
    assert not [chunk for chunk in chunks if "error" in chunk]
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = choices.setdefault(choice["index"], {"text": "", "calls": "", "endings": []})
        delta = choice.get("delta", {})
        whole["text"] += choice.get("text") or delta.get("content") or ""
        for call in delta.get("tool_calls") or ():
            whole["calls"] += "".join(filter(None, call["function"].values()))
        for key, items in (choice.get("logprobs") or {}).items():
            whole[key] = whole.get(key, []) + (items or [])
        whole["endings"] += filter(None, [choice["finish_reason"]])
    usage = chunks[-1]["usage"]
    return choices, usage["prompt_tokens"], usage["completion_tokens"]


def replicas(server):
    return server.get("/cluster").json()["replicas"]


def kill(replica):
    os.kill(replica["pid"], signal.SIGKILL)


def wait_for_replicas(server, count, other_than=()):
    gone = {replica["id"] for replica in other_than}

    def are_up():
        ids = {replica["id"] for replica in replicas(server)}
        return len(ids) == count and not ids & gone

    wait_until(are_up)


def wait_until(condition, pause_s=0.2, deadline_s=DEADLINE_S):
    start_s = time.monotonic()
    while not condition():
        assert time.monotonic() - start_s < deadline_s
        time.sleep(pause_s)


def check_that_a_hang_up_cancels(server):
    with open_stream(server, **ENDLESS), open_stream(server, **ENDLESS):
        wait_until(lambda: server.metrics()["vllm:num_requests_running"] == 2)
        assert [replica["running"] for replica in replicas(server)] == [1, 1]
    while cache_use := server.metrics()["vllm:kv_cache_usage_perc"]:
        assert cache_use < 0.1  # whole replies would take 0.17
        time.sleep(0.05)
    assert [replica["running"] for replica in replicas(server)] == [0, 0]


def refusal(model, *flags):
    result = run_command("serve", model, *flags)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return " ".join(result.stderr.split())
