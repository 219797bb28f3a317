"""Embeddings over HTTP, and the time from launch to the first vector."""

import asyncio
import time
from collections.abc import Iterator, Sequence

from benchmarks.servers import Served, serving

NUM_CLIENTS = 16


def measure_http(served: Served, texts: Sequence[str], texts_per_request: int) -> float:
    """Texts per second. The clients share the cores with the server."""
    starts = range(0, len(texts), texts_per_request)
    return len(texts) / asyncio.run(
        _post_all(served, (texts[i:][:texts_per_request] for i in starts))
    )


def measure_launch(model: str) -> float:
    started_s = time.perf_counter()
    with serving(model) as served:
        measure_http(served, ["first"], 1)
        return time.perf_counter() - started_s


async def _post_all(served: Served, batches: Iterator[Sequence[str]]) -> float:
    async def run_client() -> None:
        for batch in batches:
            body = {"input": batch, "encoding_format": "base64", "truncate": True}
            async with session.post("/v1/embeddings", json=body) as response:
                response.raise_for_status()
                await response.read()

    async with served.session() as session:
        started_s = time.perf_counter()
        await asyncio.gather(*(run_client() for _ in range(NUM_CLIENTS)))
        return time.perf_counter() - started_s
