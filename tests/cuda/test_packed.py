"""Graphs over whole sequences."""

import pytest

from tests.support.cuda import IS_INTERPRETED, cases, load, needs_gpus
from tests.support.encoders import TEXTS, run_oracle, save_encoder
from tests.support.packed_graphs import check_packed_graphs, packed_config
from tokenmill.backends.cuda import backend
from tokenmill.backends.reference.backend import ReferenceBackend


def test_every_option(monkeypatch):
    if IS_INTERPRETED:  # so that it warms up, as on a GPU
        from tests.support.recording import RecordingDevice

        monkeypatch.setattr(backend, "open_device", lambda index: RecordingDevice())
    config = packed_config(device="cuda")
    check_packed_graphs(backend.CudaBackend(config), ReferenceBackend(config), [1, 83, 17])


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    cases(
        [("roberta", {"dtype": "bfloat16"}, 0.05)],
        [
            ("qwen3", {}, 3e-5),
            ("mpnet", {"tensor_parallel_size": 3}, 3e-5),
            ("bert", {"quantization": "int8"}, 0.1),
        ],
    ),
)
def test_a_reranker(name, settings, tolerance, tmp_path):
    needs_gpus(settings.get("tensor_parallel_size", 1))
    oracle = save_encoder(name, tmp_path, "AutoModelForSequenceClassification", num_labels=1)
    with load(tmp_path, **settings) as llm:
        scores = llm.rerank("Why?", TEXTS[1:3], activation="none")
        assert llm.rerank("Why?", TEXTS[2], activation="none") == scores[1]
    expected = [run_oracle(oracle, "Why?", text)[0] for text in TEXTS[1:3]]
    assert scores == pytest.approx(expected, abs=tolerance)
