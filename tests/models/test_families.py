"""Every family scores as transformers does, and would not without any one of its options."""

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
from tests.support.scoring import TOKEN_IDS, oracle_scores, score_errors
from tests.support.tiny_configs import FAMILIES, TINY
from tokenmill import LLM, TokenmillError
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load_engine
from tokenmill.models import families
from tokenmill.models.families import describe
from tokenmill.models.spec import Rope


@pytest.fixture(scope="module")
def expected(tiny):
    return functools.cache(lambda name: oracle_scores(tiny(name), TOKEN_IDS))


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def test_no_family_goes_untested():
    assert FAMILIES.keys() | LAYOUTS.keys() == families.FAMILIES.keys()


@pytest.mark.parametrize("name", TINY)
def test_scores(tiny, expected, name):
    assert score_errors(expected(name), tiny(name), dtype="float32").max() < 0.001
    assert np.median(score_errors(expected(name), tiny(name))) < 0.03
    assert np.median(score_errors(expected(name), tiny(name), quantization="int8")) < 0.05


def resets(part, **others):
    """`part` with one field changed at a time: to its default, or to its value in `others`."""
    defaults = {field.name: field.default for field in dataclasses.fields(part)} | others
    for name, value in defaults.items():
        if value is not dataclasses.MISSING and getattr(part, name) != value:
            yield name, replace(part, **{name: value})


def switched_off(spec):
    """Every way of taking one option away that leaves the tensors' shapes as they are."""
    biases = dict.fromkeys(["has_qkv_bias", "has_attention_output_bias", "has_mlp_bias"], False)
    shapes = {name: getattr(spec, name) for name in ("mixture", "embedding_size")}
    yield from resets(spec, activation="silu", **biases, **shapes)

    for name in ("head_norms", "attention_output_norm", "mlp_output_norm", "position_embeddings"):
        if getattr(spec.names, name):
            yield name, spec.with_names(**{name: None})

    for own in set(spec.attention):
        layers = [layer for layer, other in enumerate(spec.attention) if other == own]
        variants = list(resets(own, scale=own.head_size**-0.5))
        variants += [(n, replace(own, rope=rope)) for n, rope in resets(own.rope or Rope(()))]
        if own.window:
            variants.append(("a window one longer", replace(own, window=own.window + 1)))
        for other in set(spec.attention):
            if other.rope != own.rope:
                variants.append(("another layer's rope", replace(own, rope=other.rope)))
        for name, attention in variants:
            yield name, spec.with_attention(layers, **vars(attention))

    if mixture := spec.mixture:
        routing = mixture.routing
        flipped = {"is_normalized": not routing.is_normalized, "num_chosen": routing.num_chosen - 1}
        for name, variant in resets(routing, **flipped, num_chosen_groups=routing.num_groups):
            yield name, replace(spec, mixture=replace(mixture, routing=variant))
        for name, variant in resets(mixture, shared_size=mixture.shared_size):
            yield name, replace(spec, mixture=variant)


@pytest.mark.parametrize("name", [*FAMILIES, "opt-350m"])
def test_the_scores_need_every_option(tiny, expected, name, monkeypatch):
    config = read_config(tiny(name))
    spec = describe(config)
    variants = list(switched_off(spec))
    assert variants
    for option, variant in variants:
        if option == "position_offset":  # the table keeps its size
            variant = replace(variant, max_positions=spec.max_positions + spec.position_offset)
        variant = variant.with_names(ignored=("*",))
        monkeypatch.setitem(families.FAMILIES, config["model_type"], lambda _, own=variant: own)
        assert score_errors(expected(name), tiny(name), dtype="float32").max() > 0.01, option


@pytest.mark.parametrize("model_type", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    written = transformers.AutoConfig.for_model(model_type).to_dict()
    assert describe({"model_type": model_type}) == describe(written)


@pytest.mark.parametrize(
    "name", ["gemma2", "gemma3_text", "qwen2", "smollm3", "qwen3_moe", "glm4_moe"]
)
def test_layer_patterns_are_the_same_spelled_out_or_not(tiny, name):
    assert describe({"vocab_size": 211} | TINY[name]) == describe(read_config(tiny(name)))


def test_a_null_turns_off_what_a_default_turns_on():
    assert describe({"model_type": "mistral"}).attention[0].window == 4096
    assert describe({"model_type": "mistral", "sliding_window": None}).attention[0].window is None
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
