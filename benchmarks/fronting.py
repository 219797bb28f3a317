"""What it costs to put Tokenmill in front of a server: latency, and token rate."""

import asyncio
import statistics
import time

import aiohttp

from benchmarks.common import describe_machine, table, write_section
from benchmarks.servers import SMALL_MODEL, serving
from tokenmill.core.resources import usable_cores

_PROMPT = "Here is a list of things that a visitor to the old town should be sure to see:"
_NUM_LATENCY_ROUNDS = 100
_NUM_RATE_ROUNDS = 7
_NUM_TOKENS = {1: 48, 16: 32}  # for each client, by their number


async def seconds_for(
    session: aiohttp.ClientSession, address: str, num_clients: int, num_tokens: int
) -> float:
    body = {"prompt": _PROMPT, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}

    async def complete() -> None:
        url = f"http://{address}/v1/completions"
        async with session.post(url, json=body | {"stream": True}) as response:
            if b'"finish_reason":"length"' not in await response.read():
                raise RuntimeError(await response.text())

    start_s = time.perf_counter()
    await asyncio.gather(*(complete() for _ in range(num_clients)))
    return time.perf_counter() - start_s


async def compare(direct: str, fronted: str) -> list[str]:
    """The two take turns, since the machine's speed drifts."""
    async with aiohttp.ClientSession() as session:

        async def pairs(num_rounds: int, *load: int) -> list[list[float]]:
            rounds = [
                [await seconds_for(session, address, *load) for address in (direct, fronted)]
                for _ in range(num_rounds + 1)
            ]
            return rounds[1:]  # the first opens connections

        added_s = statistics.median(b - a for a, b in await pairs(_NUM_LATENCY_ROUNDS, 1, 1))
        shares = [
            statistics.median(a / b for a, b in await pairs(_NUM_RATE_ROUNDS, *load))
            for load in _NUM_TOKENS.items()
        ]
    return [f"{added_s * 1e3:.1f} ms", *(f"{share:.0%}" for share in shares)]


def main() -> None:
    num_threads = max(usable_cores() - 1, 1)  # the last core is the front's and the clients'
    flags = ["--threads", str(num_threads), "--speculation", "off", "--grpc-port", "0"]
    rows = []
    with serving(SMALL_MODEL, *flags) as upstream:
        http, grpc = upstream.address, upstream.grpc_address
        for name, url in {
            "OpenAI": f"http://{http}",
            "Triton over HTTP": f"triton://{http}/{SMALL_MODEL}",
            "Triton over gRPC": f"triton://{grpc}/{SMALL_MODEL}",
        }.items():
            with serving(url, "--tokenizer", SMALL_MODEL) as front:
                rows.append([name, *asyncio.run(compare(http, front.address))])
    headings = ["Added to a request", *(f"Token rate kept, {n} at once" for n in _NUM_TOKENS)]
    write_section(
        "fronting",
        table(["Upstream protocol", *headings], rows),
        f"Medians of streamed completions through a front, against the same sent directly. The "
        f"upstream is Tokenmill with {SMALL_MODEL}, on all cores but one. {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
