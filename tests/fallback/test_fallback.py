import contextlib
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import SMOLLM, copy_with, make_tiny, real_folder
from tests.support.scoring import model_scores, our_scores, random_ids
from tests.support.tiny_configs import VOCAB_SIZE
from tokenmill import LLM, LoadError, SamplingParams
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import GenerationError
from tokenmill.core.events import fold
from tokenmill.core.jobs import Generated, Job, Sampling
from tokenmill.core.request import Chat, Message, Request, TokenIds
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.loader.load import load, load_objects

PROMPT = random_ids(30)
OTHERS = {
    "gpt_neox": {"num_attention_heads": 2, "intermediate_size": 24, "max_position_embeddings": 99},
    "bloom": {"n_head": 2},  # takes no positions, and states no context
    "mamba": {"state_size": 4},  # its cache is a recurrent state
}


@pytest.fixture(autouse=True)
def restore_torchs_threads():
    """Loading a checkpoint sets their number for the whole process."""
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)


def save_other(model_type, folder):
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 16, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, **OTHERS[model_type], initializer_range=0.5, eos_token_id=2
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def token_ids(llm, prompts, **params):
    results = llm.generate(prompts, SamplingParams(**{"ignore_eos": True} | params))
    return [output.token_ids for result in results for output in result.outputs]


@pytest.mark.parametrize("model_type", OTHERS)
def test_another_architecture_runs_as_in_transformers(tmp_path, model_type, caplog):
    oracle = save_other(model_type, tmp_path)
    expected = oracle.generate(
        torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    with LLM(tmp_path, threads=1) as llm:
        assert np.abs(our_scores(llm, PROMPT) - model_scores(oracle, PROMPT)).max() < 1e-4
        crowd = token_ids(llm, [PROMPT[:7], PROMPT, PROMPT[:1]], temperature=0, max_tokens=12)
    assert crowd[1] == expected[0, 30:].tolist()
    assert "runs through transformers: no batching" in caplog.text


@pytest.mark.parametrize(
    "params",
    [
        {"seed": 1, "n": 11, "top_p": 0.9, "frequency_penalty": 0.5, "logit_bias": {7: 3}},
        {"use_beam_search": True, "n": 3, "temperature": 0},
    ],
)
def test_it_samples_as_the_engine_does(tiny, params):
    with LLM(tiny("llama"), dtype="float32", threads=1) as ours, LLM(make_tiny("llama")) as theirs:
        expected = token_ids(ours, [PROMPT, PROMPT[:1]], max_tokens=6, **params)
        assert token_ids(theirs, [PROMPT, PROMPT[:1]], max_tokens=6, **params) == expected


def watch_lengths(model, fail=lambda input_ids: None):
    lengths = []

    def hook(module, arguments, keywords):
        lengths.append(keywords["input_ids"].shape[1])
        fail(keywords["input_ids"])

    model.register_forward_pre_hook(hook, with_kwargs=True)
    return lengths


def test_each_token_is_computed_once_and_cancelling_ends_that():
    model = make_tiny("llama")
    lengths, handles, is_submitted = watch_lengths(model), [], threading.Event()
    served = load_objects(model, None, {}).model

    def cancel_after_three(update):
        if isinstance(update, Generated) and len(lengths) == 3 and is_submitted.wait(10):
            handles[0].cancel()
            has_cancelled.set()

    has_cancelled = threading.Event()
    job = Job(prompt_ids=PROMPT, sampling=Sampling(seed=0), max_tokens=600)
    handles.append(served.source.submit(job, cancel_after_three))
    is_submitted.set()
    assert has_cancelled.wait(30)
    request = Request(TokenIds([5, 6]), SamplingParams(max_tokens=2, ignore_eos=True))
    list(served.generate([served.prepare(request)]).events())
    served.close()
    assert lengths == [30, 1, 1, 2, 1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: torch.empty(2**58), "ran out of memory"), (lambda: 1 / 0, "ZeroDivisionError")],
)
def test_a_failure_is_named_and_spares_other_requests(fault, message):
    model = make_tiny("llama")
    watch_lengths(model, lambda input_ids: input_ids.shape[1] == 30 and fault())
    served = load_objects(model, None, {}).model
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)

    def start(prompt):
        return served.generate([served.prepare(Request(TokenIds(prompt), params))]).events()

    (alone,), beside = fold(start([5, 6])), start([5, 6])
    started = next(beside)
    with pytest.raises(GenerationError, match=message):
        list(start(PROMPT))
    assert fold([started, *beside])[0].choices == alone.choices
    served.close()


def test_a_loaded_model_and_tokenizer_chat_under_a_grammar():
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_folder(SMOLLM))
    model = make_tiny("llama", vocab_size=len(tokenizer))
    served = load_objects(model, tokenizer, {"served_model_name": "mine"}).model
    choices = StructuredOutputsParams(choice=["the first answer", "the second one"])
    request = Request(Chat([Message("user", "Hi")]), SamplingParams(structured_outputs=choices))
    (reply,) = fold(served.generate([served.prepare(request)]).events())
    served.close()
    chat = [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert list(reply.started.prompt_ids) == expected
    assert reply.choices[0].text in choices.choice and served.name == "mine"


def test_an_option_that_the_decoder_lacks_falls_back_too(tiny, tmp_path, caplog):
    folder, drafts = copy_with(tiny("llama"), tmp_path, hidden_act="mish"), {"model": tiny("llama")}
    with LLM(folder, dtype="float32", speculative_config=drafts) as llm:
        expected = model_scores(make_tiny("llama", hidden_act="mish"), PROMPT)
        assert np.abs(our_scores(llm, PROMPT) - expected).max() < 1e-4
    assert "hidden_act = 'mish'" in caplog.text and "--speculative-config is ignored" in caplog.text


def test_a_checkpoints_own_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch):
    classes = {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}
    folder = copy_with(tiny("llama"), tmp_path / "model", model_type="novel", auto_map=classes)
    (folder / "novel.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'novel'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    with pytest.raises(LoadError, match=r"its own code.*--trust-remote-code"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()
    with LLM(folder, trust_remote_code=True, dtype="float32") as llm:
        assert (
            np.abs(our_scores(llm, PROMPT) - model_scores(make_tiny("llama"), PROMPT)).max() < 1e-4
        )


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"quantization": "int8"}, "--quantization does not apply"),
        ({}, {"hf_overrides": {"vocab_size": 5}}, "--hf-overrides does not apply"),
        ({}, {"max_model_len": 100}, "only 99 positions"),
        ({"num_hidden_layers": 3}, {}, r"layers\.2.* is missing"),
        ({"num_hidden_layers": 1}, {}, r"hold gpt_neox\.layers\.1.* no place for"),
        ({"intermediate_size": 25}, {}, r"mlp.* has the wrong shape"),
        ({"num_attention_heads": 5}, {}, "transformers cannot load"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantized already"),
        ({"model_type": "vit", "architectures": ["ViTModel"]}, {}, "Nor does transformers"),
    ],
)
def test_what_is_refused(tmp_path, changes, settings, message):
    save_other("gpt_neox", tmp_path / "saved")
    with pytest.raises(LoadError, match=message):
        LLM(copy_with(tmp_path / "saved", tmp_path / "changed", **changes), **settings)


def test_a_gpu_that_is_not_there(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LoadError, match="torch finds no GPU"):
        LLM(copy_with(tiny("llama"), tmp_path, hidden_act="mish"), device="cuda")


def test_objects_that_are_refused():
    with pytest.raises(LoadError, match="causal language model of transformers"):
        LLM(object())
    with pytest.raises(LoadError, match="--dtype does not apply"):
        LLM(make_tiny("llama"), dtype="float16")


def test_a_missing_extra_is_named(tiny, tmp_path, monkeypatch):
    folder = copy_with(tiny("llama"), tmp_path, model_type="falcon")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LoadError, match=r"'falcon'.*pip install \".\[transformers\]\""):
        LLM(folder)


@pytest.mark.parametrize(("settings", "num_slots"), [({}, 8), ({"max_num_seqs": 256}, 256)])
def test_few_sequences_run_at_once_unless_more_are_asked_for(settings, num_slots):
    with contextlib.closing(load_objects(make_tiny("llama"), None, settings)) as loaded:
        assert len(loaded.model.source._backend._slots) == num_slots


@pytest.mark.parametrize(
    ("device", "moved_to", "gpu_share"), [("auto", "cpu", 0), ("cuda", "cuda", 0.9)]
)
def test_a_gpu_is_taken_only_when_asked_for_and_is_then_reserved(
    tmp_path, monkeypatch, device, moved_to, gpu_share
):
    kind, moves, shares = type(save_other("gpt_neox", tmp_path)), [], []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(kind, "to", lambda model, device: moves.append(device) or model)
    monkeypatch.setattr("tokenmill.loader.load.check_gpus", lambda count: None)
    budget = MemoryBudget(2**30, 2**30, lambda num_bytes, gpu_share=0: shares.append(gpu_share))
    load(ModelConfig(model=str(tmp_path), device=device), budget).close()
    assert (moves, shares) == ([moved_to], [gpu_share])


def test_closing_frees_the_model(tmp_path):
    save_other("gpt_neox", tmp_path)
    llm = LLM(tmp_path)
    model = weakref.ref(llm._executor.model.source._backend._model)
    llm.close()
    gc.collect()
    assert model() is None
