"""Quantized safetensors, from end to end."""

import functools
import json

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.adapters import adapted_scores, save_adapter
from tests.support.checkpoints import copy_with
from tests.support.fake_hub import REPO
from tests.support.quantized_files import FORMATS, SIZES, compressed, round_to_fp4, save_quantized
from tests.support.scoring import our_scores, random_ids, reference_scores, score_errors
from tokenmill import LLM, LoadError, LoRARequest, SamplingParams
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.tensors import to_float32
from tokenmill.cli.inspection import inspect_model
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load_engine

TOKEN_IDS = random_ids(40)
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda format: save_quantized(tmp_path_factory.mktemp("q"), format))


def change_tensors(source, target, change):
    path = copy_with(source, target) / "model.safetensors"
    tensors = {name: own.clone() for name, own in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path)
    return target


@pytest.mark.parametrize("format", FORMATS)
def test_values_are_kept_and_run(saved, format):
    quantized, plain = saved(format)
    tensors = Checkpoint(quantized).open_tensors("")
    for name, values in safetensors.torch.load_file(plain / "model.safetensors").items():
        assert np.array_equal(to_float32(tensors.read(name, values.shape)), values.numpy()), name
    assert tensors.dtype_name_of(f"{DOWN}.weight") == FORMATS[format][2]

    expected = reference_scores(plain, TOKEN_IDS)
    assert score_errors(expected, quantized, TOKEN_IDS).mean() < 0.03
    assert score_errors(expected, quantized, TOKEN_IDS, dtype="float32").max() < 1e-4


@pytest.mark.parametrize("format", ["gptq-act-order", "fp8-block"])
def test_experts_are_right_and_exact(tmp_path, format):
    quantized, plain = save_quantized(
        tmp_path,
        format,
        "qwen3_moe",
        moe_intermediate_size=192,
        mlp_only_layers=[],
        decoder_sparse_step=1,
    )
    assert "layers.0.mlp.experts.0.up_proj.weight" in Checkpoint(quantized).open_tensors("model.")
    with LLM(quantized, threads=1) as llm:
        params = SamplingParams(max_tokens=8, seed=1, logprobs=0, ignore_eos=True)
        (choice,) = llm.generate([TOKEN_IDS], params)[0].outputs
        token_ids = TOKEN_IDS + list(choice.token_ids)
        scores = our_scores(llm, token_ids)
    pairs = zip(choice.token_ids, choice.logprobs, strict=True)
    assert [own[token_id].logprob for token_id, own in pairs] == scores[-8:].tolist()
    assert np.median(np.abs(scores - reference_scores(plain, token_ids))) < 0.03


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_hybrid_whose_small_matrices_stay_wide(tmp_path, family):
    sizes = {"num_hidden_layers": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    quantized, plain = save_quantized(tmp_path, "fp8-block", family, **sizes)
    assert score_errors(reference_scores(plain, TOKEN_IDS), quantized, TOKEN_IDS).mean() < 0.03


def test_an_adapter_over_modules_that_run_apart(saved, tmp_path):
    save_adapter("llama", tmp_path, sizes=SIZES)
    request, scores = LoRARequest("a", 1, tmp_path), []
    for folder in saved("gptq-act-order"):
        with LLM(folder, threads=1, enable_lora=True) as llm:
            scores.append(adapted_scores(llm, TOKEN_IDS, request))
            change = np.abs(scores[-1] - our_scores(llm, TOKEN_IDS)).mean()
    assert np.abs(scores[0] - scores[1]).mean() < 0.1 * change


def test_stacked_mxfp4_is_what_transformers_reads(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    scales = torch.randint(120, 128, (3 * 6, 2), dtype=torch.uint8, generator=generator)
    codes, _ = round_to_fp4(torch.randn(3 * 6, 64, generator=generator), torch.ones(3 * 6, 2) / 3)
    stack = {"blocks": codes.view(3, 6, 2, 16), "scales": scales.view(3, 6, 2)}
    named = {f"mlp.experts.down_proj_{suffix}": own for suffix, own in stack.items()}
    safetensors.torch.save_file(named, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "mxfp4"}}')
    tensors = Checkpoint(tmp_path).open_tensors("")
    for expert, values in enumerate(convert_moe_packed_tensors(*stack.values())):
        ours = tensors.read(f"mlp.experts.{expert}.down_proj.weight", (6, 64))
        assert np.array_equal(to_float32(ours), values.T.float().numpy())


@pytest.mark.parametrize(
    ("format", "file", "content"),
    [
        ("modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128}),
    ],
)
def test_an_older_checkpoint_on_the_hub(saved, hub, tmp_path, format, file, content):
    folder = copy_with(saved(format)[0], tmp_path / "older", quantization_config=None)
    hub.publish(folder, **{file: json.dumps(content).encode()})
    config = ModelConfig(model=REPO, download_dir=str(tmp_path / "cache"), threads=1)
    promised = inspect_model(config).conversions
    assert "model.safetensors" not in dict(hub.downloads)
    assert f"of {FORMATS[format][2]} keeps its values" in promised[0]
    loaded = load_engine(config)
    loaded.close()
    assert loaded.backend.weight_format == FORMATS[format][2]
    assert inspect_model(config).conversions[0] == promised[0]


@pytest.mark.parametrize("format", FORMATS)
def test_random_weights_take_the_configured_type(saved, format):
    loaded = load_engine(ModelConfig(model=str(saved(format)[0]), load_format="dummy", threads=1))
    loaded.close()
    assert loaded.backend.weight_format.split("-")[:2] == FORMATS[format][2].split("-")[:2]
    with LLM(saved(format)[0], load_format="dummy", threads=1) as llm:
        assert np.isfinite(our_scores(llm, TOKEN_IDS)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'. .* supports: fp8, "),
        ({"quant_method": "awq", "version": "gemv"}, "by awq with version = 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "by gptq with bits = 3. .* supports: 4, 8"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"x": {"bits": 2}}}, "bits = 2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 24}, "group_size = 24"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "weight_block_size = 128"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        (compressed(num_bits=2), "num_bits = 2"),
        (compressed(num_bits=4) | {"transform_config": {"u": 1}}, "transform_config"),
        (compressed(num_bits=4) | {"sparsity_config": {"format": "2:4"}}, "sparsity_config"),
        (compressed(num_bits=4) | {"format": "marlin-24"}, "'marlin-24'"),
        (compressed() | {"config_groups": ["all"]}, r"config_groups = \['all'\]"),
    ],
)
def test_another_format_is_refused_before_the_download(tiny, hub, tmp_path, settings, message):
    hub.publish(copy_with(tiny("llama"), tmp_path / "model", quantization_config=settings))
    with pytest.raises(LoadError, match=message):
        LLM(REPO, download_dir=str(tmp_path / "cache"))
    assert set(dict(hub.downloads)) == {"config.json"}


@pytest.mark.parametrize(
    ("format", "suffix", "damage", "message"),
    [
        ("awq", "qzeros", None, "down_proj lacks its qzeros"),
        ("awq", "scales", lambda own: own[1:].clone(), r"its scales the shape \(2, 128\)"),
        ("gptq", "qweight", lambda own: own.float(), "has its qweight in float32"),
        ("gptq", "bias", lambda own: own + 1, "down_proj.bias that the model has no use for"),
        ("gptq-act-order", "g_idx", lambda own: own * 0, "uneven groups"),
        ("w4a16", "weight_shape", lambda own: own * 3, "neither 4 nor 8 bits"),
        ("fp8-block", "weight_scale_inv", lambda own: own.repeat(3, 1), "its scales the shape"),
        ("fp8", "weight", lambda own: (own.float() / 0).to(own.dtype), "holds a NaN"),
    ],
)
def test_a_damaged_module_is_named(saved, tmp_path, format, suffix, damage, message):
    def change(tensors):
        own = tensors.pop(f"{DOWN}.{suffix}")
        tensors |= {f"{DOWN}.{suffix}": damage(own)} if damage else {}

    with pytest.raises(LoadError, match=message):
        LLM(change_tensors(saved(format)[0], tmp_path, change), threads=1)
