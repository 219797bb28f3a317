"""Decoding with LoRA adapters, against the base model."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.common import MODEL, describe_machine, model_folder, table, write_section
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.checkpoints.safetensors_file import list_tensors

RANK, NUM_ADAPTERS, NUM_STREAMS = 16, 8, 16


def save_adapter(model: str, folder: Path, seed: int) -> LoRARequest:
    """Noise, for every matrix of every layer, in float32 as PEFT saves it."""
    generator, tensors = np.random.default_rng(seed), {}
    for name, entry in list_tensors(model_folder(model) / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            num_outputs, num_inputs = entry.shape
            for factor, shape in (("A", (RANK, num_inputs)), ("B", (num_outputs, RANK))):
                key = f"base_model.model.{name.removesuffix('weight')}lora_{factor}.weight"
                tensors[key] = 0.01 * generator.standard_normal(shape, np.float32)
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))
    return LoRARequest(folder.name, seed + 1, folder)


def tokens_per_s(llm: LLM, requests: Sequence[LoRARequest | None], num_tokens: int) -> float:
    """Each stream has a prompt of as many fresh tokens as it generates."""
    prompts = np.random.default_rng().integers(1000, size=(len(requests), num_tokens)).tolist()
    params = SamplingParams(max_tokens=num_tokens, ignore_eos=True)
    started_s = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False, lora_request=requests)
    return len(requests) * num_tokens / (time.perf_counter() - started_s)


def compare(llm: LLM, requests: list[LoRARequest], num_tokens: int, num_rounds: int) -> list[str]:
    tokens_per_s(llm, requests, 1)  # which reads the adapters
    rounds = [
        [tokens_per_s(llm, own, num_tokens) for own in ([None] * len(requests), requests)]
        for _ in range(num_rounds)
    ]
    rates = [f"{statistics.median(column):.0f}" for column in zip(*rounds, strict=True)]
    return [*rates, f"{statistics.median(adapted / base for base, adapted in rounds):.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantizations", nargs="+", default=["none", "int8"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as root:
        adapters = [save_adapter(options.model, Path(root, str(i)), i) for i in range(NUM_ADAPTERS)]
        crowd = adapters * (NUM_STREAMS // NUM_ADAPTERS)
        for name in options.quantizations:
            with LLM(options.model, quantization=name, enable_lora=True, speculation="off") as llm:
                for requests in (crowd, adapters[:1]):
                    cells = compare(llm, requests, options.tokens, options.rounds)
                    rows.append([f"`{name}`", f"{len(requests)} / {len(set(requests))}", *cells])
    write_section(
        "lora",
        table(["Quantization", "Streams / adapters", "Base, tokens/s", "Adapted", "Share"], rows),
        f"{Path(options.model).name}, with {options.tokens} tokens in and as many out. Median of "
        f"{options.rounds} runs on {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
