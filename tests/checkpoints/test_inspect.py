import re

import pytest
import typer
from typer.testing import CliRunner

from tests.support.checkpoints import SMOLLM, copy_with, make_tiny, real_folder
from tests.support.fake_hub import REPO
from tests.support.gguf_files import write_gguf
from tests.support.vocabularies import ranks_file, train_ranks
from tokenmill import LoadError
from tokenmill.cli.inspect import inspect
from tokenmill.cli.settings import ModelCommand
from tokenmill.core.config import ModelConfig
from tokenmill.core.resources import format_bytes
from tokenmill.loader.load import load_engine


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command(cls=ModelCommand)(inspect)

    def run(*arguments):
        words = [*map(str, arguments), "--download-dir", f"{tmp_path}/cache"]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return re.sub(" +", " ", result.output)

    return run


def test_a_real_model_needs_what_loading_takes(run):
    folder = str(real_folder(SMOLLM))
    report = run(folder)
    assert "Runs: on the engine, as llama\n" in report and "Context: 8192 tokens\n" in report
    loaded = load_engine(ModelConfig(model=folder, threads=1))
    loaded.model.close()
    backend = loaded.backend
    total_bytes = backend.weight_bytes + 8192 // backend.info.page_tokens * backend.info.page_bytes
    sizes = re.search(r"as stored (\S+) MiB (\S+) MiB yes", report).groups()
    expected = [backend.weight_bytes / 2**20, total_bytes / 2**20]
    assert list(map(float, sizes)) == pytest.approx(expected, rel=0.01)  # pages are padded


def test_a_hub_model_is_judged_without_its_weights(run, hub, tiny, tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    folder = copy_with(tiny("llama"), tmp_path / "large", **sizes, max_position_embeddings=2**19)
    hub.publish(folder, **{"qwen.tiktoken": ranks_file(train_ranks())})
    monkeypatch.setattr("tokenmill.cli.inspection.available_memory_bytes", lambda: 5 * 2**30)
    report = run(REPO, "--chat-template", "qwen")
    assert "Chat format: qwen\nTool format: react\n" in report
    verdicts = re.findall(r"(as stored|int8|int4) .* GiB (.*)", report)
    assert verdicts == [("as stored", "no"), ("int8", "with a shorter context"), ("int4", "yes")]
    assert "model.safetensors" not in dict(hub.downloads)


def test_a_gguf_file_on_the_hub_is_judged_by_its_header(run, hub, tiny, tmp_path):
    path = write_gguf(tiny("llama3-rope"), tmp_path / "tiny-F32.gguf")
    hub.publish(tmp_path)
    on_hub, local = run(f"{REPO}:F32"), run(path)
    assert "Weights: tiny-F32.gguf" in on_hub and not (tmp_path / "cache").exists()
    assert on_hub.partition("\n\n")[2] == local.partition("\n\n")[2]


def test_a_gpu_is_judged_by_its_own_memory_and_formats(run, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    sizes |= {"num_attention_heads": 4}
    make_tiny("llama", **sizes, max_position_embeddings=16).save_pretrained(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "tiny.gguf", lambda name, values: "Q4_0")
    monkeypatch.setattr("tokenmill.cli.inspection.free_gpu_bytes", lambda config: 2**20)
    on_cpu, on_gpu = run(path), run(path, "--device", "cuda")
    for report in (on_cpu, on_gpu):
        assert "Conversion: 671.3 KiB of q4_0 keeps its values, in 671.3 KiB\n" in report
        assert re.search("as stored 671.3 KiB .* yes", report)
    assert "Free memory: 1.0 MiB of GPU memory\n" in on_gpu
    assert re.search("--dtype float16 2.3 MiB \\S+ MiB yes", on_cpu)
    assert re.search("--dtype float16 2.3 MiB \\S+ MiB no", on_gpu)


def test_a_window_shortens_the_cache(run, tiny, tmp_path):
    def total(**changes):
        copy_with(tiny("mistral"), tmp_path, max_position_embeddings=2**16, **changes)
        return re.search(r"as stored .* KiB (\S+ .iB) yes", run(tmp_path))[1]

    assert total(sliding_window=None) == "35.5 MiB"  # heads of 22 are padded to 32
    assert total(sliding_window=270).endswith("KiB")


def test_a_model_for_transformers_and_one_that_cannot_run(run, tiny, tmp_path):
    report = run(copy_with(tiny("llama"), tmp_path / "other", hidden_act="mish"))
    assert "Runs: through transformers" in report
    assert f"as stored {format_bytes(2 * make_tiny('llama').num_parameters())} unknown" in report
    misfit = copy_with(tiny("llama"), tmp_path / "misfit", num_hidden_layers=3)
    with pytest.raises(LoadError, match=r"lack the tensor layers\.2"):
        run(misfit)
