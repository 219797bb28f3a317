"""The engine's own cost: many sampled streams with penalties, on a model that takes no time.

It uses only the public API, so it also runs on an earlier release. The digest covers every token,
and must be the same for two builds on one machine.
"""

import argparse
import asyncio
import hashlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers

from tokenmill import LLM, AsyncLLM, SamplingParams

VOCAB_SIZE = 1024
PROMPT_TOKENS = 32
_CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "max_position_embeddings": 2048,
}


def write_toy_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    vocabulary = {f"w{id}": id for id in range(VOCAB_SIZE)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def make_requests(
    num_streams: int, max_tokens: int, seed: int
) -> tuple[list[list[int]], list[SamplingParams]]:
    ids = random.Random(seed)
    prompts = [ids.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS) for _ in range(num_streams)]
    params = [
        SamplingParams(
            max_tokens=max_tokens,
            ignore_eos=True,
            seed=stream,
            temperature=0.8,
            top_p=0.95,
            repetition_penalty=1.1,
            frequency_penalty=0.2,
            presence_penalty=0.2,
        )
        for stream in range(num_streams)
    ]
    return prompts, params


Outputs = list[list[int]]


def whole(llm: LLM, prompts: Outputs, params: list[SamplingParams]) -> Outputs:
    results = llm.generate(prompts, params, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def streamed(llm: AsyncLLM, prompts: Outputs, params: list[SamplingParams]) -> Outputs:
    async def one(prompt: list[int], own: SamplingParams) -> list[int]:
        return [id async for piece in llm.stream(prompt, own) for id in piece.token_ids]

    async def together() -> Outputs:
        return await asyncio.gather(*map(one, prompts, params))

    return asyncio.run(together())


def measure(
    name: str,
    run: Callable[..., Outputs],
    llm: object,
    num_streams: int,
    options: argparse.Namespace,
) -> None:
    digest, rates, costs_us = hashlib.sha256(), [], []
    for repeat in range(options.repeats):
        requests = make_requests(num_streams, options.max_tokens, repeat)
        started_s, started_cpu_s = time.perf_counter(), time.process_time()
        outputs = run(llm, *requests)
        num_tokens = sum(map(len, outputs))
        rates.append(num_tokens / (time.perf_counter() - started_s))
        costs_us.append(1e6 * (time.process_time() - started_cpu_s) / num_tokens)
        digest.update(json.dumps(outputs).encode())
    print(
        f"{name}, {num_streams} at once: {statistics.median(rates):,.0f} tokens/s "
        f"({min(rates):,.0f} to {max(rates):,.0f}), {statistics.median(costs_us):.1f} µs of CPU "
        f"per token, digest {digest.hexdigest()[:12]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_toy_model(Path(folder))
        with LLM(folder, load_format="dummy", threads=1) as llm:
            measure("LLM.generate", whole, llm, options.streams, options)
            measure("LLM.generate", whole, llm, 1, options)
        async_llm = AsyncLLM(folder, load_format="dummy", threads=1)
        measure("AsyncLLM.stream", streamed, async_llm, options.streams, options)
        asyncio.run(async_llm.close())


if __name__ == "__main__":
    main()
