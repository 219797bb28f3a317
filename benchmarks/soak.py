"""Many clients of every dialect, which hang up at random, on a cache small enough to preempt.

It fails unless every finished reply equals its solo run, every page is free at the end, and
resident memory is flat after the warm-up. Flags that it does not know go to the server.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.servers import SMALL_MODEL, Served, read_metrics, serving

_FLAGS = ("--served-model-name", "m", "--max-model-len", "256", "--kv-cache-memory", "24MiB")
_OPENINGS = ("", "Answer in plain words. " * 4, "You are a patient teacher of history. " * 7)
_TOPICS = ("tides", "bread", "the Silk Road", "prime numbers", "bees", "glass", "東京")
_SCHEMA = {"type": "object", "properties": {"fact": {"type": "string"}}, "required": ["fact"]}
_HANG_UP_SHARE = 0.3
_MAX_GROWTH_BYTES = 8 * 2**20
_NUM_MEMORY_SAMPLES = 100
# In any dialect, the keys under which a reply's text, scores and ending stand.
_CONTENT_KEYS = {
    *("text", "content", "delta", "text_output", "generated_text"),
    *("logprob", "token_logprobs", "finish_reason", "stop_reason", "error"),
}

Json = dict[str, Any]
Content = dict[tuple[int, str], list[object]]  # by choice and key


@dataclass(frozen=True)
class Case:
    dialect: str
    route: str
    body: Json


@dataclass
class Outcome:
    num_equal: Counter[str] = field(default_factory=Counter)  # by dialect
    num_hang_ups: int = 0
    num_preemptions: int = 0
    resident_bytes: list[int] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    @property
    def growth_bytes(self) -> float:
        """From the second quarter of the run to its last tenth."""
        samples, count = self.resident_bytes, len(self.resident_bytes)
        settled = statistics.median(samples[count // 4 : count // 2])
        return statistics.median(samples[-count // 10 :]) - settled


def make_cases(chance: random.Random) -> list[Case]:
    """One for each dialect."""
    text = f"{chance.choice(_OPENINGS)}Tell me about {chance.choice(_TOPICS)}."
    messages = [{"role": "user", "content": text}]
    length, seed, stream = chance.randint(8, 64), chance.randrange(2**31), chance.random() < 0.7
    sampling = {"max_tokens": length, "seed": seed, "temperature": chance.choice([0, 0.8])}
    sampling["min_tokens"] = 2  # an empty reply would have nothing to compare
    flat, suffix = sampling | {"stream": stream}, "_stream" * stream
    chat = {"messages": messages, "logprobs": True, "top_logprobs": 2}
    tgi = {"max_new_tokens": length, "do_sample": True, "seed": seed, "details": True}
    ipex = {"req_type": "completion", "parameters": {"max_new_tokens": length}}
    return [
        Case("chat", "/v1/chat/completions", flat | chat | {"stop": "\n\n"}),
        Case("schema", "/v1/chat/completions", flat | chat | {"guided_json": _SCHEMA}),
        Case("completions", "/v1/completions", flat | {"prompt": text, "n": 3, "logprobs": 1}),
        Case("Responses", "/v1/responses", flat | {"input": text, "store": False}),
        Case("Anthropic", "/v1/messages", flat | {"messages": messages, "temperature": 0}),
        Case("vLLM", "/generate", flat | {"prompt": text}),
        Case("TGI", f"/generate{suffix}", {"inputs": text, "parameters": tgi}),
        Case("IPEX-LLM", "/generate_stream", {"inputs": text} | ipex),
        Case("Triton", f"/v2/models/m/generate{suffix}", {"text_input": text, "parameters": flat}),
    ]


def content_of(reply: bytes) -> Content:
    """What a reply says, however it was cut into frames, and without its ids and times."""
    content: Content = defaultdict(list)

    def collect(value: object, key: str, choice: int) -> None:
        if isinstance(value, dict):
            for inner_key, inner in value.items():
                collect(inner, inner_key, value["index"] if key == "choices" else choice)
        elif isinstance(value, list):
            for item in value:
                collect(item, key, choice)
        elif key in _CONTENT_KEYS and value not in (None, ""):
            content[choice, key].extend(value if isinstance(value, str) else [value])

    # Of vLLM's cumulative frames, the last.
    frames = re.findall(rb"^data: ({.*)$", reply, re.MULTILINE)
    for frame in frames or reply.rstrip(b"\0").split(b"\0")[-1:]:
        if b'"response.in_progress"' not in frame:  # a keep-alive, with the output so far
            collect(json.loads(frame), "", 0)
    return content


async def ask(session: aiohttp.ClientSession, case: Case) -> Content:
    async with session.post(case.route, json=case.body, raise_for_status=True) as response:
        return content_of(await response.read())


async def hang_up(session: aiohttp.ClientSession, case: Case, chance: random.Random) -> None:
    """After a while, in whatever phase the request is then; or after a few pieces."""
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(chance.choice([10 ** chance.uniform(-3, 1), None])),
            session.post(case.route, json=case.body, raise_for_status=True) as response,
        ):
            for _ in range(chance.randrange(8)):
                await response.content.readany()
            response.close()


async def soak(served: Served, duration_s: float, num_clients: int, num_rounds: int) -> Outcome:
    outcome = Outcome()
    cases = [case for seed in range(num_rounds) for case in make_cases(random.Random(seed))]
    async with served.session() as session:
        pairs = [(case, await ask(session, case)) for case in cases]
        outcome.faults += [f"No content alone: {case}" for case, alone in pairs if not alone]
        deadline_s = time.monotonic() + duration_s

        async def client(chance: random.Random) -> None:
            while time.monotonic() < deadline_s:
                case, alone = chance.choice(pairs)
                if chance.random() < _HANG_UP_SHARE:
                    await hang_up(session, case, chance)
                    outcome.num_hang_ups += 1
                elif await ask(session, case) == alone:
                    outcome.num_equal[case.dialect] += 1
                else:
                    outcome.faults.append(f"Differs from its solo run: {case}")

        async def sample_memory() -> None:
            for _ in range(_NUM_MEMORY_SAMPLES):
                await asyncio.sleep(duration_s / _NUM_MEMORY_SAMPLES)
                outcome.resident_bytes.append(served.process.memory_info().rss)

        clients = (client(random.Random(seed)) for seed in range(num_clients))
        await asyncio.gather(sample_memory(), *clients)
        outcome.faults += await wait_for_rest(session)
        outcome.num_preemptions = int((await read_metrics(session))["vllm:num_preemptions_total"])
    if not outcome.num_preemptions:
        outcome.faults.append("Nothing was preempted. Lower --kv-cache-memory.")
    if outcome.growth_bytes > _MAX_GROWTH_BYTES:
        outcome.faults.append(f"Memory grew by {outcome.growth_bytes:,.0f} bytes.")
    return outcome


async def wait_for_rest(session: aiohttp.ClientSession) -> list[str]:
    """The last hang-ups take a step to reach the engine."""
    names = (
        "vllm:kv_cache_usage_perc",
        "vllm:num_requests_waiting",
        "tokenmill:requests_in_flight",
    )
    for _ in range(100):
        metrics = await read_metrics(session)
        if not (faults := [f"{name} ends at {metrics[name]}." for name in names if metrics[name]]):
            break
        await asyncio.sleep(0.1)
    return faults


def run(arguments: Sequence[str] | None = None) -> Outcome:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=8, help="Requests of each dialect.")
    options, flags = parser.parse_known_args(arguments)
    with serving(options.model, *_FLAGS, *flags) as served:
        return asyncio.run(soak(served, options.seconds, options.clients, options.rounds))


def main() -> None:
    outcome = run()
    print(
        f"{outcome.num_equal.total():,} replies equalled their solo runs, beside "
        f"{outcome.num_hang_ups:,} hang-ups and {outcome.num_preemptions:,} preemptions. Resident "
        f"memory ended at {outcome.resident_bytes[-1] / 1e6:.0f} MB, "
        f"{outcome.growth_bytes / 1e6:+.1f} MB since the warm-up."
    )
    if outcome.faults:
        raise SystemExit("\n".join(dict.fromkeys(outcome.faults)))


if __name__ == "__main__":
    main()
