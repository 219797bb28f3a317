"""What the decoder lacks is refused by name, so that transformers can be tried instead."""

import hypothesis
import hypothesis.strategies as st
import pytest

from tests.support.checkpoints import copy_with
from tests.support.tiny_configs import TINY
from tokenmill import LLM, LoadError
from tokenmill.core.errors import UnsupportedModelError
from tokenmill.models.families import describe

CHATGLM = {"model_type": "chatglm", "multi_query_attention": True}


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("llama", "model_type", "bert"),
        ("llama", "hidden_act", "mish"),
        ("llama", "is_causal", False),
        ("llama", "rope_interleaved", True),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "per_layer_config", {"1": {"intermediate_size": 7}}),
        ("mistral", "layer_types", ["chunked_attention"] * 32),
        ("gemma2", "hidden_activation", "mish"),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 50),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "hidden_activation", "mish"),
        ("gpt_oss", "swiglu_limit", 10.0),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("nemotron_h", "mamba_hidden_act", "gelu"),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("lfm2", "sliding_window", 128),
        ("opt", "layer_norm_elementwise_affine", False),
        ("chatglm", "multi_query_attention", False),
        ("chatglm", "position_encoding_2d", True),
        ("chatglm", "pre_seq_len", 128),
        ("qwen", "visual", {"layers": 48}),
        ("xverse", "num_experts", 64),
    ],
)
def test_an_option_that_the_decoder_lacks(model_type, key, value):
    with pytest.raises(UnsupportedModelError, match=f"has {key} = .* Choose a model"):
        describe(CHATGLM | {"model_type": model_type, key: value})


def test_an_option_inside_a_section():
    with pytest.raises(UnsupportedModelError, match="has intermediate_size = 7"):
        describe(
            {"model_type": "gemma4_text", "per_layer_config": {"05": {"intermediate_size": 7}}}
        )
    with pytest.raises(UnsupportedModelError, match="has model_type = 'mistral4'"):
        describe({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}})


@pytest.mark.parametrize(
    ("model_type", "rope", "message"),
    [
        ("llama", {"type": "mrope"}, "'mrope'.*longrope, proportional, yarn"),
        ("qwen3", {"full_attention": {"rope_theta": 9}}, "without full_attention"),
        ("gemma3_text", {"rope_theta": 9}, "without rope_theta"),
    ],
)
def test_a_rope_that_the_family_lacks(model_type, rope, message):
    with pytest.raises(UnsupportedModelError, match=message):
        describe({"model_type": model_type, "rope_parameters": rope})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TINY["mixtral"] | {"num_experts_per_tok": 6}, "num_experts_per_tok is 6.* 1 to 5"),
        (TINY["glm4_moe"] | {"n_group": 5}, "n_group must divide"),
        (TINY["qwen2"] | {"layer_types": ["full_attention"]}, "layer_types .* list of 2"),
        (TINY["phi3"] | {"head_dim": 32}, "long_factor .* list of 12"),
        (TINY["gemma4_text"] | {"num_kv_shared_layers": 4}, "leave a layer of each type"),
        (TINY["llama"] | {"head_dim": 21}, "even head size"),
        (TINY["llama"] | {"num_hidden_layers": 10**9}, "num_hidden_layers .* 1 to 1024"),
    ],
)
def test_a_config_that_nothing_here_can_run(config, message):
    with pytest.raises(LoadError, match=message) as caught:
        describe(config)
    assert not isinstance(caught.value, UnsupportedModelError)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {"num_local_experts": 6}, r"gate.weight the shape \(5, 78\) instead of \(6"),
        ("qwen3_moe", {"mlp_only_layers": []}, "lack the tensor layers.1.mlp.gate.weight"),
        ("glm4_moe", {"use_qk_norm": False}, "_norm.weight that the model has no use for"),
        ("glm4", {"model_type": "glm"}, "post_.*_layernorm.weight that the model has no use for"),
    ],
)
def test_tensors_that_do_not_fit(tiny, tmp_path, name, changes, message):
    with pytest.raises(LoadError, match=message):
        LLM(copy_with(tiny(name), tmp_path, **changes))


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.data())
def test_any_value_of_any_key_is_taken_or_refused(data):
    config = data.draw(st.sampled_from(list(TINY.values())))
    odd = st.sampled_from([None, True, 0, 1, -1, 0.5, 1e30, 2**31 - 1, 10**400, "", [], [[]], {}])
    rope = config.get("rope_parameters")
    if rope and data.draw(st.booleans()):
        changes = {"rope_parameters": rope | {data.draw(st.sampled_from([*rope])): data.draw(odd)}}
    else:
        changes = {data.draw(st.sampled_from([*config])): data.draw(odd)}
    try:
        assert describe(config | changes).blocks
    except LoadError as error:
        assert "config.json" in str(error)
