"""Every family scores as transformers does, and would not without any one of its options."""

import contextlib
import dataclasses
import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import transformers

from tests.support.checkpoints import copy_with, make_tiny
from tests.support.original_layouts import LAYOUTS
from tests.support.scoring import TOKEN_IDS, oracle_scores, reference_scores, score_errors
from tests.support.tiny_configs import FAMILIES, REPEATS, TINY, first_attention
from tokenmill import LLM, TokenmillError
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.loader.footprint import Footprint
from tokenmill.loader.load import load_engine
from tokenmill.models import families
from tokenmill.models.families import describe
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.decoder import Decoder, PositionEmbeddings
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.ops import RouterConfig


@pytest.fixture(scope="module")
def expected(tiny):
    return functools.cache(lambda name: oracle_scores(tiny(name), TOKEN_IDS))


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def test_no_family_goes_untested():
    assert FAMILIES.keys() | LAYOUTS.keys() == families.FAMILIES.keys()


@pytest.mark.parametrize("name", TINY)
def test_scores(tiny, expected, name):
    reference = reference_scores(tiny(name))
    assert np.abs(reference - expected(name)).max() < 0.0005
    assert score_errors(reference, tiny(name), dtype="float32").max() < 0.0005
    assert np.median(score_errors(expected(name), tiny(name))) < 0.03
    # A delta net has half again Llama's error in int8, and so has AVX2 that of other kernel sets.
    limit = 0.06 if name.startswith("qwen3_5") else 0.05
    assert np.median(score_errors(expected(name), tiny(name), quantization="int8")) < limit


@pytest.mark.parametrize("name", ["llama", "gemma4_text", "deepseek_v3", "qwen3_5_text", "gpt2"])
@pytest.mark.parametrize(
    "settings", [{}, {"dtype": "float32"}, {"kv_cache_dtype": "int8"}], ids=str
)
def test_a_page_takes_what_was_estimated(tiny, name, settings):
    config, checkpoint = ModelConfig(model=str(tiny(name)), **settings), Checkpoint(tiny(name))
    spec = describe(checkpoint.read_config())
    tensors = checkpoint.open_tensors(spec.optional_prefix)
    footprint = Footprint.estimate(spec.bind(tensors), tensors, config, spec.max_positions)
    with contextlib.closing(load_engine(config)) as loaded:
        assert footprint.page_bytes == loaded.backend.info.page_bytes


# Without these, the tensors would have other names or shapes.
LAYOUT_FIELDS = {"ignored", "head", "module", "is_gated", "is_transposed", "output_layers"}
LAYOUT_FIELDS |= {"is_packed", "projects", "router", "weight_name"}


def parts_of(part):
    """A spec's layers, norms, ropes and so on."""
    if dataclasses.is_dataclass(part):
        yield part
    if dataclasses.is_dataclass(part) or isinstance(part, tuple):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            yield from parts_of(inner)


def swap(part, old, new):
    if part == old:
        return new
    if dataclasses.is_dataclass(part):
        return replace(part, **{name: swap(own, old, new) for name, own in vars(part).items()})
    return tuple(swap(own, old, new) for own in part) if isinstance(part, tuple) else part


def changes_of(part, parts):
    """Every way of taking one option away that leaves the tensors' shapes as they are."""
    plain = {field.name: field.default for field in dataclasses.fields(part)}
    match part:
        case Decoder():
            kept = (own for own in part.input_layers if not isinstance(own, PositionEmbeddings))
            plain["input_layers"] = tuple(kept)
        case PositionEmbeddings() if plain.pop("offset") != part.offset:
            yield {"offset": 0, "max_positions": part.max_positions + part.offset}
        case Attention():
            plain["scale"] = part.head_size**-0.5
            alike = (own for own in parts if getattr(own, "head_size", None) == part.head_size)
            ropes = {other.rope for other in alike} - {part.rope}
            yield from ({"rope": rope} for rope in ropes)
            yield from [{"window": part.window + 1}] if part.window else []
        case Mlp():
            plain["activation"] = "silu"
        case RouterConfig():
            plain |= {"is_normalized": not part.is_normalized, "num_chosen": part.num_chosen - 1}
            plain["num_chosen_groups"] = part.num_groups
            if any(hasattr(own, "moe_norms") for own in parts):  # which undo any common factor
                del plain["is_normalized"]
    for name, value in plain.items():
        if name not in LAYOUT_FIELDS and value not in (dataclasses.MISSING, getattr(part, name)):
            yield {name: value}


@pytest.mark.parametrize("name", [*(name for name in FAMILIES if name not in REPEATS), "opt-350m"])
def test_the_scores_need_every_option(tiny, expected, name):
    spec = replace(describe(read_config(tiny(name))), mtp=None)  # which only drafts
    parts = list(dict.fromkeys(parts_of(spec)))
    changes = [(part, change) for part in parts for change in changes_of(part, parts)]
    assert changes
    for part, change in changes:
        variant = spec
        for own in parts:  # layers that share a cache must agree on its window
            if own is part or ("window" in change and getattr(own, "window", 0) == part.window):
                variant = swap(variant, own, replace(own, **change))
        variant = replace(variant, ignored=("*",))
        scores = reference_scores(tiny(name), TOKEN_IDS[:320], lambda _, own=variant: own)
        assert not np.abs(scores - expected(name)[:319]).max() <= 0.01, (type(part), change)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    # Granite 4's defaults have no attention at all.
    given = {"layer_types": ["mamba", "attention"] * 16} if model_type == "granitemoehybrid" else {}
    written = transformers.AutoConfig.for_model(model_type, **given).to_dict()
    assert describe({"model_type": model_type, **given}) == describe(written)


@pytest.mark.parametrize(
    "name", ["gemma2", "gemma3_text", "qwen2", "smollm3", "qwen3_moe", "glm4_moe"]
)
def test_layer_patterns_are_the_same_spelled_out_or_not(tiny, name):
    assert describe({"vocab_size": 211} | TINY[name]) == describe(read_config(tiny(name)))


def test_a_null_turns_off_what_a_default_turns_on():
    assert first_attention({"model_type": "mistral"}).window == 4096
    assert first_attention({"model_type": "mistral", "sliding_window": None}).window is None
    assert not describe({"model_type": "gemma2", "final_logit_softcapping": None}).logit_soft_cap


def test_mistral_with_layer_types(tiny, tmp_path):
    copy_with(tiny("mistral"), tmp_path, layer_types=["full_attention", "sliding_attention"])
    assert score_errors(oracle_scores(tmp_path, TOKEN_IDS), tmp_path, dtype="float32").max() < 0.001


@pytest.mark.parametrize("name", ["gemma3", "mixtral", "qwen3_moe", "glm4_moe"])
def test_tensors_as_transformers_keeps_them_in_memory(expected, tmp_path, name):
    """Experts are then stacked, and Gemma's tensors have other names."""
    make_tiny(name).save_pretrained(tmp_path, save_original_format=False)
    assert score_errors(expected(name), tmp_path).max() < 0.001


def change_tensors(source, target, change):
    path = copy_with(source, target) / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, path)
    return target


def test_the_layer_that_drafts_for_glm4_moe_is_left_out(tiny, expected, tmp_path):
    def add_layer(tensors):
        tensors["model.layers.3.enorm.weight"] = tensors["model.norm.weight"].clone()

    change_tensors(tiny("glm4_moe"), tmp_path, add_layer)
    assert score_errors(expected("glm4_moe"), tmp_path, dtype="float32").max() < 0.001


def test_tied_embeddings_stored_under_the_name_of_the_head(tiny, expected, tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    change_tensors(tiny("gemma2"), tmp_path, rename)
    assert score_errors(expected("gemma2"), tmp_path, dtype="float32").max() < 0.001


@pytest.mark.parametrize("name", ["mixtral", "glm4_moe"])
def test_experts_pass_the_scale_and_the_output_norm_of_their_residual(tiny, name, monkeypatch):
    """No family has both yet, so transformers' model is given them by a hook."""

    def add_hooks(oracle):
        for layer in oracle.model.layers:
            norm = layer.input_layernorm
            layer.mlp.register_forward_hook(lambda _, __, rows, norm=norm: 0.3 * norm(rows))

    spec = describe(read_config(tiny(name)))
    blocks = [(a, replace(b, output_norm=a.input_norm, scale=0.3)) for a, b in spec.blocks]
    monkeypatch.setitem(families.FAMILIES, name, lambda _: replace(spec, blocks=tuple(blocks)))
    expected = oracle_scores(tiny(name), TOKEN_IDS, add_hooks)
    assert np.abs(reference_scores(tiny(name)) - expected).max() < 0.001
    assert score_errors(expected, tiny(name), dtype="float32").max() < 0.001


def test_a_token_reads_only_its_chosen_experts(tiny, tmp_path):
    def bytes_read(num_chosen):
        copy_with(tiny("mixtral"), tmp_path, num_experts_per_tok=num_chosen)
        loaded = load_engine(ModelConfig(model=str(tmp_path), threads=1))
        loaded.model.close()
        return loaded.backend.bytes_read_per_token

    # Two layers of three matrices in 16 bits, with 78 padded to 128 and 133 to 192.
    assert bytes_read(3) - bytes_read(2) == 2 * 3 * 2 * 128 * 192


def test_a_router_weight_that_is_nan_is_never_served_as_a_number(tiny, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.gate.weight"][5, 0] = float("nan")

    with pytest.raises(TokenmillError, match="not numbers"):
        LLM(change_tensors(tiny("glm4_moe"), tmp_path, spoil)).generate([5, 6])
