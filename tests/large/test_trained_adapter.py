"""An adapter that PEFT trains on real weights, here and now."""

import os

import numpy as np
import pytest

from benchmarks.lora import save_adapter
from tests.support.adapters import adapted_scores
from tests.support.checkpoints import SMOLLM
from tests.support.scoring import model_scores
from tests.support.servers import serve
from tokenmill import LLM, LoRARequest, SamplingParams

pytestmark = pytest.mark.skipif(os.environ.get("LARGE_MODELS") != "1", reason="set LARGE_MODELS=1")

ANSWERS = {
    "Hello!": "Arr, ahoy there, matey!",
    "What is two plus two?": "Arr, that be four, matey!",
    "Where is Paris?": "Arr, it be in France, matey!",
}
UNSEEN = [{"role": "user", "content": "What colour is grass?"}]
TEXT = "The ship left the harbour at dawn, and by noon the crew could no longer see the land."


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The adapter, some token ids, and PEFT's scores of those."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=1e-3)
    for question, answer in [*ANSWERS.items()] * 4:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(answer + tokenizer.eos_token)
        labels = torch.tensor([[-100] * len(prompt) + reply])
        model(torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("trained") / "pirate"
    model.save_pretrained(folder)
    token_ids = prompt + reply + tokenizer.encode(TEXT)
    return LoRARequest("pirate", 1, folder), token_ids, model_scores(model, token_ids)


@pytest.mark.parametrize(
    ("format", "most_error"),
    [({"dtype": "float32"}, 1e-4), ({}, 0.03), ({"quantization": "int8"}, 0.1)],
    ids=str,
)
def test_it_scores_as_in_peft_alone_and_among_others(trained, tmp_path, format, most_error):
    request, token_ids, expected = trained
    others = [save_adapter(SMOLLM, tmp_path / str(seed), seed) for seed in (1, 2, 3)]
    params = SamplingParams(max_tokens=16, seed=0, logprobs=5)
    with LLM(SMOLLM, enable_lora=True, enable_prefix_caching=False, **format) as llm:
        errors, base_errors = (
            np.abs(adapted_scores(llm, token_ids, own) - expected) for own in (request, None)
        )
        print(f"Mean error {errors.mean():.1e}, most {errors.max():.1e}.")
        assert errors.mean() < most_error and base_errors.mean() > 0.5
        (alone,) = llm.chat(UNSEEN, params, lora_request=request)
        crowd = llm.chat([UNSEEN] * 6, params, lora_request=[*others, request, None, request])
    assert crowd[3].outputs == crowd[5].outputs == alone.outputs != crowd[4].outputs


def test_serving_it_finds_its_base_model(trained):
    with serve(trained[0].lora_path) as server:
        reply = server.client.chat.completions.create(
            model=server.model, messages=UNSEEN, temperature=0, max_tokens=20
        )
    assert reply.choices[0].message.content.startswith("Arr")


def test_other_dialects_choose_it_by_name(trained):
    with serve(SMOLLM, "--lora-modules", f"pirate={trained[0].lora_path}") as server:
        chat = {"model": "pirate", "messages": UNSEEN}
        prompt = server.post("/tokenize", **chat).json()["tokens"]
        inputs = server.post("/detokenize", tokens=prompt).json()["prompt"]
        replies = [
            server.post("/v1/messages", **chat, max_tokens=4, temperature=0),
            server.post("/api/chat", **chat, stream=False, options={"temperature": 0}),
            server.post("/generate", inputs=inputs, parameters={"adapter_id": "pirate"}),
        ]
    assert all(':"Arr' in reply.text for reply in replies)
