"""The speed of decoding under a JSON schema, against none, on the shortest steps."""

import statistics
import time
from dataclasses import replace
from typing import Any

from benchmarks.common import describe_machine, table, write_section
from tokenmill import LLM, SamplingParams, StructuredOutputsParams

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CROWD = 16
_NUM_ROUNDS = 5
_FREE = SamplingParams(temperature=0.8, max_tokens=48, ignore_eos=True)
_RECORD = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string", "maxLength": 40},
        "year_of_birth": {"type": "integer", "minimum": 1000, "maximum": 2100},
        "field": {"enum": ["physics", "chemistry", "mathematics"]},
        "is_alive": {"type": "boolean"},
    },
    "required": ["full_name", "year_of_birth", "field", "is_alive"],
    "additionalProperties": False,
}
_ITEMS: dict[str, dict[str, Any]] = {"Records": _RECORD, "Free strings": {"type": "string"}}


def tokens_per_second(llm: LLM, params: SamplingParams, num_streams: int, seed: int) -> float:
    own_params = [replace(params, seed=seed * num_streams + i) for i in range(num_streams)]
    start = time.perf_counter()
    results = llm.generate(["Scientists:"] * num_streams, own_params, use_tqdm=False)
    duration_s = time.perf_counter() - start
    return sum(len(result.outputs[0].token_ids) for result in results) / duration_s


def speed_kept(llm: LLM, items: dict[str, Any], num_streams: int) -> str:
    """The two take turns, since the machine's speed drifts."""
    schema = {"type": "array", "items": items, "minItems": 50}  # too long to end early
    constrained = replace(_FREE, structured_outputs=StructuredOutputsParams(json=schema))
    llm.generate("Compile it.", replace(constrained, max_tokens=1))
    ratios = (
        tokens_per_second(llm, constrained, num_streams, seed)
        / tokens_per_second(llm, _FREE, num_streams, seed)
        for seed in range(_NUM_ROUNDS)
    )
    return f"{statistics.median(ratios):.0%}"


def main() -> None:
    rows = []
    for speculation in ("off", "lookup"):
        with LLM(_MODEL, quantization="int4", speculation=speculation) as llm:
            for name, items in _ITEMS.items():
                kept = [speed_kept(llm, items, num_streams) for num_streams in (1, _CROWD)]
                rows.append([name, f"`{speculation}`", *kept])
    write_section(
        "constraints",
        table(["Schema: an array of", "Speculation", "One stream", f"{_CROWD} streams"], rows),
        f"Tokens per second against no schema, for `{_MODEL}` in int4 on {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
