"""An adapter that cannot be applied as PEFT would is refused by name, and harms nothing."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.adapters import adapted_scores
from tests.support.checkpoints import copy_with
from tests.support.fake_hub import REPO
from tests.support.scoring import random_ids
from tokenmill import LLM, InvalidRequestError, LoadError, LoRARequest

TEXT = random_ids(9)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
DOWN, UP = f"{QUERIES}.lora_A.weight", f"{QUERIES}.lora_B.weight"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture(scope="module")
def refusal_of(tiny, adapters):
    with LLM(tiny("llama"), enable_lora=True, max_lora_rank=32, threads=1) as llm:
        expected = adapted_scores(llm, TEXT, adapters[0])

        def refusal_of(folder):
            """It comes in the place of a sound one, which stays."""
            with pytest.raises(InvalidRequestError) as refusal:
                adapted_scores(llm, TEXT, LoRARequest("bad", adapters[0].lora_int_id, folder))
            assert (adapted_scores(llm, TEXT, adapters[0]) == expected).all()
            return str(refusal.value)

        yield refusal_of


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "has use_dora = True"),
        ({"peft_type": "IA3"}, "has peft_type = 'IA3'"),
        ({"bias": "all"}, "has bias = 'all'"),
        ({"modules_to_save": ["lm_head"]}, "has modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, "has init_lora_weights"),
        ({"alora_invocation_tokens": [1]}, "has alora_invocation_tokens"),
        ({"r": 64}, "has rank 64, and --max-lora-rank is 32"),
        ({"r": 20}, "the shapes"),
        ({"r": "21"}, "r and rank_pattern must be whole numbers"),
        ({"rank_pattern": {"(": 4}}, "regular expressions"),
        ({"rank_pattern": {"(?i)q_proj": 4}}, "regular expressions"),
        ({"alpha_pattern": ["q_proj"]}, "regular expressions"),
        ({"lora_alpha": float("nan")}, "must be numbers"),
    ],
    ids=str,
)
def test_options(refusal_of, adapters, tmp_path, changes, message):
    assert message in refusal_of(copy_with(adapters[0].lora_path, tmp_path, CONFIG, **changes))


DAMAGES = {
    "has only lora_A for model.layers.0": lambda t: t.pop(UP),
    "not finite numbers": lambda t: t[DOWN].fill(np.inf),
    "q_proj the shapes": lambda t: t.update({UP: t[UP][:-1]}),
    "not as floats": lambda t: t.update({UP: t[UP].astype(np.int32)}),
    "changes model.layers.9": lambda t: t.update(
        {k.replace(".0.", ".9."): t[k] for k in (DOWN, UP)}
    ),
    "under two names": lambda t: t.update(
        {k.replace("l.model.", "l.", 1): t[k] for k in (DOWN, UP)}
    ),
    "lora_magnitude_vector that is no": lambda t: t.update({"lora_magnitude_vector": t[UP]}),
    "replaces the weights of": lambda t: t.update({TABLE: t[TABLE] + 1}),
    r"the shape (212, 75)": lambda t: t.update({TABLE: np.zeros((212, 75), np.float32)}),
    "has no LoRA tensors": lambda t: t.clear(),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_tensors(refusal_of, adapters, tmp_path, message):
    tensors = load_file(copy_with(adapters[0].lora_path, tmp_path, CONFIG) / WEIGHTS)
    DAMAGES[message](tensors)
    save_file(tensors, tmp_path / WEIGHTS)
    assert message in refusal_of(tmp_path)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_files(refusal_of, adapters, tmp_path, name):
    path = copy_with(adapters[0].lora_path, tmp_path, CONFIG) / name
    path.write_bytes(path.read_bytes()[:-9])
    assert f"Cannot read {path}" in refusal_of(tmp_path)
    path.unlink()
    assert f"has no {name}" in refusal_of(tmp_path)
    assert "There is no folder" in refusal_of(path)


@pytest.mark.parametrize("base", [None, "http://127.0.0.1:9/v1", 7])
def test_an_adapter_that_names_no_base_model(adapters, tmp_path, base):
    copy_with(adapters[0].lora_path, tmp_path, CONFIG, base_model_name_or_path=base)
    with pytest.raises(LoadError, match=r"names no base model.*--lora-modules"):
        LLM(tmp_path)


def test_no_weights_are_downloaded_for_a_refused_option(hub, tiny, adapters, tmp_path):
    hub.publish(tiny("llama"))
    hub.publish(copy_with(adapters[0].lora_path, tmp_path / "a", CONFIG, use_dora=True), "dora")
    commit = hub.publish(adapters[0].lora_path, "sound")
    settings = {"download_dir": tmp_path / "cache", "threads": 1}
    with pytest.raises(LoadError, match="use_dora"):
        LLM(REPO, lora_modules=[f"a={REPO}@dora"], **settings)
    assert hub.downloads == [(CONFIG, 0)]
    with pytest.raises(LoadError, match=f"{REPO}@COMMIT"):
        LLM(tiny("llama"), lora_modules=[f"a={REPO}@sound"], require_revision=True, **settings)

    with LLM(REPO, lora_modules=[f"a={REPO}@{commit}"], **settings) as llm:
        expected = adapted_scores(llm, TEXT, adapters[0])
        assert (adapted_scores(llm, TEXT, LoRARequest("a", 5)) == expected).all()
    with LLM(REPO, revision="sound", **settings) as llm:
        assert (adapted_scores(llm, TEXT, None) == expected).all()
