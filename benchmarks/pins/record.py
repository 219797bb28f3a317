"""Prints a digest of each case's tokens and logprobs. Uses only the released API.

It is run as a script, by the interpreter of whichever version is to be recorded.
"""

import hashlib
import json
import random
import sys
from typing import Any

from tokenmill import LLM, SamplingParams

_VOCAB_SIZE = 211  # of the smallest model
_COMMON: dict[str, Any] = {"max_tokens": 12, "logprobs": 3, "ignore_eos": True}
_SAMPLED: dict[str, Any] = _COMMON | {"temperature": 0.9, "seed": 7}
# By name: the prompt's length, and the parameters. The longest passes every sliding window.
_REQUESTS: dict[str, tuple[int, dict[str, Any]]] = {
    "scored": (330, _COMMON | {"temperature": 0, "prompt_logprobs": 1}),
    "sampled": (21, _SAMPLED | {"n": 2}),
    "top_p": (33, _SAMPLED | {"top_p": 0.8, "typical_p": 0.9}),
    "top_k": (5, _SAMPLED | {"top_k": 20, "min_p": 0.02, "logit_bias": {9: 2.5}}),
    "penalized": (
        47,
        _SAMPLED | {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4},
    ),
    "beams": (18, _COMMON | {"use_beam_search": True, "n": 2, "best_of": 3, "max_tokens": 4}),
}


def record(model: str, settings: dict[str, Any]) -> dict[str, str]:
    generator = random.Random(0)
    prompts: list[Any] = [
        {"prompt_token_ids": generator.choices(range(3, _VOCAB_SIZE), k=length)}
        for length, _ in _REQUESTS.values()
    ]
    params = [SamplingParams(**values) for _, values in _REQUESTS.values()]
    with LLM(model, threads=1, max_model_len=400, **settings) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
    digests = {}
    for name, output in zip(_REQUESTS, outputs, strict=True):
        scores = [output.prompt_logprobs, *(choice.logprobs for choice in output.outputs)]
        values = [
            [list(choice.token_ids) for choice in output.outputs],
            [
                sorted((token_id, each.logprob, each.rank) for token_id, each in position.items())
                for positions in filter(None, scores)
                for position in filter(None, positions)
            ],
        ]
        digests[name] = hashlib.sha256(json.dumps(values).encode()).hexdigest()
    return digests


if __name__ == "__main__":
    json.dump({name: record(*case) for name, case in json.load(sys.stdin).items()}, sys.stdout)
