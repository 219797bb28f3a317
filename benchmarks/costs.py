"""What surrounds the kernels: start-up, memory, Python and HTTP, sampling, drafts, queues."""

import contextlib
import itertools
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
from typing import Any, NamedTuple
from unittest import mock

import httpx2
import psutil

from benchmarks.common import (
    MODEL,
    PEER_FORMATS,
    ROOT,
    describe_machine,
    model_folder,
    run_job,
    table,
    write_section,
)
from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu import _native
from tokenmill.core.config import ModelConfig
from tokenmill.core.jobs import Job, Sampling
from tokenmill.core.server_config import ServerConfig
from tokenmill.engine.cache.capacity import Capacity
from tokenmill.engine.core import EngineCore
from tokenmill.engine.drafts import NoDrafts
from tokenmill.engine.sequence import SequenceGroup
from tokenmill.loader.load import load_engine
from tokenmill.server.app import App
from tokenmill.server.http_server import Server
from tokenmill.server.listener import listen, url_of
from tokenmill.server.registry import ModelRegistry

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
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_bytes = 1024 * int(status.split("VmHWM:")[1].split()[0])
                process.terminate()
    loaded = load_engine(ModelConfig.from_keywords(MODEL, {"quantization": quantization}))
    loaded.model.close()
    return [
        f"{statistics.median(durations_s):.1f} s (worst {max(durations_s):.1f})",
        f"{resident_bytes / 1e6:.0f} MB ({loaded.backend.weight_bytes / 1e6:.0f})",
        f"{peak_bytes / 1e6:.0f} MB",
    ]


class Span(NamedTuple):
    start_s: float
    duration_s: float
    num_rows: int


@contextlib.contextmanager
def native_calls() -> Iterator[list[Span]]:
    spans, run = [], _native.Program.run

    def timed(program: _native.Program, graph: int, token_ids: Any, *others: Any) -> None:
        start_s = time.perf_counter()
        run(program, graph, token_ids, *others)
        spans.append(Span(start_s, time.perf_counter() - start_s, len(token_ids)))

    with mock.patch.object(_native.Program, "run", timed):
        yield spans


def python_share(quantization: str) -> list[str]:
    """The share of a streamed reply outside native calls, and what streaming costs in all."""
    settings = {"quantization": quantization, "speculation": "off"}
    model = load_engine(ModelConfig.from_keywords(MODEL, settings)).model
    body = {"prompt": [500], "max_tokens": 32, "temperature": 0, "ignore_eos": True, "stream": True}
    with listen("127.0.0.1", 0) as listener, contextlib.closing(model):
        server = Server(App(ModelRegistry.of(model), ServerConfig()), lambda: None)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        command = ["curl", "-sfN", f"{url_of(listener)}/v1/completions", "-d", json.dumps(body)]
        shares, slowdowns = [], []
        for _ in range(25):
            with native_calls() as spans:
                subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            streamed_s = spans[-1].start_s + spans[-1].duration_s - spans[0].start_s
            shares.append(1 - sum(span.duration_s for span in spans) / streamed_s)
            # The same steps with nobody reading them, so that no other thread takes a core.
            job = Job(prompt_ids=[500], sampling=Sampling(seed=0), max_tokens=32)
            with native_calls() as spans:
                run_job(model.source.submit, job)
            slowdowns.append(streamed_s / sum(span.duration_s for span in spans) - 1)
        server.should_exit = True
        thread.join()
    return [f"{statistics.median(shares):.1%}", f"{statistics.median(slowdowns):+.1%}"]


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


def chat(question: str, answer: str = "") -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}"


def rewriting_speedup(quantization: str) -> str:
    source = (ROOT / "src/tokenmill/pipeline/output/stop_strings.py").read_text()
    task = f"Rename `_held` to `_pending` in this file, and write it out.\n```python\n{source}```"
    prompt = chat(task, f"```python\n{source[: source.index('class')]}class")
    durations_s = {}
    for speculation in ("off", "lookup"):
        with LLM(MODEL, quantization=quantization, speculation=speculation) as llm:
            llm.generate(prompt, replace(_GREEDY, max_tokens=1))  # so that only decoding is timed
            durations_s[speculation] = seconds(
                llm.generate, prompt, replace(_GREEDY, max_tokens=300)
            )
    return f"{durations_s['off'] / durations_s['lookup']:.1f}x"


def free_text_cost(quantization: str) -> str:
    """Against the same reply's own steps without drafts: two runs differ by more than this."""
    taken_s = plain_s = 0.0
    with LLM(MODEL, quantization=quantization) as llm:
        for seed, topic in enumerate(_FREE_TOPICS):
            params = replace(_GREEDY, temperature=0.8, seed=seed, max_tokens=200)
            with native_calls() as spans:
                llm.generate(chat(f"Write about {topic}."), params)
            steps = [(a.num_rows, b.start_s - a.start_s) for a, b in itertools.pairwise(spans[1:])]
            taken_s += sum(s for _, s in steps) + spans[-1].duration_s
            plain_s += (200 - 1) * statistics.mean(s for num_rows, s in steps if num_rows == 1)
    return f"{taken_s / plain_s - 1:+.1%}"


def beside_a_neighbour(quantization: str) -> str:
    """The share of its speed that one stream keeps while another process takes a whole core."""
    params = replace(_GREEDY, max_tokens=48)
    with LLM(MODEL, quantization=quantization, speculation="off") as llm:
        alone_s = min(seconds(llm.generate, [500], params) for _ in range(3))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                shared_s = min(seconds(llm.generate, [500], params) for _ in range(3))
            finally:
                neighbour.kill()
    return f"{alone_s / shared_s:.0%}"


def scheduling_us(num_waiting: int, num_cached_pages: int) -> float:
    """Python's time per step with 16 sequences running. The model is tiny, as it is not timed."""
    config = {"model_type": "gpt2", "vocab_size": 999, "n_layer": 1, "n_head": 1, "n_embd": 8}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = ModelConfig(model=folder, load_format="dummy", threads=1, max_num_seqs=16)
        loaded = load_engine(settings)
    # A core of its own, which this thread drives. The loaded engine stays idle.
    loaded.backend.allocate_cache(num_cached_pages)
    core = EngineCore(loaded.backend, settings, Capacity(num_cached_pages, max_model_len=128))

    def submit(num_jobs: int, max_tokens: int) -> None:
        for _ in range(num_jobs):
            prompt_ids = random.choices(range(999), k=64)
            job = Job(prompt_ids=prompt_ids, sampling=Sampling(seed=0), max_tokens=max_tokens)
            core.scheduler.add(SequenceGroup(job, lambda update: None, NoDrafts))

    submit(num_cached_pages // 4, max_tokens=1)
    while not core.scheduler.is_idle:
        core.step()
    submit(num_waiting, max_tokens=64)
    with contextlib.closing(loaded), native_calls() as spans:
        durations_s = [seconds(core.step) for _ in range(300)]
    return 1e6 * statistics.median(
        s - span.duration_s for s, span in zip(durations_s, spans, strict=True)
    )


def main() -> None:
    headings = [
        "Launch to first token",
        "Idle memory (weights, MB)",
        "Peak memory while loading",
        "Share of a streamed step spent in Python",
        "Streamed over HTTP, against native calls alone",
        "`top_p` and penalties, against greedy",
        "The same with 150,000 tokens, random weights",
        "The same, 16 streams",
        "Speculation, rewriting a source file: speed",
        "Speculation, free text: time",
        "Speed kept beside a process that takes one core",
    ]
    columns = [
        [
            *start_up(q),
            *python_share(q),
            *sampling(q),
            rewriting_speedup(q),
            free_text_cost(q),
            beside_a_neighbour(q),
        ]
        for q in PEER_FORMATS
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
