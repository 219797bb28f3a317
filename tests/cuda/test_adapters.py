"""LoRA adapters through the whole backend, against PEFT."""

import numpy as np
import pytest

from tests.support.adapters import EVERY_MODULE, adapted_scores, save_adapter
from tests.support.checkpoints import make_tiny
from tests.support.cuda import RUNS_ALL_CASES, cases, load, needs_gpus
from tests.support.interpreter import SITE_SCRIPT
from tests.support.quantized_files import SIZES, save_quantized
from tests.support.scoring import TOKEN_IDS
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.backends.cuda.adapters import AdapterSlots, HostAdapter
from tokenmill.backends.cuda.kernels import tuning

pytest.importorskip("peft")

TEXT = TOKEN_IDS[: 70 if RUNS_ALL_CASES else 6]
SMALL = {"num_attention_heads": 4, "hidden_size": 28, "num_hidden_layers": 1}
SMALL |= {"intermediate_size": 31, "first_k_dense_replace": 0}


@pytest.mark.parametrize(
    ("name", "num_gpus", "options"),
    cases(
        [("glm4_moe", 1, "")],
        [("glm4_moe", 2, ""), ("llama-biased-tied", 2, ""), ("llama", 1, "fused_rope,split_k")],
    ),
)
def test_scores(tmp_path, monkeypatch, name, num_gpus, options):
    needs_gpus(num_gpus)
    make_tiny(name, **SMALL).save_pretrained(tmp_path)
    modules = [*EVERY_MODULE, *["gate"] * (name == "glm4_moe")]
    expected = save_adapter(name, tmp_path / "a", TEXT, sizes=SMALL, target_modules=modules)
    (tmp_path / "sitecustomize.py").write_text(SITE_SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(tuning.VARIABLE, options)
    with load(tmp_path, tensor_parallel_size=num_gpus, enable_lora=True, max_loras=2) as llm:
        scores = adapted_scores(llm, TEXT, LoRARequest("a", 1, tmp_path / "a"))
    assert np.abs(scores - expected).max() < 0.001


@pytest.mark.skipif(not RUNS_ALL_CASES, reason="slow under the interpreter")
def test_over_modules_that_run_apart(tmp_path):
    pytest.importorskip("tokenmill.backends.cpu._native")
    quantized, plain = save_quantized(tmp_path, "gptq-act-order")
    save_adapter("llama", tmp_path / "a", sizes=SIZES)
    request = LoRARequest("a", 1, tmp_path / "a")
    with (
        load(quantized, enable_lora=True, dtype="float16") as llm,
        LLM(plain, enable_lora=True, threads=1) as on_cpu,
    ):
        errors = adapted_scores(llm, TEXT, request) - adapted_scores(on_cpu, TEXT, request)
    assert np.abs(errors).max() < 0.02


@pytest.mark.parametrize("quantization", cases(["int8"], ["none", "int4"]))
def test_adapters_share_steps_and_slots_without_changing_a_bit(tmp_path, quantization):
    make_tiny("llama", **SMALL).save_pretrained(tmp_path)
    requests = [None]
    for seed, modules in enumerate([EVERY_MODULE, ["v_proj"], ["embed_tokens"]], 1):
        save_adapter("llama", tmp_path / str(seed), seed=seed, sizes=SMALL, target_modules=modules)
        requests.append(LoRARequest(str(seed), seed, tmp_path / str(seed)))
    params = SamplingParams(max_tokens=2, seed=1, logprobs=0, ignore_eos=True)

    def generate(llm, requests):
        outputs = llm.generate([TEXT] * len(requests), params, lora_request=requests)
        return [output.outputs[0].cumulative_logprob for output in outputs]

    with load(tmp_path, quantization=quantization) as llm:
        (base,) = generate(llm, [None])
    with load(tmp_path, quantization=quantization, enable_lora=True, max_loras=2) as llm:
        together = generate(llm, requests)
        assert together[0] == base and len(set(together)) == 4
        for index in cases([1], [2, 3]):
            assert generate(llm, [requests[index]]) == [together[index]]


def test_the_least_recently_used_slot_is_taken():
    slots, (a, b, c) = AdapterSlots(2), (HostAdapter(key, key) for key in (b"a", b"b", b"c"))
    assert slots.place([a, None, b, a]) == ([0, -1, 1, 0], {0: b"a", 1: b"b"})
    assert slots.place([c, a]) == ([1, 0], {1: b"c"})
    assert slots.place([c]) == ([1], {})
    assert slots.place([b]) == ([0], {0: b"b"})
