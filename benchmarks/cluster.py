"""What replicas gain and cost: throughput, latency, prefix hits, and the front end's own limit."""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.common import describe_machine, model_folder, table, write_section
from benchmarks.networks import isolated
from benchmarks.servers import SMALL_MODEL, Served, read_metrics, serving
from tokenmill.cli.bench.workloads import CROWD

_ENGINE = ("--threads", "1", "--speculation", "off", "--kv-cache-memory", "512MiB")
_CROWDS = (CROWD.num_requests, 2 * CROWD.num_requests)
_NUM_LATENCY_ROUNDS = 100
_NUM_CHATS, _NUM_TURNS, _NUM_CHATS_AT_ONCE = 24, 4, 8
_WORDS = ["mill", "river", "stone", "grain", "wheel", "bread", "wind", "field", "barn", "cart"]
_RELAYED = {2: 2000, 32: 500, 256: 100}  # tokens of each stream, by their number
_NUM_SHORT_REQUESTS = 1000
_WORD_ID = 260  # " the", so that every token is sent at once
# Replicas of this are as fast as replicas get, so that the front end has all that it can take.
_TOY_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
}


async def complete(session: aiohttp.ClientSession, prompt: object, **body: object) -> None:
    body |= {"prompt": prompt, "temperature": 0, "ignore_eos": True, "stream": True}
    async with session.post("/v1/completions", json=body) as response:
        if b'"finish_reason":"length"' not in (reply := await response.read()):
            raise RuntimeError(reply.decode())


async def crowd_rates(servers: Sequence[Served], num_rounds: int) -> list[float]:
    """Tokens per second, for each of `_CROWDS`. Requests go to the servers in turn."""
    async with contextlib.AsyncExitStack() as stack:
        sessions = [await stack.enter_async_context(served.session()) for served in servers]

        async def request(number: int) -> None:
            prompt = random.choices(range(400, 3000), k=CROWD.num_prompt_tokens)
            session = sessions[number % len(sessions)]
            await complete(session, prompt, max_tokens=CROWD.num_output_tokens)

        async def rate(size: int) -> float:
            start_s = time.perf_counter()
            await asyncio.gather(*map(request, range(size)))
            return size * CROWD.num_output_tokens / (time.perf_counter() - start_s)

        await rate(2)
        return [statistics.median([await rate(n) for _ in range(num_rounds)]) for n in _CROWDS]


async def added_latency_s(single: Served, replicated: Served) -> list[float]:
    """Its median and 90th percentile. The two take turns, since the machine's speed drifts."""
    async with single.session() as direct, replicated.session() as hopping:

        async def seconds(session: aiohttp.ClientSession) -> float:
            start_s = time.perf_counter()
            await complete(session, "Once upon a time", max_tokens=1)
            return time.perf_counter() - start_s

        added = [await seconds(hopping) - await seconds(direct) for _ in range(_NUM_LATENCY_ROUNDS)]
    return [statistics.median(added), statistics.quantiles(added, n=10)[-1]]


async def prefix_hit_rate(served: Served) -> float:
    """Each turn queues behind the other chats', so no order keeps a chat in its place."""
    seats = asyncio.Semaphore(_NUM_CHATS_AT_ONCE)
    async with served.session() as session:

        async def chat(number: int) -> None:
            generator = random.Random(number)
            messages: list[Any] = []
            for _ in range(_NUM_TURNS):
                words = generator.choices(_WORDS, k=generator.randrange(20, 40))
                messages.append({"role": "user", "content": " ".join(words)})
                body = {"messages": messages, "max_tokens": generator.randrange(4, 12)}
                body["temperature"] = 0
                async with seats, session.post("/v1/chat/completions", json=body) as response:
                    messages.append((await response.json())["choices"][0]["message"])

        before = await read_metrics(session)
        await asyncio.gather(*map(chat, range(_NUM_CHATS)))
        after = await read_metrics(session)
    hits, queries = (f"vllm:prefix_cache_{what}_total" for what in ("hits", "queries"))
    return (after[hits] - before[hits]) / (after[queries] - before[queries])


async def relay(served: Served, num_clients: int, num_requests: int, num_tokens: int) -> list[str]:
    """Tokens for each second that passed, and for each second of the front end's CPU time."""
    async with served.session() as session:

        async def client() -> None:
            for _ in range(num_requests // num_clients):
                await complete(session, "Hi", max_tokens=num_tokens, logit_bias={_WORD_ID: 100})

        start_s, start_cpu_s = time.perf_counter(), sum(served.process.cpu_times()[:2])
        await asyncio.gather(*(client() for _ in range(num_clients)))
        spans_s = time.perf_counter() - start_s, sum(served.process.cpu_times()[:2]) - start_cpu_s
    return [f"{num_requests * num_tokens / span_s:,.0f}" for span_s in spans_s]


def measure_relay() -> str:
    config = json.loads((model_folder(SMALL_MODEL) / "config.json").read_text()) | _TOY_SIZES
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        toy = ("--load-format", "dummy", "--tokenizer", SMALL_MODEL, "--quantization", "int8")
        with serving(folder, *toy, *_ENGINE, "--replicas", "2") as served:
            asyncio.run(relay(served, 2, 2, 50))
            rows = [
                [f"Tokens, of {size} streams", *asyncio.run(relay(served, size, size, length))]
                for size, length in _RELAYED.items()
            ]
            short = asyncio.run(relay(served, 20, _NUM_SHORT_REQUESTS, 1))
    headings = ["One front end relays", "Per second", "Per second of its own CPU time"]
    return table(headings, [*rows, ["Requests for one token", *short]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="Of each crowd.")
    num_rounds = parser.parse_args().rounds
    model_folder(SMALL_MODEL)  # while the hub can be reached

    with isolated():
        with serving(SMALL_MODEL, *_ENGINE) as single:
            # Before Ray starts, so that what it costs when idle counts against the replicas alone.
            rates = {"One engine": asyncio.run(crowd_rates([single], num_rounds))}
            with serving(SMALL_MODEL, *_ENGINE) as other:
                rates["Two servers"] = asyncio.run(crowd_rates([single, other], num_rounds))
            with serving(SMALL_MODEL, *_ENGINE, "--replicas", "2") as replicated:
                rates["Two replicas"] = asyncio.run(crowd_rates([replicated], num_rounds))
                median_s, slow_s = asyncio.run(added_latency_s(single, replicated))
                hits, own_hits = (asyncio.run(prefix_hit_rate(s)) for s in (single, replicated))
        relayed = measure_relay()

    base = rates["One engine"]
    rows = [
        [name, *(f"{rate:,.0f} ({rate / one:.2f}x)" for rate, one in zip(own, base, strict=True))]
        for name, own in rates.items()
    ]
    write_section(
        "cluster",
        table(["One thread each", *(f"Tokens/s, crowd of {size}" for size in _CROWDS)], rows),
        f"The hop to a replica adds {1e3 * median_s:.1f} ms to the first token (the median of "
        f"{_NUM_LATENCY_ROUNDS} pairs; 90% are within {1e3 * slow_s:.1f} ms). In {_NUM_CHATS} "
        f"chats of {_NUM_TURNS} turns, {own_hits:.1%} of prompt tokens were cached on two "
        f"replicas, and {hits:.1%} on one engine: {own_hits / hits:.0%} as many. The model is "
        f"{SMALL_MODEL}. Two servers that each get half of the requests are the ceiling.",
        relayed,
        "Here two replicas run a one-layer toy, and share the cores with the front end and the "
        f"clients. The last column is the rate with a core to itself. {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
