"""Published checkpoints, whose weights are not at hand: their configs, names and stored forms."""

import copy
import json
import math
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import VOCAB_SIZE, copy_with, make_tiny
from tests.support.gguf_files import write_gguf
from tests.support.published_configs import (
    DEEPSEEK_V3,
    GEMMA4_31B,
    GEMMA4_E2B,
    GPT_OSS_20B,
    GRANITE4_H_350M,
    LFM2_1_2B,
    NEMOTRON3_NANO,
    QWEN3_5_08B,
)
from tests.support.scoring import TOKEN_IDS, model_scores, reference_scores, score_errors
from tokenmill.backends.compiler import PagedAttention, compile_graphs
from tokenmill.backends.cpu.ops import CpuOps
from tokenmill.backends.formats import plan_formats
from tokenmill.backends.state_layout import StateLayout
from tokenmill.checkpoints import safetensors_file
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.tensors import Entry, RandomTensors
from tokenmill.core.config import ModelConfig
from tokenmill.models.families import describe


def bind(config, shapes, folder, monkeypatch):
    """To a checkpoint that has these tensors, none of which can be read."""
    entries = {
        name: Entry(tuple(shape), "U8", None, pytest.fail)
        if name.endswith(("_blocks", "_scales"))
        else Entry(tuple(shape), "bfloat16", pytest.fail)
        for name, shape in shapes.items()
    }
    monkeypatch.setattr(safetensors_file, "list_tensors", lambda path: entries)
    (folder / "config.json").write_text(json.dumps(config))
    spec = describe(config)
    tensors = Checkpoint(folder).open_tensors(spec.optional_prefix)
    return spec.bind(tensors), tensors


def shapes_in_transformers(config):
    with torch.device("meta"):
        own = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        state = transformers.AutoModelForCausalLM.from_config(own).state_dict()
    return {name: tensor.shape for name, tensor in state.items()}


@pytest.mark.parametrize("text", [GEMMA4_E2B, GEMMA4_31B], ids=["E2B", "31B"])
def test_gemma4(text, tmp_path, monkeypatch):
    stored = shapes_in_transformers(text)
    del stored["lm_head.weight"]
    shapes = {name.replace("model.", "model.language_model."): s for name, s in stored.items()}
    for name in ("vision_tower.std_bias", "audio_tower.output_proj.bias", "embed_vision.x.weight"):
        shapes[f"model.{name}"] = (1,)
    if text is GEMMA4_E2B:  # whose layers hold keys and values even where they share another's
        shapes["model.language_model.layers.34.self_attn.k_proj.weight"] = (512, 1536)
    model, _ = bind({"model_type": "gemma4", "text_config": text}, shapes, tmp_path, monkeypatch)
    assert len(model.caches) == text["num_hidden_layers"] - text.get("num_kv_shared_layers", 0)


def test_qwen3_5(tmp_path, monkeypatch):
    stored = shapes_in_transformers(QWEN3_5_08B)
    del stored["lm_head.weight"]
    shapes = {name.replace("model.", "model.language_model."): s for name, s in stored.items()}
    shapes |= {"model.visual.merger.norm.bias": (768,), "mtp.fc.weight": (1024, 2048)}
    config = {"model_type": "qwen3_5", "text_config": QWEN3_5_08B}
    model, _ = bind(config, shapes, tmp_path, monkeypatch)
    assert StateLayout.plan(model).num_values == 18 * (16 * 128 * 128 + 3 * 6144)


@pytest.mark.parametrize(
    ("config", "prefix", "num_attending"),
    [(LFM2_1_2B, "model.", 6), (GRANITE4_H_350M, "model.", 4), (NEMOTRON3_NANO, "backbone.", 6)],
    ids=["LFM2", "Granite 4", "Nemotron 3"],
)
def test_other_hybrids(config, prefix, num_attending, tmp_path, monkeypatch):
    shapes = {n.replace("model.", prefix): s for n, s in shapes_in_transformers(config).items()}
    if prefix == "model.":  # the head is tied
        del shapes["lm_head.weight"]
    model, _ = bind(config, shapes, tmp_path, monkeypatch)
    assert len(model.caches) == num_attending


def test_a_prompt_passes_only_the_layers_that_write_a_cache():
    model = describe(GEMMA4_E2B).bind(RandomTensors("bfloat16"))
    is_sampled = {}
    for op in compile_graphs(model, CpuOps, "cpu")["decode"].ops:
        is_sampled[op] = op.name == "sampled_rows" or any(map(is_sampled.get, op.inputs))
    attending = [own for op, own in is_sampled.items() if isinstance(op, PagedAttention)]
    assert attending == [False] * 15 + [True] * 20


def test_gpt_oss_20b(tmp_path, monkeypatch):
    shapes = shapes_in_transformers(GPT_OSS_20B | {"quantization_config": None})
    for name in [name for name in shapes if name.endswith("_proj")]:
        num_experts, depth, size = shapes.pop(name)
        shapes[f"{name}_scales"] = num_experts, size, depth // 32
        shapes[f"{name}_blocks"] = num_experts, size, depth // 32, 16
    sizes = [
        math.prod(s) * (1 if n.endswith(("blocks", "scales")) else 2) for n, s in shapes.items()
    ]
    assert (len(sizes), sum(sizes)) == (459, 13_761_264_768)  # as in its index

    model, tensors = bind(GPT_OSS_20B, shapes, tmp_path, monkeypatch)
    formats = plan_formats(model, tensors, ModelConfig(model=""))
    assert formats.dtype_name == "bfloat16" and formats.weight_bytes < 1.01 * sum(sizes)


def test_deepseek_v3_caches_only_the_latent():
    spec = describe(DEEPSEEK_V3 | {"num_hidden_layers": 2})
    caches = spec.bind(RandomTensors("float32")).caches
    assert [own.spec.values_per_token for own in caches] == [576, 576]
    assert spec.max_positions == 163_840


def rewrite_tensors(model, folder, change, **config):
    model.save_pretrained(folder / "plain")
    path = copy_with(folder / "plain", folder / "changed", **config) / "model.safetensors"
    tensors = safetensors.torch.load_file(folder / "plain" / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, path)
    return path.parent


def check_scores(model, folder):
    """Widened, the weights give the same scores. As stored, their inputs are rounded to 8 bits."""
    expected = model_scores(model, TOKEN_IDS)
    assert np.abs(reference_scores(folder) - expected).max() < 0.001
    assert np.median(score_errors(expected, folder)) < 0.03


def test_gpt_oss_in_mxfp4(tmp_path):
    model = make_tiny("gpt_oss", hidden_size=96, intermediate_size=32)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            num_experts, depth, size = tensors.pop(name).shape
            shape = num_experts, size, depth // 32
            # Large enough for gates and values to be clamped.
            scales = tensors[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()

    config = {"quantization_config": GPT_OSS_20B["quantization_config"]}
    check_scores(model, rewrite_tensors(model, tmp_path, quantize, **config))


@pytest.mark.parametrize(("name", "block"), [("deepseek_v3", [32, 32]), ("mistral3", None)])
def test_fp8(tmp_path, name, block):
    """DeepSeek has a scale for each block. Ministral has one for a matrix and one for its input."""
    model = make_tiny(name)
    for key, weight in model.named_parameters():
        if "proj" in key and not key.endswith("bias"):
            weight.data = (64 * weight).to(torch.float8_e4m3fn).float() / 64

    def quantize(tensors):
        for key in [key for key in tensors if re.search(r"model.layers.*proj.*weight", key)]:
            tensors[key] = (64 * tensors[key]).to(torch.float8_e4m3fn)
            shape = [-(-size // 32) for size in tensors[key].shape] if block else []
            tensors[f"{key}_scale_inv"] = torch.full(shape, 1 / 64)
            if not block:
                tensors[key.replace(".weight", ".activation_scale")] = torch.tensor(0.1)

    scheme = {"quant_method": "fp8", "weight_block_size": block}
    scheme["activation_scheme"] = "dynamic" if block else "static"
    check_scores(model, rewrite_tensors(model, tmp_path, quantize, quantization_config=scheme))


def test_the_per_layer_table_takes_no_memory_on_a_cpu():
    tensors = RandomTensors("bfloat16")
    model = describe(GEMMA4_E2B).bind(tensors)
    cpu, gpu = (
        plan_formats(model, tensors, ModelConfig(model="", device=d)) for d in ("cpu", "cuda")
    )
    assert gpu.weight_bytes - cpu.weight_bytes == 2 * 262_144 * 35 * 256


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_the_per_layer_table_is_read_as_it_is_stored(tmp_path, kind):
    """Its rows are a tile and a quarter wide."""
    changes = {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 128}
    make_tiny("gemma4_text", **changes).save_pretrained(tmp_path)
    path = write_gguf(
        tmp_path, tmp_path / "model.gguf", lambda name, _: kind if "layer_token" in name else "F32"
    )
    text = TOKEN_IDS[:100]
    assert score_errors(reference_scores(path, text), path, text, dtype="float32").max() < 0.001
