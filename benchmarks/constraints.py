"""What a grammar costs: preparing one, and decoding under one against decoding without."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.common import MODEL, describe_machine, table, write_section
from tokenmill.core.config import ModelConfig
from tokenmill.core.events import Delta
from tokenmill.core.request import Chat, Message, Request, TokenIds, Tool
from tokenmill.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenmill.loader.load import load
from tokenmill.pipeline.pipeline import Pipeline

_STRING = {"type": "string"}
_PROPERTIES = {"name": _STRING, "population": {"type": "integer"}, "sights": _STRING}
_CITY = {
    "type": "object",
    "properties": _PROPERTIES,
    "required": ["name", "population", "sights"],
    "additionalProperties": False,
}
_CITIES = {"type": "array", "items": _CITY, "minItems": 20}  # so that no reply ends early
_CHAT = Chat([Message("user", "Tell me about twenty cities.")])
_PARAMS = SamplingParams(temperature=0.8, seed=0, ignore_eos=True)
# Streams, tokens in each, and rounds.
_LOADS = {"Solo": (1, 32, 5), "Crowd of 16": (16, 16, 3)}


def tokens_per_s(model: Pipeline, request: Request) -> float:
    """From the first token on, so without the prompt and the grammar's compilation."""
    events = model.generate([model.prepare(request)]).events()
    arrivals = [(time.perf_counter(), len(e.tokens)) for e in events if isinstance(e, Delta)]
    (start_s, _), *later = arrivals[request.params.n - 1 :]
    return sum(num_tokens for _, num_tokens in later) / (later[-1][0] - start_s)


def share_of_speed(model: Pipeline, request: Request, size: Sequence[int]) -> str:
    """Against the same prompt as bare ids, taking turns, since the machine's speed drifts."""
    num_streams, max_tokens, num_rounds = size
    params = replace(request.params, n=num_streams, max_tokens=max_tokens)
    constrained = replace(request, params=params)
    prompt = TokenIds(model.prepare(constrained).job.prompt_ids)
    free = Request(prompt, replace(params, structured_outputs=None))
    ratios = (
        tokens_per_s(model, constrained) / tokens_per_s(model, free) for _ in range(num_rounds)
    )
    return f"{statistics.median(ratios):.0%}"


def preparing_ms(model: Pipeline, num_tools: int) -> list[str]:
    """For a new set of tools, and for the same again. The prompt lists only the first."""
    tools = [
        Tool(
            f"tool_{index}_of_{num_tools}",
            None,
            {"properties": {f"{key}_{index}": own for key, own in _PROPERTIES.items()}},
            is_listed=not index,
        )
        for index in range(num_tools)
    ]
    times = []
    for _ in range(2):
        start_s = time.perf_counter()
        model.prepare(Request(replace(_CHAT, tools=tools), _PARAMS))
        times.append(f"{1000 * (time.perf_counter() - start_s):.0f} ms")
    return times


def main() -> None:
    schema = replace(_PARAMS, structured_outputs=StructuredOutputsParams(json=_CITIES))
    # A bad word keeps the model from opening a call, which would end its reply.
    with_tools = replace(_CHAT, tools=[Tool("add_city", "Saves a city.", _CITY)])
    cases = [
        ("JSON schema", "off", Request(_CHAT, schema)),
        (
            "Free text, with tools on offer",
            "off",
            Request(with_tools, replace(_PARAMS, bad_words=["<"])),
        ),
        ("JSON schema, with forced tokens as drafts", "lookup", Request(_CHAT, schema)),
    ]
    rows = []
    for name, speculation, request in cases:
        settings = {"quantization": "int8", "speculation": speculation}
        with contextlib.closing(load(ModelConfig.from_keywords(MODEL, settings)).model) as model:
            rows.append([name, *(share_of_speed(model, request, own) for own in _LOADS.values())])
    with contextlib.closing(load(ModelConfig(model=MODEL)).model) as model:
        preparing_ms(model, 1)  # which also indexes the vocabulary
        preparing = [[count, *preparing_ms(model, count)] for count in (10, 100, 1000)]
    write_section(
        "constraints",
        table(["Share of unconstrained speed", *_LOADS], rows),
        table(["Tools of three properties", "First request", "Later requests"], preparing),
        f"{MODEL} in int8, on {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
