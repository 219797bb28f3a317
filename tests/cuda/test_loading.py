"""Choosing the device, sizing the cache, and starting with few packages."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.shapes import LLAMA_8B
from tests.support.cuda import load
from tokenmill import LoadError
from tokenmill.backends.cuda import availability
from tokenmill.backends.cuda.device import open_device
from tokenmill.backends.cuda.weights import DeviceWeights
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load_engine

ROOT = Path(__file__).parents[2]


def pretend_memory(monkeypatch, free_bytes, total_bytes):
    monkeypatch.setattr(type(open_device(0)), "memory_bytes", lambda _: (free_bytes, total_bytes))


def test_auto_stays_on_the_cpu_and_says_why(tiny, monkeypatch, caplog):
    pytest.importorskip("tokenmill.backends.cpu._native")
    monkeypatch.setattr(availability, "_DRIVER_DEVICE", ROOT)
    loaded = load_engine(ModelConfig(model=str(tiny("llama"))))
    loaded.close()
    assert type(loaded.backend).__name__ == "CpuBackend"
    assert "has never run on a GPU" in caplog.text


@pytest.mark.parametrize(
    ("cuda", "capabilities", "message"),
    [
        (None, [], "built without CUDA"),
        ("13.0", [], "finds no GPU"),
        ("13.0", [(9, 0)], "number of visible GPUs is 1"),
        ("13.0", [(9, 0), (7, 5)], "GPU 1, T4, is older than Ampere"),
    ],
)
def test_unusable_gpus_are_explained(monkeypatch, cuda, capabilities, message):
    monkeypatch.setattr("tokenmill.backends.cuda.kernels.common.IS_INTERPRETED", False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "T4")
    with pytest.raises(LoadError, match=message):
        load("nothing/is-downloaded", tensor_parallel_size=2)


def test_weights_that_do_not_fit_say_what_would(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    pretend_memory(monkeypatch, 8 * 2**30, 8 * 2**30)
    cures = r"--quantization int4 \(4\.6 GiB\), or with --tensor-parallel-size 3 or more"
    with pytest.raises(LoadError, match=rf"need 15\.0 GiB .* would fit with {cures}"):
        load(tmp_path, load_format="dummy")


def test_the_cache_takes_what_the_weights_leave_of_the_share(tiny, monkeypatch):
    pretend_memory(monkeypatch, 2**30, 2**30)
    config = ModelConfig(model=str(tiny("llama")), device="cuda", gpu_memory_utilization=1 / 64)
    loaded = load_engine(config)
    loaded.close()
    backend = loaded.backend
    assert backend.num_pages == (2**24 - backend.weight_bytes) // backend.page_bytes

    with pytest.raises(LoadError, match="Raise --gpu-memory-utilization or lower --max-model-len"):
        load(tiny("llama"), kv_cache_memory=None, gpu_memory_utilization=3e-4, max_model_len=700)
    with pytest.raises(LoadError, match=r"--kv-cache-memory is 1\.0 GiB, but only"):
        load(tiny("llama"), kv_cache_memory="1GiB")


def test_closing_frees_the_weights_at_once(tiny):
    config = ModelConfig(model=str(tiny("llama")), device="cuda", kv_cache_memory="1MiB")
    loaded = load_engine(config)
    store = weakref.ref(loaded.backend._runners._runner._store)
    loaded.close()
    assert store() is None


def test_running_out_of_memory_names_the_cures(tiny, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(DeviceWeights, "load", fail)
    with pytest.raises(LoadError, match=r"ran out of memory .* Lower --kv-cache-memory"):
        load(tiny("llama"))


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_weights_are_the_same_in_small_chunks(tiny, monkeypatch, quantization):
    def read():
        settings = {"device": "cuda", "kv_cache_memory": "1MiB", "quantization": quantization}
        loaded = load_engine(ModelConfig(model=str(tiny("phi3")), **settings))
        matrices = loaded.backend._runners._runner._store.matrices.values()
        loaded.close()
        return [packed.values.tolist() for packed in matrices]

    whole = read()
    monkeypatch.setattr("tokenmill.backends.cuda.weights._CHUNK_WEIGHTS", 2000)
    assert read() == whole


def test_a_bare_checkout_generates_and_runs_the_benchmark(tmp_path):
    """Without the extension, and with none of our dependencies but those that the docs name."""
    unbuilt = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "src/tokenmill", tmp_path / "tokenmill", ignore=unbuilt)
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    absent = [
        "pydantic",
        "fastapi",
        "starlette",
        "uvicorn",
        "llguidance",
        "aiohttp",
        "typer",
        "transformers",
        "gguf",
    ]
    absent += ["tokenmill.backends.cpu._native", "httpx2", "huggingface_hub", "rich", "anyio"]
    script = f"""
import json, pathlib, sys
sys.modules.update(dict.fromkeys({absent}))
# An editable install's finder would come before this folder.
sys.meta_path = [own for own in sys.meta_path if "editable" not in repr(own).lower()]
import tokenmill
from benchmarks.gpu import shapes
from benchmarks.gpu.__main__ import main
assert pathlib.Path(tokenmill.__file__).is_relative_to(pathlib.Path.cwd())
pathlib.Path("config.json").write_text(json.dumps(shapes.shrink(shapes.QWEN3)))
llm = tokenmill.LLM(".", device="cuda", load_format="dummy", kv_cache_memory="1MiB")
print(len(llm.generate([[1, 2]], tokenmill.SamplingParams(max_tokens=1))[0].outputs[0].token_ids))
main(["--tiny"])
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("1\n")
    for workload in ("8B, bfloat16", "1B", "int8", "int4", "prefill", "requests", "busy", "Start"):
        assert any(workload in line for line in run.stdout.splitlines() if line.startswith("|"))
