"""A GPU that fails while it serves. The errors are injected, with torch's and Triton's words."""

import json
from contextlib import closing

import pytest
import torch

from benchmarks.gpu.shapes import LLAMA_1B, shrink
from tests.support.cuda import SETTINGS, load
from tests.support.encoders import save_encoder
from tokenmill import LoadError, SamplingParams
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.model_runner import ModelRunner
from tokenmill.backends.cuda.packed_runner import PackedRunner
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError
from tokenmill.loader.load import load_engine

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(shrink(LLAMA_1B)))
    return tmp_path


def fail_from_second_call(monkeypatch, method, error):
    """As after a CUDA error, releasing memory then fails too."""

    def fail(*_):
        monkeypatch.setattr(Device, "release_memory", fail)
        raise error

    def succeed(*arguments):
        monkeypatch.setattr(ModelRunner, method, fail)
        return original(*arguments)

    original = getattr(ModelRunner, method)
    monkeypatch.setattr(ModelRunner, method, succeed)


@pytest.mark.parametrize(
    ("method", "error", "message"),
    [
        ("forward", RuntimeError("Triton Error [CUDA]: launch failure"), r"failed \(Triton Error"),
        ("sample", torch.OutOfMemoryError(), "ran out of memory.* lower --gpu-memory-utilization"),
        ("read", torch.AcceleratorError(f"{ILLEGAL_ACCESS}\nMore."), r"encountered\), .* Restart"),
    ],
)
def test_running_waiting_and_later_requests_all_fail(folder, monkeypatch, method, error, message):
    params = SamplingParams(max_tokens=50, ignore_eos=True)
    with load(folder, load_format="dummy", max_num_seqs=1) as llm:
        fail_from_second_call(monkeypatch, method, error)
        for stream in [llm.stream([1, 2], params) for _ in range(2)]:
            with pytest.raises(EngineStoppedError, match=message):
                list(stream)
        with pytest.raises(EngineStoppedError, match=message):
            llm.generate([[1, 2]], params)


def test_health_turns_503(folder, monkeypatch):
    servers = pytest.importorskip("tests.support.servers")
    config = ModelConfig(model=str(folder), load_format="dummy", **SETTINGS)
    with closing(load_engine(config)) as loaded, servers.serve_in_thread(loaded.model) as server:
        assert server.get("/health").status_code == 200
        fail_from_second_call(monkeypatch, "read", torch.AcceleratorError(ILLEGAL_ACCESS))
        response = server.post("/v1/completions", prompt=[1, 2], max_tokens=9, ignore_eos=True)
        assert response.status_code == 503 and ILLEGAL_ACCESS in response.text
        assert server.get("/health").status_code == 503


def test_an_embedder_fails_in_the_same_way(tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    save_encoder("bert", tmp_path)
    with load(tmp_path) as llm:
        monkeypatch.setattr(PackedRunner, "encode", fail)
        for _ in range(2):
            with pytest.raises(EngineStoppedError, match="The GPU ran out of memory"):
                llm.embed(["a", "b"])
        assert not llm._executor.model.source.is_healthy


def test_a_cuda_error_while_loading_is_a_load_error(folder, monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError(ILLEGAL_ACCESS)

    monkeypatch.setattr(ModelRunner, "allocate_cache", fail)
    with pytest.raises(LoadError, match=rf"The GPU failed \({ILLEGAL_ACCESS}\)"):
        load(folder, load_format="dummy")
