"""Compiles kernels for a GPU that is not there. TRITON_INTERPRET must be unset.

Tensors are on torch's meta device, which has no values. So a pass that reads one on the host, or
hands a kernel host memory, fails here as it would while a graph is recorded.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.support.cuda import load
from tokenmill import SamplingParams
from tokenmill.backends.cuda.device import HostDevice
from tokenmill.backends.cuda.kernels import common, tuning
from tokenmill.backends.cuda.kernels.attention import attend
from tokenmill.backends.cuda.kernels.cache import LayerStep
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.backends.cuda.kernels.packed import self_attend
from tokenmill.backends.cuda.kernels.rowwise import look_up
from tokenmill.models.ops import AttentionConfig
from tokenmill.models.packed_ops import SelfAttentionConfig

# The most that one program may use, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
META = torch.device("meta")


@dataclass(frozen=True)
class Variant:
    name: str
    options: dict


@dataclass(frozen=True, repr=False)
class Compiled(Variant):
    shared_bytes: int
    spilled_bytes: int
    gpu_ir: str
    ptx: str


class MetaDevice(HostDevice):
    def __init__(self):
        self.device, self.name = META, "no GPU"

    def memory_bytes(self):
        return 2**36, 2**36

    def peak_bytes(self, work):
        work()
        return 0

    def download(self, words):
        return lambda: np.zeros(words.shape, np.int32)


@contextlib.contextmanager
def compiling_for(capability, options, is_dry=False):
    """Yields the variants that are launched. `options` are tuning options.

    A dry run only tells the variants apart, as Triton's cache does, which takes no time.
    """
    properties = {"max_shared_mem": SHARED_BYTES[capability], "multiprocessor_count": 132}
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    common.gpu_limits.cache_clear()
    variants, run = {}, JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **constants):
        for tensor in filter(torch.is_tensor, arguments):
            assert tensor.device == META and tensor.is_contiguous()
        *_, bind = kernel.device_caches[capability]
        if (key := (kernel.__name__, repr(bind(*arguments, **constants)[1:]))) in variants:
            return
        if is_dry:
            variants[key] = Variant(kernel.__name__, constants)
        else:
            compiled = run(kernel, *arguments, grid=grid, warmup=True, **constants)
            variants[key] = _describe(compiled, constants)

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.dict(os.environ, {tuning.VARIABLE: options}),
    ):
        yield variants


def _describe(compiled, options):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        spilled = re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1]
    listings = compiled.asm["ttgir"], compiled.asm["ptx"]
    return Compiled(compiled.name, options, compiled.metadata.shared, int(spilled), *listings)


def compile_tile(capability, format, dtype, tile, options="", is_qkv=False):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    config = AttentionConfig(num_heads=16, num_kv_heads=8, head_size=128, scale=1)
    angles, words = empty(tile.rows, 128, dtype=torch.float32), empty(64, dtype=torch.int32)
    layer = (
        LayerStep(config, angles, False, words, words, words, empty(1, 2**15)) if is_qkv else None
    )
    with compiling_for(capability, options) as variants:
        packed = PackedMatrices.allocate(format, (1, 4096, 4096), META)
        matmul(empty(tile.rows, 4096), packed, layer=layer, tile=tile)
    (compiled,) = variants.values()
    return compiled


def compile_look_up(capability, format):
    with compiling_for(capability, "") as variants:
        ids = torch.empty(1, dtype=torch.int32, device=META)
        look_up(PackedMatrices.allocate(format, (1, 4096, 4096), META), ids)
    (compiled,) = variants.values()
    return compiled


def compile_attention(capability, head_size, dtype):
    """With a cache, for decode and for prefill, and then without one."""
    empty = functools.partial(torch.empty, dtype=dtype, device=META)
    sizes = {"num_heads": 4, "num_kv_heads": 1, "head_size": head_size, "scale": 1}
    words, pages = empty(1, 64, dtype=torch.int32), empty(1, 32 * head_size)
    step = LayerStep(AttentionConfig(**sizes), None, False, words, words, words, pages)
    with compiling_for(capability, "") as variants:
        for num_rows in (1, 64):
            attend(empty(num_rows, 4, head_size), step, words, None)
        self_attend(empty(1, 6 * head_size), words, SelfAttentionConfig(**sizes), None)
    return list(variants.values())


def compile_checkpoint(capability, folder, settings, serve, options="", is_dry=False):
    """The variants that loading compiles, and those that `serve(llm)` adds. Weights are dummies."""
    with (
        compiling_for(capability, options, is_dry) as variants,
        mock.patch("tokenmill.loader.load.check_gpus"),
        mock.patch("tokenmill.backends.cuda.backend.open_device", lambda index: MetaDevice()),
        mock.patch("tokenmill.backends.cuda.weights.DeviceWeights._fill"),
        load(folder, **{"load_format": "dummy", "kv_cache_memory": "1GiB"} | settings) as llm,
    ):
        num_loaded = len(variants)
        serve(llm)
    compiled = list(variants.values())
    return compiled[:num_loaded], compiled[num_loaded:]


def compile_model(capability, config, settings, options="", is_dry=False):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return compile_checkpoint(capability, folder, settings, serve_tokens, options, is_dry)


def serve_tokens(llm):
    for size in (1, 2, 3, 16, 17, 33, 100, 300):
        kinds = [
            SamplingParams(max_tokens=2, temperature=0, prompt_logprobs=0),
            SamplingParams(max_tokens=3, n=min(size, 33), logit_bias={1: 1}),
            SamplingParams(max_tokens=2, logprobs=size % 20, repetition_penalty=2),
        ]
        llm.generate([[size % 200] * size] * len(kinds), kinds)


def serve_images(llm):
    from tests.support.vision import CHAT

    llm.chat(CHAT, SamplingParams(max_tokens=2))


def serve_texts(llm):
    """Five of the longest make a step that runs over its budget of 2,048 tokens."""
    for count, length in [(1, 1), (3, 17), (40, 9), (5, 490)]:
        llm.embed(["a " * length] * count, use_tqdm=False)
