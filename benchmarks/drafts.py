"""One chat at a time, with and without a draft model."""

import argparse
import json
import time
from typing import Any

from benchmarks.common import LARGER_MODEL, describe_machine, table, write_section
from tokenmill import LLM, SamplingParams

DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "Why is the sky blue?",
    "Write a short email that asks my landlord to fix the heating.",
    "Write a Python function that merges two sorted lists.",
    "Plan a weekend in Lisbon for two people on a small budget.",
    "Tell me a story about a lighthouse keeper.",
    "What is the difference between a virus and a bacterium?",
)


def run(llm: LLM, prompt: str, params: SamplingParams) -> tuple[float, list[int]]:
    """The time includes the prompt's."""
    started_s = time.perf_counter()
    (output,) = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
    return time.perf_counter() - started_s, output.outputs[0].token_ids


def compare(plain: LLM, drafted: LLM, params: SamplingParams, num_prompts: int) -> list[str]:
    """The two take turns, prompt by prompt, so that other load falls on both."""
    source, num_tokens, times_s = drafted._executor.model.source, 0, []
    before = source.stats
    for prompt in PROMPTS[:num_prompts]:
        (plain_s, expected), (drafted_s, found) = (run(m, prompt, params) for m in (plain, drafted))
        assert found == expected, "a draft changed the reply"
        num_tokens += len(found)
        times_s.append((plain_s, drafted_s))
    plain_s, drafted_s = map(sum, zip(*times_s, strict=True))
    gains, after = [a / b for a, b in times_s], source.stats
    num_drafted = after.num_draft_tokens - before.num_draft_tokens
    return [
        f"{num_tokens / plain_s:.1f}",
        f"{num_tokens / drafted_s:.1f}",
        f"{plain_s / drafted_s:.2f} ({min(gains):.2f} to {max(gains):.2f})",
        f"{after.num_accepted_tokens - before.num_accepted_tokens} of {num_drafted}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7, 2])
    parser.add_argument("--prompts", type=int, default=len(PROMPTS))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--speculative-config", type=json.loads, default={"model": DRAFT_MODEL})
    options = parser.parse_args()
    settings: dict[str, Any] = {"max_model_len": 1024, "enable_prefix_caching": False}
    with (
        LLM(LARGER_MODEL, speculation="off", **settings) as plain,
        LLM(LARGER_MODEL, speculative_config=options.speculative_config, **settings) as drafted,
    ):
        rows = []
        for temperature in options.temperatures:
            params = SamplingParams(temperature=temperature, seed=0, max_tokens=options.tokens)
            rows.append([f"{temperature:g}", *compare(plain, drafted, params, options.prompts)])
    headings = ["Temperature", "Tokens/s", "With drafts", "Gain (by prompt)", "Accepted"]
    method = f"{options.prompts} prompts and up to {options.tokens} tokens for each"
    write_section("drafts", table(headings, rows), f"{method}, on {describe_machine()}.")


if __name__ == "__main__":
    main()
