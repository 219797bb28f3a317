"""Each workload goes through the engine and text handling, and gives rows of the report."""

import contextlib
import json
import multiprocessing
import random
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.gpu import reference
from benchmarks.gpu.profiling import profile_kernels
from benchmarks.gpu.shapes import LLAMA_1B, LLAMA_8B, QWEN3, Shape, shrink
from tokenmill.backends.cuda.device import open_device
from tokenmill.backends.cuda.weights import DeviceWeights
from tokenmill.core.config import ModelConfig, Quantization
from tokenmill.core.events import Delta
from tokenmill.core.request import Request, TokenIds
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.loader.load import LoadedEngine, load_engine

Lengths = tuple[int, int]  # of a prompt and of its reply
WORKLOADS = ("solo", "prefill", "crowd", "start")
_TRIAL_LAYERS = 8


class Row(NamedTuple):
    workload: str
    measured: str
    result: str
    target: str


@dataclass(frozen=True)
class Sizes:
    solo: Lengths = 128, 256
    num_prefill_tokens: int = 2048
    num_requests: int = 256
    crowd_range: tuple[int, int] = 100, 1024
    num_repeats: int = 5
    trial_reply_tokens: int = 64
    trial_streams: int = 64
    is_tiny: bool = False


TINY = Sizes(
    (2, 2), 4, 2, (1, 2), num_repeats=1, trial_reply_tokens=2, trial_streams=2, is_tiny=True
)


class Workloads:
    def __init__(self, sizes: Sizes, show_profile: Callable[[str], None] | None) -> None:
        self._sizes = sizes
        self._show_profile = show_profile
        self._random = random.Random(0)
        gpu = open_device(0)
        self.gpu_name, self._device = gpu.name, gpu.device
        self.bytes_per_s = gpu.measure_copy_bandwidth(2**16 if sizes.is_tiny else 2**30)

    def solo(self) -> Iterator[Row]:
        rates = []
        for name, shape, target in (("8B", LLAMA_8B, "75%"), ("1B", LLAMA_1B, "55%")):
            rate, bytes_per_token = self._measure_solo(shape, "none")
            rates.append(rate)
            share = f"{rate * bytes_per_token / self.bytes_per_s:.0%} of the bandwidth"
            yield Row(f"Llama {name}, bfloat16, one stream", f"{rate:.1f} tokens/s", share, target)
        formats: dict[Quantization, str] = {"int8": "1.6", "int4": "2.2"}
        for format, target in formats.items():
            rate, _ = self._measure_solo(LLAMA_8B, format)
            gain = f"{rate / rates[0]:.2f} times bfloat16"
            yield Row(f"Llama 8B, {format}, one stream", f"{rate:.1f} tokens/s", gain, target)

    def prefill(self) -> Iterator[Row]:
        size, count = self._sizes.num_prefill_tokens, self._sizes.num_repeats
        with self._load(LLAMA_8B) as loaded:
            ours_s = statistics.median(self._run(loaded, [(size, 1)])[0] for _ in range(count))
            if self._show_profile:
                self._profile("8B, prefill", loaded, [(size, 1)])
        times_s = reference.time_prefills(self._fit(LLAMA_8B), size, count + 1, self._device)
        theirs_s = statistics.median(times_s[1:])
        rates = f"{size / ours_s:,.0f} tokens/s; torch {size / theirs_s:,.0f}"
        yield Row(
            f"Llama 8B, prefill of {size:,}", rates, f"{theirs_s / ours_s:.0%} of torch", "80%"
        )

    def crowd(self) -> Iterator[Row]:
        draw, bounds = random.Random(0).randint, self._sizes.crowd_range
        lengths = [(draw(*bounds), draw(*bounds)) for _ in range(self._sizes.num_requests)]
        with self._load(QWEN3) as loaded:
            elapsed_s = self._run(loaded, lengths)[1]
            busy_s = self._profile("Qwen3, many requests", loaded, lengths)
        # The weights once for each token of the longest reply, and each token's keys and values.
        backend = loaded.backend
        num_keys = sum(sum(range(num_in, num_in + num_out)) for num_in, num_out in lengths)
        least_bytes = max(num_out for _, num_out in lengths) * backend.bytes_read_per_token
        least_bytes += num_keys * backend.info.page_bytes // backend.info.page_tokens
        name = f"Qwen3-0.6B, {len(lengths)} requests"
        rate = f"{sum(num_out for _, num_out in lengths) / elapsed_s:,.0f} tokens/s"
        yield Row(
            name, rate, f"{least_bytes / self.bytes_per_s / elapsed_s:.0%} of the bound", "60%"
        )
        times = f"kernels for {busy_s:.2f} of {elapsed_s:.2f} s"
        yield Row("The same, GPU busy", times, f"{busy_s / elapsed_s:.0%}", "90%")

    def start(self) -> Iterator[Row]:
        self.fill_kernel_cache(LLAMA_8B, "none")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            started_s = time.time()
            answered_s, weights_s = pool.submit(self._answer_once).result()
        total_s = answered_s - started_s
        times = f"{total_s:.1f} s, {weights_s:.1f} s of it weights"
        yield Row("Start of Llama 8B", times, f"{total_s - weights_s:.1f} s", "under 15 s")

    def fill_kernel_cache(self, shape: Shape, quantization: Quantization) -> None:
        """It takes little memory, so that several processes can do it at once."""
        with self._load(shape | {"num_hidden_layers": 1}, quantization, "64MiB"):
            pass

    def try_options(self, shape: Shape, quantization: Quantization) -> str:
        """A few layers' times under the tuning options that are on, and a digest of their bits."""
        sizes, count = self._sizes, self._sizes.num_repeats
        num_in, num_out = sizes.solo[0], sizes.trial_reply_tokens
        with self._load(shape | {"num_hidden_layers": _TRIAL_LAYERS}, quantization, "4GiB") as own:
            params = SamplingParams(max_tokens=2, ignore_eos=True, temperature=0, logprobs=0)
            prompt = TokenIds([index % 16 for index in range(sizes.num_prefill_tokens)])
            events = own.model.generate([own.model.prepare(Request(prompt, params))]).events()
            tokens = [token for e in events if isinstance(e, Delta) for token in e.tokens]
            solo = [self._run(own, [(num_in, num_out)]) for _ in range(count)]
            first_s, last_s = self._run(own, [(1, num_out)] * sizes.trial_streams)
            prefills = [self._run(own, [(sizes.num_prefill_tokens, 1)]) for _ in range(count)]
        step_s = statistics.median(last - first for first, last in solo) / (num_out - 1)
        digest = zlib.crc32(repr(tokens).encode())
        return (
            f"{1e6 * step_s:,.0f} us a token; "
            f"{1e6 * (last_s - first_s) / (num_out - 1):,.0f} for {sizes.trial_streams} streams; "
            f"prefill {1e3 * statistics.median(first for first, _ in prefills):.2f} ms; "
            f"logprob {tokens[-1].candidates[0].logprob:.4f}, bits {digest:08x}"
        )

    def _answer_once(self) -> tuple[float, float]:
        """The time of the first token, and the seconds that went into the weights."""
        load, weights_s = DeviceWeights.load, 0.0

        def timed_load(*arguments: Any) -> None:
            nonlocal weights_s
            started_s = time.perf_counter()
            load(*arguments)
            weights_s = time.perf_counter() - started_s

        with mock.patch.object(DeviceWeights, "load", timed_load), self._load(LLAMA_8B) as loaded:
            self._run(loaded, [(1, 1)])
            return time.time(), weights_s

    def _measure_solo(self, shape: Shape, quantization: Quantization) -> tuple[float, int]:
        """Tokens per second after the first, and the bytes of weights that each reads."""
        lengths = self._sizes.solo
        with self._load(shape, quantization) as loaded:
            runs = [self._run(loaded, [lengths]) for _ in range(self._sizes.num_repeats)]
            if self._show_profile:
                title = f"Width {shape['hidden_size']}, {loaded.backend.weight_format}, one stream"
                self._profile(title, loaded, [(lengths[0], self._sizes.trial_reply_tokens)])
        elapsed_s = statistics.median(last_s - first_s for first_s, last_s in runs)
        return (lengths[1] - 1) / elapsed_s, loaded.backend.bytes_read_per_token

    def _fit(self, shape: Shape) -> Shape:
        return shrink(shape) if self._sizes.is_tiny else shape

    @contextlib.contextmanager
    def _load(
        self, shape: Shape, quantization: Quantization = "none", cache_size: str | None = None
    ) -> Iterator[LoadedEngine]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self._fit(shape)))
            config = ModelConfig(
                model=folder,
                device="cuda",
                load_format="dummy",
                quantization=quantization,
                speculation="off",
                kv_cache_memory="4MiB" if self._sizes.is_tiny else cache_size,
            )
            with contextlib.closing(load_engine(config)) as loaded:
                yield loaded

    def _run(self, loaded: LoadedEngine, lengths: Sequence[Lengths]) -> tuple[float, float]:
        """Seconds to the first token and to the last. Prompts are new, so none is cached."""
        model, requests = loaded.model, []
        for num_in, num_out in lengths:
            prompt = TokenIds(self._random.choices(range(model.source.vocab_size), k=num_in))
            temperature = 0.6 if len(lengths) > 1 else 0
            params = SamplingParams(max_tokens=num_out, ignore_eos=True, temperature=temperature)
            requests.append(model.prepare(Request(prompt, params)))
        started_s = time.perf_counter()
        events = model.generate(requests).events()
        times_s = [time.perf_counter() for e in events if isinstance(e, Delta) for _ in e.tokens]
        assert len(times_s) == sum(num_out for _, num_out in lengths)
        return times_s[0] - started_s, times_s[-1] - started_s

    def _profile(self, title: str, loaded: LoadedEngine, lengths: Sequence[Lengths]) -> float:
        """Seconds that the GPU works. A run of its own, since the profiler slows the host."""
        profile = profile_kernels(lambda: self._run(loaded, lengths), self._device)
        if self._show_profile:
            self._show_profile(f"## {title}\n\n{profile.kernels}\n")
        return profile.busy_s
