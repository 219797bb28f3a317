"""Each weight format's error against float32 transformers, beside llama.cpp's on the same text."""

import inspect
import platform
import pydoc_data.topics
import textwrap
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.common import (
    MODEL,
    PEER_FORMATS,
    ROOT,
    describe_machine,
    start_peer,
    table,
    write_section,
)
from tokenmill import LLM, SamplingParams

_TOKENS_PER_TEXT = 512


def read_texts() -> list[str]:
    """Prose, legal text and code that every Python installation, or this checkout, has."""
    topics = ("execmodel", "exceptions", "debugger", "formatstrings", "types", "comparisons")
    manual = [pydoc_data.topics.topics[topic] for topic in topics]
    return [*manual, (ROOT / "LICENSE").read_text(), inspect.getsource(textwrap)[3000:]]


def oracle_scores(texts: list[list[int]]) -> list[float]:
    oracle: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    scores = []
    for ids in map(torch.tensor, texts):
        with torch.no_grad():
            logprobs = oracle(ids[None]).logits[0, :-1].log_softmax(-1)
        scores += logprobs.gather(1, ids[1:, None])[:, 0].tolist()
    return scores


def our_scores(texts: list[list[int]], **settings: Any) -> list[float]:
    with LLM(MODEL, **settings) as llm:
        results = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [
        logprobs[token_id].logprob
        for result in results
        for token_id, logprobs in zip(
            result.prompt_token_ids, result.prompt_logprobs or (), strict=True
        )
        if logprobs
    ]


def main() -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer.encode(text[:4000])[:_TOKENS_PER_TEXT] for text in read_texts()]
    expected = np.array(oracle_scores(texts))

    def error(scores: list[float]) -> str:
        return f"{np.abs(scores - expected).mean():.4f}"

    rows = []
    for quantization, format in PEER_FORMATS.items():
        with start_peer("llama.cpp", MODEL, format) as peer:
            theirs = [score for token_ids in texts for score in peer("score", token_ids)]
        ours = our_scores(texts, quantization=quantization)
        rows.append([f"{quantization} / {format}", error(ours), error(theirs)])
    rows.append(
        ["none, with an int8 KV cache", error(our_scores(texts, kv_cache_dtype="int8")), ""]
    )
    write_section(
        "accuracy",
        table(["Error, nats", "Tokenmill", "llama.cpp"], rows),
        f"{len(expected):,} tokens, with the texts of Python {platform.python_version()}, on "
        f"{describe_machine()}.",
    )


if __name__ == "__main__":
    main()
