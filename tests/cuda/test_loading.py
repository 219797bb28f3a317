"""Choosing the device, sizing the cache, and starting with few packages."""

import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.gpu.shapes import LLAMA_8B
from tests.support.checkpoints import make_tiny
from tests.support.cuda import load
from tests.support.scoring import TOKEN_IDS, model_scores, our_scores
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
    loaded = load_engine(ModelConfig(model=str(tiny("llama")), threads=1))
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
    num_pages, backend = loaded.model.source.stats.num_pages, loaded.backend
    loaded.close()
    assert num_pages == (2**24 - backend.weight_bytes) // backend.info.page_bytes

    with pytest.raises(LoadError, match="Raise --gpu-memory-utilization or lower --max-model-len"):
        load(tiny("llama"), kv_cache_memory=None, gpu_memory_utilization=3e-4, max_model_len=700)
    with pytest.raises(LoadError, match=r"--kv-cache-memory is 1\.0 GiB, but only"):
        load(tiny("llama"), kv_cache_memory="1GiB")


def test_inspect_is_told_what_the_gpu_has_free(monkeypatch):
    config = ModelConfig(model="", device="cuda", gpu_memory_utilization=0.5)
    for free_bytes, expected in [(900, 500), (300, 300)]:
        pretend_memory(monkeypatch, free_bytes, 1000)
        assert availability.free_gpu_bytes(config) == expected


def test_closing_frees_the_weights_at_once(tiny):
    config = ModelConfig(model=str(tiny("llama")), device="cuda", kv_cache_memory="1MiB")
    loaded = load_engine(config)
    weights = weakref.ref(loaded.backend._runners._runner._weights)
    loaded.close()
    assert weights() is None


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
        matrices = loaded.backend._runners._runner._weights.matrices.values()
        loaded.close()
        return [packed.values.tolist() for packed in matrices]

    whole = read()
    monkeypatch.setattr("tokenmill.backends.cuda.weights._CHUNK_WEIGHTS", 2000)
    assert read() == whole


def test_routers_stay_in_float32(tmp_path):
    """The two best experts' weights differ by less than bfloat16 can tell."""
    model = make_tiny("qwen3_moe", num_hidden_layers=1)
    (router,) = (w for name, w in model.named_parameters() if name.endswith("mlp.gate.weight"))
    router.data[...] = router[0] * (1 + torch.arange(len(router))[:, None] / 2**14)
    model.save_pretrained(tmp_path)
    with load(tmp_path, dtype="bfloat16") as llm:
        errors = our_scores(llm, TOKEN_IDS[:8]) - model_scores(model, TOKEN_IDS[:8])
    assert np.abs(errors).max() < 0.05


def test_a_quantized_gguf_runs_as_stored(tmp_path, caplog):
    pytest.importorskip("gguf")
    from tests.support.gguf_files import write_gguf

    model = make_tiny(
        "llama",
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model.save_pretrained(tmp_path)
    write_gguf(tmp_path, tmp_path / "q.gguf", lambda _, w: "F32" if w.shape[-1] % 32 else "Q8_0")
    caplog.set_level("INFO", "tokenmill")
    with load(tmp_path / "q.gguf") as llm:
        errors = our_scores(llm, TOKEN_IDS[:8]) - model_scores(model, TOKEN_IDS[:8])
    assert np.abs(errors).max() < 0.1
    assert "of q8_0 keeps its values" in caplog.text and "widened" not in caplog.text
