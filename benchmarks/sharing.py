"""Two busy models on the same cores: in one server, which takes turns, and in two."""

import asyncio
import json
import statistics
import time

import aiohttp

from benchmarks.common import MODEL, describe_machine, table, write_section
from benchmarks.servers import serving

_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL)
_FLAGS = ("--quantization=int8", "--speculation=off", "--max-model-len=2048")
_NUM_STREAMS = (1, 8)
_NUM_ROUNDS = 3
_WARM_UP_S = 0.5
_WINDOW_S = 2.5

Target = tuple[str, str]  # a server's address, and a model


async def tokens_per_s(targets: list[Target], num_streams: int) -> list[float]:
    """Of each target, while all of them have that many streams."""
    counts = dict.fromkeys(targets, 0)
    body = {"prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    body |= {"temperature": 0, "return_token_ids": True}

    async def read(session: aiohttp.ClientSession, target: Target) -> None:
        url = f"http://{target[0]}/v1/completions"
        async with session.post(url, json=body | {"model": target[1]}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    counts[target] += len(json.loads(line[6:])["choices"][0].get("token_ids", ()))
        raise RuntimeError("A stream ended within the window.")

    async with (
        aiohttp.ClientSession(raise_for_status=True) as session,
        asyncio.TaskGroup() as group,
    ):
        streams = [group.create_task(read(session, target)) for target in targets * num_streams]
        while not all(counts.values()):
            await asyncio.sleep(0.01)
        await asyncio.sleep(_WARM_UP_S)
        before, start_s = dict(counts), time.perf_counter()
        await asyncio.sleep(_WINDOW_S)
        elapsed_s = time.perf_counter() - start_s
        for stream in streams:
            stream.cancel()
        return [(counts[target] - before[target]) / elapsed_s for target in targets]


async def shares_kept(targets: list[Target], num_streams: int) -> list[str]:
    """Each rate together over the same alone, and their sum. The runs take turns."""
    rounds = []
    for _ in range(_NUM_ROUNDS):
        alone = [(await tokens_per_s([target], num_streams))[0] for target in targets]
        together = await tokens_per_s(targets, num_streams)
        shares = [rate / solo_rate for rate, solo_rate in zip(together, alone, strict=True)]
        rounds.append([*shares, sum(shares)])
    return [f"{statistics.median(column):.0%}" for column in zip(*rounds, strict=True)]


def measure(label: str, addresses: list[str]) -> list[list[object]]:
    targets = list(zip(addresses, _MODELS, strict=True))
    return [[label, n, *asyncio.run(shares_kept(targets, n))] for n in _NUM_STREAMS]


def main() -> None:
    small, large = _MODELS
    with serving(small, large, "--keep-loaded", *_FLAGS) as both:
        rows = measure("One server", [both.address] * 2)
    with serving(small, *_FLAGS) as first, serving(large, *_FLAGS) as second:
        rows += measure("Two servers", [first.address, second.address])
    write_section(
        "sharing",
        table(["Two busy models in", "Streams each", "135M keeps", "360M keeps", "Sum"], rows),
        "The share of its own token rate that each SmolLM2 in int8 keeps while the other is busy "
        f"too, each with a thread for every core. Medians of {_NUM_ROUNDS} rounds of "
        f"{_WINDOW_S} s. {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
