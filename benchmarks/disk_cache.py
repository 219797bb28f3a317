"""A long prompt's time to its first token, in a new engine: cold, and from the cache on disk."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import MODEL, describe_machine, table, write_section
from tokenmill import LLM, SamplingParams

_NUM_TOKENS = 4000
_NUM_ROUNDS = 3


def first_token_s(model: str, folder: str) -> float:
    prompt_ids = np.random.default_rng(0).integers(100, 10_000, _NUM_TOKENS).tolist()
    with LLM(model, quantization="int8", prefix_cache_dir=folder) as llm:
        llm.generate([prompt_ids[-8:]], SamplingParams(max_tokens=1))
        start_s = time.perf_counter()
        llm.generate([prompt_ids], SamplingParams(max_tokens=1))
        return time.perf_counter() - start_s


def drop_from_memory(files: list[Path]) -> None:
    """As after a reboot."""
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(model: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        cold_s = first_token_s(model, folder)
        files = list(Path(folder).glob("*/*"))
        restart_s = statistics.median(first_token_s(model, folder) for _ in range(_NUM_ROUNDS))
        drop_from_memory(files)
        reboot_s = first_token_s(model, folder)
        size_mb = sum(path.stat().st_size for path in files) / 1e6
    warm = (f"{own_s:.2f} s ({own_s / cold_s:.0%})" for own_s in (restart_s, reboot_s))
    return [model.rpartition("/")[2], f"{cold_s:.2f} s", *warm, f"{size_mb:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MODEL, "HuggingFaceTB/SmolLM2-1.7B-Instruct"])
    rows = [measure(model) for model in parser.parse_args().models]
    header = ["Model, in int8", "Cold", "After a restart", "After a reboot", "On disk"]
    write_section("disk-cache", table(header, rows), f"{describe_machine()}.")


if __name__ == "__main__":
    main()
