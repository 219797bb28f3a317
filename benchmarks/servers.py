"""The server under test, in a process of its own."""

import contextlib
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the fastest is the hardest to keep up with


@dataclass(frozen=True)
class Served:
    address: str  # host and port
    grpc_address: str | None
    process: psutil.Process

    def session(self) -> aiohttp.ClientSession:
        """With no limit on its connections, nor on a request's wait in the queue."""
        return aiohttp.ClientSession(
            f"http://{self.address}",
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=1800),
        )


@contextlib.contextmanager
def serving(model: str, *flags: str, python: Path | None = None) -> Iterator[Served]:
    command = [
        str(python or sys.executable),
        "-m",
        "tokenmill",
        "serve",
        model,
        "--port",
        "0",
        *flags,
    ]
    command.append("--disable-log-requests")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = iter(process.stdout or ())
            http, *grpc = re.findall(
                r"(?:at http://|gRPC: )([\d.]+:\d+)", next(lines) + next(lines)
            )
            yield Served(http, grpc[0] if grpc else None, psutil.Process(process.pid))
        finally:
            process.terminate()


async def read_metrics(session: aiohttp.ClientSession) -> dict[str, float]:
    """Each summed over its labels."""
    values: dict[str, float] = defaultdict(float)
    async with session.get("/metrics") as response:
        for family in text_string_to_metric_families(await response.text()):
            for sample in family.samples:
                values[sample.name] += sample.value
    return dict(values)
