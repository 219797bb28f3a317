"""Whether a costly request can stall a short one or exhaust the server's memory. Linux only."""

import argparse
import asyncio
import collections
import contextlib
import json
import re
import resource
import sys
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from benchmarks.common import describe_machine, table, write_section
from benchmarks.costly_requests import CHAT, KINDS, Kind
from benchmarks.servers import SMALL_MODEL, Served, serving

MEMORY_CAP_BYTES = 4 * 2**30
KV_CACHE_BYTES = 2**30
MAX_LATENCY_S = 3
MAX_GROWTH_BYTES = 600 * 10**6
# The defaults of a machine with that much memory. The cap is a limit on the process.
_LIMITS = ["--max-request-memory=256MiB", "--request-memory-pool=128MiB"]
_FLAGS = [*_LIMITS, f"--kv-cache-memory={KV_CACHE_BYTES}", "--disable-log-stats"]
_SHORT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
_SHORT_TOKENS = 8
_HEAD_START_S = 0.2
_PIECE_BYTES = 2**17
_GIVE_UP_S = 20
_IDLE_PERIOD_S = 0.2
_EVERYTHING = "everything"

Statuses = collections.Counter[int]


class Memory:
    """The server's resident memory, less that of the KV cache's mapping.

    Linux may list the weights' mapping as part of it. Those do not grow.
    """

    def __init__(self, served: Served) -> None:
        self._process = served.process
        self._folder = Path(f"/proc/{served.process.pid}")
        (self._folder / "clear_refs").write_text("5")  # which resets the peak
        self._baseline_bytes = self._peak_bytes()

    def peak_growth_bytes(self) -> int:
        return max(self._peak_bytes() - self._baseline_bytes, 0)

    def _peak_bytes(self) -> int:
        (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", (self._folder / "status").read_text())
        mappings = self._process.memory_maps(grouped=False)
        cache = max((m for m in mappings if m.path == "[anon]"), key=lambda m: m.size)
        if cache.size < 0.9 * KV_CACHE_BYTES:
            raise RuntimeError(f"The largest mapping, of {cache.size} bytes, is not the KV cache.")
        return int(peak_kib) * 1024 - int(cache.rss)


@dataclass
class Load:
    """Some requests of one kind. They are encoded beforehand, as the client shares the cores."""

    kind: Kind
    size: int

    def __post_init__(self) -> None:
        self.statuses = Statuses()
        self._contents = [json.dumps(body).encode() for body in self.kind.make_bodies(self.size)]

    async def send(self, session: aiohttp.ClientSession) -> None:
        async def post(content: bytes) -> None:
            data, headers = _in_pieces(content), {"Content-Length": str(len(content))}
            async with session.post(self.kind.path, data=data, headers=headers) as response:
                if response.status == 400 and "--max-request-memory" not in await response.text():
                    raise RuntimeError(await response.text())
                async for _ in response.content.iter_any():
                    pass
                self.statuses[response.status] += 1

        if self.kind.in_turn:
            for content in self._contents:
                await post(content)
        else:
            await asyncio.gather(*map(post, self._contents))


async def _in_pieces(content: bytes) -> AsyncIterator[bytes]:
    """Written whole, large bodies would hold up this process, and so the short request."""
    for start in range(0, len(content), _PIECE_BYTES):
        yield content[start : start + _PIECE_BYTES]
        await asyncio.sleep(0)


async def time_short_request(session: aiohttp.ClientSession) -> float:
    start_s = time.perf_counter()
    body = _SHORT | {"max_tokens": _SHORT_TOKENS, "min_tokens": _SHORT_TOKENS}
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(_GIVE_UP_S),
            session.post(CHAT, json=body, raise_for_status=True) as response,
        ):
            await response.read()
    return time.perf_counter() - start_s


async def run_beside_short(served: Served, loads: Sequence[Load], duration_s: float) -> float:
    """Returns the worst latency. The costly clients hang up at the end."""
    async with served.session() as costly, served.session() as short:
        sending = asyncio.gather(*(load.send(costly) for load in loads))
        deadline_s = time.perf_counter() + duration_s
        await asyncio.sleep(_HEAD_START_S)
        latencies_s = [await time_short_request(short)]
        while not sending.done() and time.perf_counter() < deadline_s:
            latencies_s.append(await time_short_request(short))
        if sending.cancel():
            await asyncio.gather(sending, return_exceptions=True)
        else:
            sending.result()
    return max(latencies_s)


def cpu_s(served: Served) -> float:
    times = served.process.cpu_times()
    return float(times.user + times.system)


def cpu_s_until_idle(served: Served) -> float:
    start_s = cpu_s(served)
    while served.process.cpu_percent(_IDLE_PERIOD_S) > 0:
        pass
    return cpu_s(served) - start_s


async def run_alone(served: Served, load: Load) -> float:
    """Returns the server's CPU seconds."""
    start_s = cpu_s(served)
    async with served.session() as session:
        await load.send(session)
    if set(load.statuses) != {200}:
        raise RuntimeError(f"{load.kind.description.format(load.size)} got {load.statuses}.")
    return cpu_s(served) - start_s


async def measure(served: Served, name: str, duration_s: float) -> tuple[list[str], bool]:
    """A row of the table, and whether it meets the targets."""
    resource.prlimit(served.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP_BYTES,) * 2)
    async with served.session() as session:
        await time_short_request(session)
    memory, scaling = Memory(served), ["", "", ""]
    if name == _EVERYTHING:
        loads = [Load(kind, kind.costly_size) for kind in KINDS.values()]
        description, duration_s = "All of these at once", 10 * duration_s
    else:
        kind = KINDS[name]
        loads = [Load(kind, kind.costly_size)]
        description = kind.description.format(f"{kind.costly_size:,}")
        if kind.usual_size:
            await run_alone(served, Load(kind, kind.usual_size))  # which builds what is built once
            columns = []
            for size in (kind.usual_size, 10 * kind.usual_size):
                used_s = await run_alone(served, Load(kind, size))
                growth_mb = memory.peak_growth_bytes() / 1e6
                columns.append((f"{size:,}", f"{used_s:.2f}", f"{growth_mb:.0f}"))
            scaling = [" / ".join(pair) for pair in zip(*columns, strict=True)]

    latency_s = await run_beside_short(served, loads, duration_s)
    after_s = await asyncio.to_thread(cpu_s_until_idle, served)  # the loop still closes sockets
    growth_bytes = memory.peak_growth_bytes()
    statuses = sorted({status for load in loads for status in load.statuses})
    cells = [
        ", ".join(map(str, statuses)) or "Hung up",
        f"{latency_s:.2f} s" if latency_s < _GIVE_UP_S else f"Over {_GIVE_UP_S} s",
    ]
    cells += [f"{growth_bytes / 1e6:.0f} MB", f"{after_s:.1f} s"]
    is_met = latency_s <= MAX_LATENCY_S and growth_bytes < MAX_GROWTH_BYTES
    return [description, *cells, *scaling], is_met


def main() -> None:
    names = [*KINDS, _EVERYTHING]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"Default: all of {', '.join(names)}.")
    parser.add_argument("--seconds", type=float, default=3, help="Before a costly client hangs up.")
    parser.add_argument("--model", default=SMALL_MODEL)
    options = parser.parse_args()
    for name in set(options.kinds) - set(names):
        parser.error(f"There is no kind {name!r}.")

    rows, missed = [], []
    for name in options.kinds or names:
        with serving(options.model, *_FLAGS) as served:
            row, is_met = asyncio.run(measure(served, name, options.seconds))
        print(name, *row[1:], sep=" | ", file=sys.stderr)
        rows.append(row)
        missed += [name] * (not is_met)

    headings = ["Costly request", "Status", "Short one, worst", "Growth", "CPU after hanging up"]
    paragraphs = [
        table([*headings, "Usual size / ten times", "CPU seconds", "Growth, MB"], rows),
        f"Each row has a server of its own, capped at {MEMORY_CAP_BYTES // 2**30} GiB. The short "
        f"request is a chat with a reply of {_SHORT_TOKENS} tokens, sent over and over. A costly "
        f"client hangs up after {options.seconds:g} s, or {10 * options.seconds:g} s in the last "
        "row. Growth is the peak of resident memory beyond the KV cache. The targets are "
        f"{MAX_LATENCY_S} s and {MAX_GROWTH_BYTES // 10**6} MB. The last three columns are for "
        f"the costly request alone, run to its end. {options.model} on {describe_machine()}.",
    ]
    if options.kinds:
        print(*paragraphs, sep="\n\n")
    else:
        write_section("isolation", *paragraphs)
    if missed:
        sys.exit(f"Over a target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
