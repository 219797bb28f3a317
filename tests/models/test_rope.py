import json

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.checkpoints import copy_with
from tests.support.scoring import TOKEN_IDS, oracle_scores, score_errors
from tests.support.tiny_configs import first_attention
from tokenmill.models.families import describe

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
FACTORS = {"short_factor": [1.0 + i / 64 for i in range(64)], "long_factor": [*range(1, 65)]}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 512} | FACTORS


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"factor": None},
        YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"attention_factor": 1.5},
        LONGROPE,
        LONGROPE | {"factor": 9.0},
        LONGROPE | {"attention_factor": 1.5},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
)
def test_the_frequencies_and_magnitude_of_transformers(rope):
    config = transformers.LlamaConfig(rope_parameters=dict(rope))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=2048)
    ours = first_attention(config.to_dict()).rope
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=1e-6)
    assert ours.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize("name", ["llama3-rope", "linear-rope", "qwen3", "phi3", "glm"])
def test_the_older_spelling(tiny, name):
    config = json.loads((tiny(name) / "config.json").read_text())
    expected, rope = describe(config), config.pop("rope_parameters")
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type").replace("longrope", "su")
    assert describe(config | {"rope_scaling": rope}) == expected


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        *((name, {"rope_type": "default"}) for name in ("llama3-rope", "linear-rope")),
        ("qwen3", {"factor": 1, "attention_factor": 1 + 0.1 * np.log(4)}),
        ("phi3", {"long_factor": [1] * 6}),
        ("glm", {"partial_rotary_factor": 1}),
    ],
)
def test_the_scores_need_the_frequencies(tiny, tmp_path, name, plain):
    rope = json.loads((tiny(name) / "config.json").read_text())["rope_parameters"]
    copy_with(tiny(name), tmp_path, rope_parameters=rope | plain)
    expected = oracle_scores(tiny(name), TOKEN_IDS)
    assert score_errors(expected, tmp_path, dtype="float32").max() > 0.01


def test_the_older_spelling_of_gemma3(tiny):
    config = json.loads((tiny("gemma3_text") / "config.json").read_text())
    older = {"rope_parameters": None, "rope_theta": 9000, "rope_local_base_freq": 300}
    older["rope_scaling"] = {"rope_type": "linear", "factor": 8}
    assert describe(config | older) == describe(config)


def test_longrope_goes_by_the_served_context(tiny):
    folder, short_text = tiny("phi3"), TOKEN_IDS[:127]
    as_short = oracle_scores(folder, short_text)
    as_long = oracle_scores(folder, TOKEN_IDS[:200])[:126]
    assert np.median(np.abs(as_short - as_long)) > 0.01
    for context, expected in [(128, as_short), (129, as_long), (None, as_long)]:
        errors = score_errors(expected, folder, short_text, dtype="float32", max_model_len=context)
        assert errors.max() < 0.001


def test_yarn_lengthens_the_context(tiny, tmp_path):
    copy_with(tiny("qwen3"), tmp_path, max_position_embeddings=175)
    assert score_errors(oracle_scores(tmp_path, TOKEN_IDS), tmp_path, dtype="float32").max() < 0.001


def test_the_context_ends_where_dual_chunk_attention_would_begin():
    config = {"model_type": "qwen2", "max_position_embeddings": 1_010_000}
    chunks = {"chunk_size": 262_144, "local_size": 8192}
    assert describe(config | {"dual_chunk_attention_config": chunks}).max_positions == 262_144
