"""Logprobs of a text's tokens, from us and from the oracle."""

import random

import numpy as np

from tests.support.checkpoints import VOCAB_SIZE
from tokenmill import LLM, SamplingParams


def random_ids(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, VOCAB_SIZE) for _ in range(length)]


TOKEN_IDS = random_ids(600)  # three spans of keys


def our_scores(llm, token_ids):
    (output,) = llm.generate([token_ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
    pairs = zip(token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([logprobs[token_id].logprob for token_id, logprobs in pairs])


def score_errors(expected, model, token_ids=TOKEN_IDS, **settings):
    with LLM(model, **{"threads": 1} | settings) as llm:
        return np.abs(our_scores(llm, token_ids) - expected)


def oracle_scores(model, token_ids, alter=lambda oracle: None):
    import torch
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        alter(oracle)
    return model_scores(oracle, token_ids)


def model_scores(oracle, token_ids, **inputs):
    import torch

    ids = torch.tensor(token_ids)
    with torch.no_grad():
        logprobs = oracle.eval()(ids[None], **inputs).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0].numpy()
