"""Sliding windows: how layers are grouped, which pages are freed, and which stay for reuse."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scoring import random_ids
from tokenmill import LLM, SamplingParams
from tokenmill.backends.cache_layout import CacheLayout
from tokenmill.models.cache import CacheSpec, KvCache

NUM_LAYERS, WINDOW = 26, 512  # as in Gemma-3-1B, where every sixth layer sees the whole context
PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=1, ignore_eos=True)


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.sampled_from([None, 4, 9, 99])), min_size=1))
def test_each_layer_has_a_place_of_its_own_among_its_like(layers):
    caches = [
        KvCache(str(i), CacheSpec(heads, 8, window)) for i, (heads, window) in enumerate(layers)
    ]
    layout = CacheLayout.plan(caches, context=99)
    assert len(set(layout.places.values())) == len(caches)
    kinds = {(layout.places[c][0], c.spec.num_kv_heads) for c in caches}
    assert Counter(group for group, _ in kinds) == Counter(range(len(layout.windows)))
    for cache, (group, _) in layout.places.items():
        assert layout.windows[group] == (None if cache.spec.window == 99 else cache.spec.window)
    assert len(layout.windows) * layout.layers_per_page <= 1.125 * len(caches)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "vocab_size": 1000}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": WINDOW}
    config = {"model_type": "gemma3_text", "num_hidden_layers": NUM_LAYERS, **sizes, **heads}
    (folder / "config.json").write_text(json.dumps(config))
    return lambda **settings: LLM(folder, load_format="dummy", threads=1, **settings)


def test_a_long_chat_touches_under_a_third_of_the_memory_and_is_still_reused(load):
    with load(max_model_len=16_384) as llm:
        pool = llm._executor.model.source._core.cache.pool
        prompt = random_ids(16_000)
        (first,) = llm.generate([prompt], PARAMS)
        layers_per_page, page_tokens = 4, 16
        assert len(pool.ref_counts) * layers_per_page * page_tokens < 16_000 * NUM_LAYERS / 3

        next_turn = prompt + first.outputs[0].token_ids + random_ids(20, seed=1)
        new_question = prompt[:15_600] + random_ids(20, seed=2)
        new_chat = prompt[:800] + random_ids(20, seed=3)
        results = llm.generate([next_turn, new_question, new_chat], PARAMS)
        assert [result.num_cached_tokens for result in results] == [16_000, 15_600, 800]


def test_where_two_long_prompts_part_a_third_can_and_reuse_is_exact(load):
    prompts = [random_ids(1600) + random_ids(1100, seed=seed) for seed in (1, 2, 3)]
    with load(max_model_len=4096) as llm:
        results = [llm.generate([prompt], PARAMS)[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 1024, 1600]
    with load(max_model_len=4096, max_num_batched_tokens=4096) as llm:
        assert llm.generate([prompts[2]], PARAMS)[0].outputs == results[2].outputs
