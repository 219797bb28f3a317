"""Ollama and Tokenmill through Ollama's API, on the files of one store that Ollama wrote."""

import asyncio
import contextlib
import os
import random
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp

from benchmarks.common import (
    MODEL,
    ROOT,
    describe_machine,
    median_and_range,
    model_folder,
    table,
    write_section,
)
from benchmarks.servers import serving
from tokenmill.core.resources import usable_cores

_HOME = ROOT / "build/ollama"
_FORMATS = ("q8_0", "q4_K_M")
_NUM_ROUNDS = 3
# Clients, words of each prompt, and tokens of each reply.
_WORKLOADS = {"solo": (1, 16, 64), "prefill": (1, 500, 1), "crowd": (8, 16, 32)}
_STORY_OPENING = "\n\nA long story with these words:\n\nOnce upon a time"
_WORDS = "time year people way day man thing woman life child world school state family".split()  # noqa: SIM905


def ollama_environment(home: Path, url: str) -> dict[str, str]:
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": url}
    return os.environ | own | {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NOHISTORY": "1"}


@contextlib.contextmanager
def real_ollama(home: Path, **variables: str) -> Iterator[str]:
    """Ollama's own server, on loopback and offline. Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    url = "http://{}:{}".format(*address)
    with subprocess.Popen(
        ["ollama", "serve"],
        env=ollama_environment(home, url) | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(address):
                    break
                time.sleep(0.05)
            yield url
        finally:
            process.terminate()


def create(url: str, format: str) -> str:
    name = f"measured:{format}"
    if not (_HOME / "models/manifests/registry.ollama.ai/library/measured" / format).exists():
        shutil.copytree(model_folder(MODEL), _HOME / "weights", dirs_exist_ok=True)
        (_HOME / "Modelfile").write_text("FROM ./weights\n")
        command = ["ollama", "create", name, "--quantize", format]
        subprocess.run(command, cwd=_HOME, env=ollama_environment(_HOME, url), check=True)
    return name


async def tokens_per_s(url: str, model: str, workload: str, seed: int) -> float:
    """Each seed gives other prompts, so no cache helps."""
    num_clients, num_words, num_tokens = _WORKLOADS[workload]
    words = random.Random(f"{workload}{seed}")
    options = {"seed": seed, "repeat_penalty": 1, "num_predict": num_tokens, "num_ctx": 1024}
    body = {"model": model, "raw": True, "stream": False}

    async def generate() -> int:
        prompt = " ".join(words.choices(_WORDS, k=num_words)) + _STORY_OPENING
        asked = body | {"prompt": prompt, "options": options | {"num_thread": usable_cores()}}
        async with session.post("/api/generate", json=asked, raise_for_status=True) as response:
            reply = await response.json()
        return int(reply["prompt_eval_count" if workload == "prefill" else "eval_count"])

    async with aiohttp.ClientSession(url) as session:
        start_s = time.perf_counter()
        counts = await asyncio.gather(*(generate() for _ in range(num_clients)))
        return sum(counts) / (time.perf_counter() - start_s)


async def compare(urls: list[str], model: str) -> list[list[str]]:
    """The servers take turns, since the machine's speed drifts."""
    for url in urls:
        await tokens_per_s(url, model, "solo", seed=-1)  # loads it
    rows = [["Ollama", model.partition(":")[2].upper()], ["**Tokenmill**", "the same file"]]
    for workload in _WORKLOADS:
        rounds = [
            [await tokens_per_s(url, model, workload, seed) for url in urls]
            for seed in range(_NUM_ROUNDS)
        ]
        theirs, ours = zip(*rounds, strict=True)
        ratio = statistics.median(ours) / statistics.median(theirs)
        rows[0].append(median_and_range(theirs, ".0f"))
        rows[1].append(f"{median_and_range(ours, '.0f')}, **{ratio:.2f}x**")
    return rows


def main() -> None:
    _HOME.mkdir(parents=True, exist_ok=True)
    os.environ["OLLAMA_MODELS"] = str(_HOME / "models")
    with real_ollama(_HOME, OLLAMA_NUM_PARALLEL=str(_WORKLOADS["crowd"][0])) as url:
        models = [create(url, format) for format in _FORMATS]
        environment = ollama_environment(_HOME, url)
        version = subprocess.check_output(["ollama", "-v"], env=environment, text=True).split()[-1]
        with serving(*models, "--speculation", "off") as ours:
            urls = [url, f"http://{ours.address}"]
            rows = [row for model in models for row in asyncio.run(compare(urls, model))]
    write_section(
        "ollama",
        table(["Tokens/s", "Weights", *_WORKLOADS], rows),
        f"Median and range of {_NUM_ROUNDS} runs on {describe_machine()}; Ollama {version}.",
    )


if __name__ == "__main__":
    main()
