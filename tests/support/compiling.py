"""Compiles kernels for a GPU that is not there. TRITON_INTERPRET must be unset.

Tensors are on torch's meta device, which has no values. So a pass that reads one on the host, or
hands a kernel host memory, fails here as it would while a graph is recorded.
"""

import contextlib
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
from tokenmill.backends.cuda.kernels.cache import LayerStep
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.models.ops import AttentionConfig

# The most that one program may use, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
META = torch.device("meta")


@dataclass(frozen=True)
class Compiled:
    name: str
    options: dict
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
def compiling_for(capability, options):
    """Yields the variants that are launched, by their hashes. `options` are tuning options."""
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
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **constants)
        if compiled.hash not in variants:
            variants[compiled.hash] = _describe(compiled, constants)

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


@contextlib.contextmanager
def _compiling_models(capability, options):
    with (
        compiling_for(capability, options) as variants,
        mock.patch("tokenmill.loader.load.check_gpus"),
        mock.patch("tokenmill.backends.cuda.backend.open_device", lambda index: MetaDevice()),
        mock.patch("tokenmill.backends.cuda.weights.DeviceWeights._fill"),
    ):
        yield variants


def compile_with_images(capability, folder):
    """As `compile_model`, for a checkpoint with a vision tower."""
    from tests.support.vision import CHAT

    settings = {"dtype": "bfloat16", "max_num_batched_tokens": 33}
    with _compiling_models(capability, "") as variants, load(folder, **settings) as llm:
        num_loaded = len(variants)
        llm.chat(CHAT, SamplingParams(max_tokens=2))
    compiled = list(variants.values())
    return compiled[:num_loaded], compiled[num_loaded:]


def compile_model(capability, config, settings, options):
    """The variants that loading compiles, and those that serving adds."""
    with (
        tempfile.TemporaryDirectory() as folder,
        _compiling_models(capability, options) as variants,
    ):
        Path(folder, "config.json").write_text(json.dumps(config))
        with load(folder, load_format="dummy", **settings | {"kv_cache_memory": "1GiB"}) as llm:
            num_loaded = len(variants)
            for size in (1, 2, 3, 16, 17, 33, 100, 300):
                kinds = [
                    SamplingParams(max_tokens=2, temperature=0, prompt_logprobs=0),
                    SamplingParams(max_tokens=3, n=min(size, 33), logit_bias={1: 1}),
                    SamplingParams(max_tokens=2, logprobs=size % 20, repetition_penalty=2),
                ]
                llm.generate([[size % 200] * size] * len(kinds), kinds)
    compiled = list(variants.values())
    return compiled[:num_loaded], compiled[num_loaded:]
