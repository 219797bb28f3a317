"""What surrounds the kernels: start-up, memory, Python and HTTP, sampling, drafts, queues."""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import httpx2
import psutil

from benchmarks.common import (
    MODEL,
    PEER_FORMATS,
    ROOT,
    describe_machine,
    model_folder,
    table,
    write_section,
)
from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu import _native
from tokenmill.config import ModelConfig
from tokenmill.engine.core import EngineCore
from tokenmill.engine.drafts import NoDrafts
from tokenmill.engine.sequence import Task
from tokenmill.jobs import Job, Sampling
from tokenmill.loader import load
from tokenmill.server.listener import listen, url_of
from tokenmill.server.runner import Server

_GREEDY = SamplingParams(temperature=0, ignore_eos=True)
_FILTERED: dict[str, Any] = {
    "temperature": 0.8,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
}
_FREE_TOPICS = ("the history of tea", "why the sky is blue", "a walk in the mountains")


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def time_ratio(first: Callable[[], object], second: Callable[[], object], num_rounds: int) -> float:
    """The median of second over first, taking turns, since the machine's speed drifts."""
    return statistics.median(1 / seconds(first) * seconds(second) for _ in range(num_rounds))


def start_up(quantization: str) -> list[str]:
    """Launch to first token, and then the idle server's memory."""
    command = [sys.executable, "-m", "tokenmill", "serve", MODEL, "--port", "0"]
    body = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1}
    durations_s = []
    with httpx2.Client() as client:
        for _ in range(5):
            start = time.perf_counter()
            with subprocess.Popen(
                [*command, "--quantization", quantization],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            ) as process:
                url = next(iter(process.stdout or ())).split()[-1]
                client.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
                durations_s.append(time.perf_counter() - start)
                resident_bytes = psutil.Process(process.pid).memory_info().rss
                process.terminate()
    loaded = load(ModelConfig.from_keywords(MODEL, {"quantization": quantization}))
    loaded.model.close()
    return [
        f"{statistics.median(durations_s):.1f} s (worst {max(durations_s):.1f})",
        f"{resident_bytes / 1e6:.0f} MB ({loaded.backend.weight_bytes / 1e6:.0f})",
    ]


@contextlib.contextmanager
def native_calls() -> Iterator[list[tuple[float, float]]]:
    """Collects when each native step starts and ends."""
    spans, run = [], _native.Program.run

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        run(*arguments)
        spans.append((start, time.perf_counter()))

    with mock.patch.object(_native.Program, "run", timed):
        yield spans


def python_share(quantization: str) -> list[str]:
    """The share of a streamed reply outside native calls, and what streaming costs in all."""
    settings = {"quantization": quantization, "speculation": "off"}
    model = load(ModelConfig.from_keywords(MODEL, settings)).model
    body = {"prompt": [500], "max_tokens": 32, "temperature": 0, "ignore_eos": True, "stream": True}
    with listen("127.0.0.1", 0) as listener, contextlib.closing(model):
        server = Server([model], on_ready=lambda: None)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        command = ["curl", "-sfN", f"{url_of(listener)}/v1/completions", "-d", json.dumps(body)]
        shares, slowdowns = [], []
        for _ in range(9):
            with native_calls() as spans:
                subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            streamed_s = spans[-1][1] - spans[0][0]
            shares.append(1 - sum(end - start for start, end in spans) / streamed_s)
            # The same steps with nobody reading them, so that no other thread takes a core.
            job = Job(prompt_ids=[500], sampling=Sampling(seed=0), max_tokens=32)
            with native_calls() as spans:
                run_job(model.source.submit, job)
            slowdowns.append(streamed_s / sum(end - start for start, end in spans) - 1)
        server.should_exit = True
        thread.join()
    return [f"{statistics.median(shares):.1%}", f"{statistics.median(slowdowns):+.1%}"]


def run_job(submit: Callable[[Job, Callable[[Any], None]], object], job: Job) -> None:
    is_done = threading.Event()
    submit(job, lambda update: is_done.set() if getattr(update, "ended_by", None) else None)
    is_done.wait()


def sampling_cost(llm: LLM, num_streams: int) -> str:
    greedy = replace(_GREEDY, max_tokens=6, n=num_streams)
    filtered = replace(greedy, **_FILTERED)
    ratio = time_ratio(
        lambda: llm.generate([500], greedy), lambda: llm.generate([500], filtered), 11
    )
    return f"{ratio - 1:+.1%}"


def sampling(quantization: str) -> list[str]:
    settings = {"quantization": quantization, "speculation": "off"}
    with LLM(MODEL, **settings) as llm:
        real = sampling_cost(llm, 1)
    # Random weights give nearly flat logits, the hardest case for top_p.
    config = json.loads((model_folder(MODEL) / "config.json").read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"vocab_size": 150_000}))
        with LLM(folder, load_format="dummy", **settings) as llm:
            return [real, sampling_cost(llm, 1), sampling_cost(llm, 16)]


def speculation(quantization: str) -> list[str]:
    def chat(question: str, answer: str = "") -> str:
        return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}"

    source = (ROOT / "src/tokenmill/text/stop_strings.py").read_text()
    task = f"Rename `_held` to `_pending` in this file, and write it out.\n```python\n{source}```"
    rewrite = chat(task, f"```python\n{source[: source.index('class')]}class")
    with (
        LLM(MODEL, quantization=quantization, speculation="off") as off,
        LLM(MODEL, quantization=quantization) as lookup,
    ):

        def ratio(prompt: str, num_tokens: int, num_rounds: int, **options: Any) -> float:
            params = replace(_GREEDY, max_tokens=num_tokens, **options)
            for llm in (off, lookup):  # caches the prompt, so that decoding is what is timed
                llm.generate(prompt, replace(params, max_tokens=1))
            return time_ratio(
                lambda: off.generate(prompt, params),
                lambda: lookup.generate(prompt, params),
                num_rounds,
            )

        free = [
            ratio(chat(f"Write about {topic}."), 64, 1, temperature=0.8, seed=seed)
            for topic in _FREE_TOPICS
            for seed in range(2)
        ]
        return [f"{1 / ratio(rewrite, 300, 1):.1f}x", f"{statistics.median(free) - 1:+.1%}"]


def scheduling_us(num_waiting: int, num_cached_pages: int) -> float:
    """Python's time per step with 16 sequences running. The model is tiny, as it is not timed."""
    config = {"model_type": "gpt2", "vocab_size": 999, "n_layer": 1, "n_head": 1, "n_embd": 8}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        loaded = load(ModelConfig(model=folder, load_format="dummy", threads=1))
    loaded.model.close()
    loaded.backend.allocate_pages(num_cached_pages)
    core = EngineCore(loaded.backend, max_num_seqs=16, max_step_tokens=256)

    def submit(num_jobs: int, max_tokens: int) -> None:
        for _ in range(num_jobs):
            prompt_ids = random.choices(range(999), k=64)
            job = Job(prompt_ids=prompt_ids, sampling=Sampling(seed=0), max_tokens=max_tokens)
            core.scheduler.add(Task(job, lambda update: None, NoDrafts))

    submit(num_cached_pages // 4, max_tokens=1)
    while not core.scheduler.is_idle:
        core.step()
    submit(num_waiting, max_tokens=64)
    with native_calls() as spans:
        durations_s = [seconds(core.step) for _ in range(300)]
    return 1e6 * statistics.median(
        s - (b - a) for s, (a, b) in zip(durations_s, spans, strict=True)
    )


def main() -> None:
    headings = [
        "Launch to first token",
        "Idle memory (weights, MB)",
        "Share of a streamed step spent in Python",
        "Streamed over HTTP, against native calls alone",
        "`top_p` and penalties, against greedy",
        "The same with 150,000 tokens, random weights",
        "The same, 16 streams",
        "Speculation, rewriting a source file: speed",
        "Speculation, free text: time",
    ]
    columns = [
        [*start_up(q), *python_share(q), *sampling(q), *speculation(q)] for q in PEER_FORMATS
    ]
    loads = [
        [f"{waiting:,}", f"{pages:,}", f"{scheduling_us(waiting, pages):.0f}"]
        for waiting, pages in [(128, 6_500), (1_280, 65_000)]
    ]
    write_section(
        "costs",
        table(["", *PEER_FORMATS], zip(headings, *columns, strict=True)),
        table(["Queued requests", "Cached pages", "Python per step of 16 streams, µs"], loads),
        f"On {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
