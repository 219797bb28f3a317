"""What lm-evaluation-harness relies on. tests/peers/compare_lm_eval.py runs the harness itself."""

import json

import pytest

from tests.support.checkpoints import SMOLLM, real_folder

IM_END = 2


def encode(server, text):
    return server.post("/tokenize", prompt=text, add_special_tokens=False).json()["tokens"]


def score(server, prompts, **options):
    body = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    choices = server.complete(model=SMOLLM, prompt=prompts, **body, **options)["choices"]
    assert [choice["index"] for choice in choices] == list(range(len(prompts)))
    return [choice["logprobs"] for choice in choices]


def test_the_remote_tokenizer(server):
    info = server.get("/tokenizer_info").json()
    config = json.loads((real_folder(SMOLLM) / "tokenizer_config.json").read_text())
    for key in ("bos_token", "eos_token", "pad_token", "chat_template"):
        assert info[key] == config[key]
    assert encode(server, info["eos_token"]) == [IM_END] and encode(server, "") == []


@pytest.mark.parametrize("options", [{}, {"logit_bias": {IM_END: 100}}])
def test_one_entry_follows_each_prompt_even_if_it_ends_the_text(server, options):
    prompts = [encode(server, text) for text in ("One, two, three", "Red")]
    for prompt, logprobs in zip(prompts, score(server, prompts, **options), strict=True):
        assert len(logprobs["token_logprobs"]) == len(logprobs["top_logprobs"]) == len(prompt) + 1


def test_a_token_equals_the_best_of_its_alternatives_only_if_it_is_greedy(server):
    context = (
        encode(server, "日本語の")[:-1] + encode(server, "鬱")[:1]
    )  # a character's first bytes
    (greedy,) = server.complete(
        prompt=context, temperature=0, max_tokens=1, logprobs=0, return_token_ids=True
    )["choices"]
    other = encode(server, "鬱")[0]
    best, rest = score(server, [context + greedy["token_ids"], [*context, other]])
    assert best["tokens"][-2] == rest["tokens"][-2] == "\ufffd"  # so their keys collide
    assert best["token_logprobs"][-2] == max(best["top_logprobs"][-2].values())
    assert rest["token_logprobs"][-2] < max(rest["top_logprobs"][-2].values())
