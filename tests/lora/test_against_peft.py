"""Adapters that PEFT saved score text as they do in PEFT."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.adapters import ATTENTION, EVERY_MODULE, adapted_scores, save_adapter
from tests.support.checkpoints import make_tiny
from tests.support.gguf_files import CONVERTIBLE, write_gguf
from tests.support.scoring import TOKEN_IDS, our_scores, reference_scores
from tokenmill import LLM, LoRARequest
from tokenmill.backends.cpu._native import usable_kernel_sets

TEXT = TOKEN_IDS[:60]
STACKS = {"target_modules": ATTENTION, "target_parameters": ["gate_up_proj", "down_proj"]}
CASES = {
    "every matrix": ("llama", {}),
    "a few": ("qwen3", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
    "patterns": (
        "gemma2",
        {
            "use_rslora": True,
            "rank_pattern": {"0.self_attn.k_proj": 33, "k_proj": 1, r"^model\..*gate_proj": 16},
            "alpha_pattern": {"_proj": 99, "down_proj": 2.5},
        },
    ),
    "fused": ("phi3", {}),
    "transposed": ("gpt2", {}),
    "embeddings and head": ("gemma2", {"target_modules": ["embed_tokens", "lm_head"], "r": 19}),
    "only the tied head": ("llama-biased-tied", {"target_modules": ["lm_head", "gate_proj"]}),
    "experts and routers": ("glm4_moe", {}),
    "renamed experts": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "delta nets": ("qwen3_5_text", {}),
    "short convolutions": ("lfm2", {}),
    "stacks": ("qwen3_moe", STACKS),
    "one stack": ("qwen3_moe", STACKS | {"target_parameters": ["experts.down_proj"]}),
}


def load(folder, **settings):
    return LLM(folder, **{"threads": 1, "enable_lora": True, "max_model_len": 64} | settings)


@pytest.mark.parametrize(("name", "options"), CASES.values(), ids=CASES)
def test_scores(tiny, tmp_path, name, options):
    expected = save_adapter(name, tmp_path, TEXT, **options)
    with load(tiny(name), dtype="float32") as llm:
        assert np.abs(our_scores(llm, TEXT) - expected).max() > 0.05
        scores = adapted_scores(llm, TEXT, LoRARequest("a", 1, tmp_path))
    assert np.abs(scores - expected).max() < 2e-4
    on_reference = reference_scores(tiny(name), TEXT, context=64, adapter=tmp_path)
    assert np.abs(on_reference - expected).max() < 2e-4


@pytest.mark.parametrize("name", ["llama-biased-tied", "qwen3_5_text"])
def test_over_a_gguf_file_whose_rows_are_reordered(tmp_path, name):
    make_tiny(name, **CONVERTIBLE[name]).save_pretrained(tmp_path)
    expected = save_adapter(name, tmp_path / "adapter", TEXT, sizes=CONVERTIBLE[name])
    with load(write_gguf(tmp_path, tmp_path / "model.gguf"), dtype="float32") as llm:
        scores = adapted_scores(llm, TEXT, LoRARequest("a", 1, tmp_path / "adapter"))
    assert np.abs(scores - expected).max() < 2e-4


def test_experts_that_were_modules_when_the_adapter_was_trained(tiny, tmp_path):
    """As before transformers stacked them: each has its own factors, for w1, w3 and w2."""
    expected = save_adapter("mixtral", tmp_path, TEXT, **STACKS)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    for key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
        downs, ups = tensors.pop(key), tensors.pop(key.replace("lora_A", "lora_B"))
        names = ["w1", "w3"] if "base_layer" in key else ["w2"]
        for expert, down in enumerate(np.split(downs, 5)):
            for name, up in zip(names, np.split(ups[:, expert::5], len(names)), strict=True):
                module = f"{key.partition('.mlp.')[0]}.block_sparse_moe.experts.{expert}.{name}"
                tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up.copy()}
    save_file(tensors, path)
    with load(tiny("mixtral"), dtype="float32") as llm:
        scores = adapted_scores(llm, TEXT, LoRARequest("a", 1, tmp_path))
    assert np.abs(scores - expected).max() < 2e-4


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_adapter("llama", folder, TEXT, target_modules=EVERY_MODULE, r=21)


@pytest.mark.parametrize(
    ("settings", "most_error"),
    [
        *(({"kernels": name, "dtype": "float16"}, 0.002) for name in usable_kernel_sets()),
        ({"dtype": "bfloat16"}, 0.02),
        ({"quantization": "int8"}, 0.04),
        ({"quantization": "int4"}, 0.3),
    ],
    ids=str,
)
def test_kernel_sets_and_smaller_formats(tiny, everything, settings, most_error):
    folder, expected = everything
    with load(tiny("llama"), **settings) as llm:
        errors = adapted_scores(llm, TEXT, LoRARequest("a", 1, folder)) - expected
        assert np.median(np.abs(errors)) < most_error
        assert np.median(np.abs(our_scores(llm, TEXT) - expected)) > most_error
