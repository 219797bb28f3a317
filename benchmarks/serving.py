"""How the server holds up: idle, with a thousand streams, and under bodies that it must refuse."""

import argparse
import asyncio
import contextlib
import http.client
import multiprocessing
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.common import describe_machine, table, write_section
from benchmarks.servers import SMALL_MODEL, Served, read_metrics, serving
from tokenmill.server.api.json_size import MAX_JSON_CONTAINERS, MAX_JSON_VALUES
from tokenmill.server.api.wire import MAX_BODY_BYTES
from tokenmill.server.listener import allow_many_connections
from tokenmill.server.throughput import PERIOD_S

_PROBE_PAUSE_S = 0.02
_NUM_REFUSALS = 5
_ARRIVAL_S = 2  # the one in which the clients arrive, and the next

Probe = tuple[float, float]  # when a health check was sent, and how long it took


def excesses() -> dict[str, bytes]:
    message = b'{"role": "user", "content": "Hi"}'
    return {
        "100,000 nested brackets": b'{"prompt": ' + b"[" * 10**5,
        "`n` of a million": b'{"prompt": "Hi", "n": 1000000}',
        "An 8 MB prompt": b'{"prompt": "%s"}' % (b"word " * 1_600_000),
        "A 32 MB prompt": b'{"prompt": "%s"}' % (b"word " * 6_400_000),
        "A million token ids": b'{"prompt": [%s1]}' % (b"1," * (MAX_JSON_VALUES - 9)),
        "50,000 messages": b'{"messages": [%s]}' % b",".join([message] * (MAX_JSON_CONTAINERS - 9)),
        "Ten million empty arrays": b'{"prompt": [%s1]}' % (b"[]," * 10**7),
        "A body over the limit": b" " * (MAX_BODY_BYTES + 1),
    }


def _probe(address: str, pipe: Connection) -> None:
    """On a new connection each time, as a load balancer asks."""
    probes = []
    pipe.send("started")
    while not pipe.poll(_PROBE_PAUSE_S):
        start_s = time.monotonic()
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status != 200:
                raise RuntimeError("The health check failed.")
        probes.append((start_s, time.monotonic() - start_s))
    pipe.send(probes)


@contextlib.contextmanager
def probing_health(served: Served) -> Iterator[list[Probe]]:
    """From another process, which the load's own client cannot delay. The list fills at the end."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_probe, args=(served.address, theirs), daemon=True).start()
    theirs.close()
    ours.recv()
    probes: list[Probe] = []
    yield probes
    ours.send("stop")
    probes += ours.recv()


def delay_cells(probes: list[Probe], *percentiles: int) -> list[str]:
    delays_s = np.percentile([delay_s for _, delay_s in probes], percentiles)
    return [f"{1e3 * delay_s:.0f} ms" for delay_s in delays_s]


async def stream_all(served: Served, num_streams: int, num_tokens: int) -> list[str]:
    """Clients arrive over a second, and all stay until their replies have ended."""
    async with served.session() as session:

        async def stream(number: int) -> None:
            await asyncio.sleep(number / num_streams)
            body = {"prompt": f"Story {number}:", "max_tokens": num_tokens, "ignore_eos": True}
            async with session.post("/v1/completions", json=body | {"stream": True}) as response:
                if b'"finish_reason":"length"' not in (reply := await response.read()):
                    raise RuntimeError(reply.decode())

        start_s = time.perf_counter()
        streams = asyncio.gather(*map(stream, range(num_streams)))
        most_open = most_running = 0.0
        while not (await asyncio.wait([streams], timeout=0.5))[0]:
            metrics = await read_metrics(session)
            most_open = max(most_open, metrics["tokenmill:requests_in_flight"])
            most_running = max(most_running, metrics["vllm:num_requests_running"])
        streams.result()
        rate = num_streams * num_tokens / (time.perf_counter() - start_s)
    return [f"{most_open:,.0f}", f"{most_running:,.0f}", f"{rate:,.0f}"]


def slowest_refusal(served: Served, content: bytes) -> list[str]:
    route = "/v1/chat/completions" if content.startswith(b'{"messages') else "/v1/completions"
    times_s = []
    for _ in range(_NUM_REFUSALS):
        start_s = time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection(served.address)) as connection:
            connection.request("POST", route, content)
            status = connection.getresponse().status
        times_s.append(time.perf_counter() - start_s)
        time.sleep(_PROBE_PAUSE_S)
    return [str(status), f"{1e3 * max(times_s):.0f} ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=32, help="Of each stream.")
    parser.add_argument("--idle-seconds", type=float, default=30)
    options = parser.parse_args()
    allow_many_connections()

    loads, refusals = [], []
    everyone = [f"--max-num-{what}={options.streams}" for what in ("seqs", "batched-tokens")]
    for name, flags in {"Defaults": [], "All in one batch": everyone}.items():
        with serving(SMALL_MODEL, *flags) as served:
            with probing_health(served) as probes:
                cells = asyncio.run(stream_all(served, options.streams, options.tokens))
            early = [probe for probe in probes if probe[0] < probes[0][0] + _ARRIVAL_S]
            cells += delay_cells(probes[len(early) :], 50, 99, 100) + delay_cells(early, 100)
            loads.append([name, *cells])
            if flags:
                continue
            for excess, content in excesses().items():
                with probing_health(served) as probes:
                    cells = slowest_refusal(served, content)
                refusals.append([excess, *cells, *delay_cells(probes, 100)])
            time.sleep(min(2 * PERIOD_S, options.idle_seconds))  # the throughput line's last turns
            idle_percent = served.process.cpu_percent(options.idle_seconds)

    load_headings = [
        "Open at once",
        "In the batch",
        "Tokens/s",
        "`/health`: median",
        "99%",
        "Worst",
        "Worst as they arrive",
    ]
    write_section(
        "serving",
        table([f"{options.streams:,} streams", *load_headings], loads),
        table(["Request", "Status", "Refused within", "Worst `/health` meanwhile"], refusals),
        f"Idle after that, the server used {idle_percent:.1f}% of a core over "
        f"{options.idle_seconds:g} s. The streams have {options.tokens} tokens each, and arrive "
        f"within one second; the last column is for the first {_ARRIVAL_S} s. Another process asks "
        f"for `/health` every {1e3 * _PROBE_PAUSE_S:g} ms, on a new connection. A refusal's time "
        f"is the worst of {_NUM_REFUSALS}, upload included. The clients share the server's cores. "
        f"{SMALL_MODEL} on {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
