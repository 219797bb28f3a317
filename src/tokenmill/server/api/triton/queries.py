"""Reads a request in either backend's layout, whichever protocol brought it."""

import contextlib
import math
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from tokenmill.core.budget import charge
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Request, Text
from tokenmill.pipeline.output.generation import Generation
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import prepare
from tokenmill.server.api.openai.sampling import SamplingFields
from tokenmill.server.api.openai.unsupported import UNSUPPORTED
from tokenmill.server.api.triton.schema import INPUTS, LIST_INPUTS, OUTPUTS, VLLM_INPUTS
from tokenmill.server.api.vllm import OUTPUT_OPTIONS
from tokenmill.server.api.wire import (
    Json,
    WireList,
    WireModel,
    charge_repeats,
    parse_json,
    parse_object,
    validate,
)
from tokenmill.upstreams.kserve.tensors import Tensor

# Both backends have these, whatever a checkpoint's generation config says.
_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# Triton keeps these from a model.
_PROTOCOL_PARAMETER = re.compile(r"binary_data_output|priority|timeout|(sequence|triton)_.*")
_TEXT_FIELDS = ("stop", "cache_salt", "guided_regex", "guided_grammar", "guided_whitespace_pattern")
_OTHER_VLLM_FIELDS = OUTPUT_OPTIONS | UNSUPPORTED.keys()  # refused later, if they ask for anything
_SCORED_OUTPUTS = {"cumulative_logprob", "logprobs", "cum_log_probs", "output_log_probs"}
_ELEMENT_BYTES = 100
_BYTES_PER_TEXT_BYTE = 5  # a copy, and a string of up to four bytes a character
_MAX_AXES = 8  # a tensor with more is refused
_GUIDE_KINDS = {"json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}
_TENSORRT_NAMES = {
    "n": "num_return_sequences",
    "best_of": "beam_width",
    "use_beam_search": "beam_width",
    "stop": "stop_words",
    "stop_token_ids": "end_id",
    "structured_outputs": "guided_decoding_guide",
}


class _Inputs(WireModel):
    """Those that need reading. The others have the names and meanings of `SamplingFields`."""

    reads_extra_fields = True
    text_input: str
    stream: bool = False
    exclude_input_in_output: bool | None = None
    sampling_parameters: str | Json | None = None
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False
    return_finish_reason: bool = False
    return_cumulative_logprob: bool = False
    return_logprobs: bool = False
    return_log_probs: bool = False
    top_k: int = 0
    top_p: float = 0.0
    seed: int | None = None
    random_seed: int | None = None
    min_length: int | None = None
    length_penalty: float = 0.0
    beam_width: int = Field(1, ge=1)
    num_return_sequences: int | None = None
    stop_words: WireList[str] = Field(default_factory=list)
    bad_words: WireList[str] = Field(default_factory=list)
    end_id: int | None = None
    pad_id: int | None = None  # nothing is padded
    guided_decoding_guide_type: Literal["json", "json_schema", "regex", "ebnf_grammar"] | None = (
        None
    )
    guided_decoding_guide: str = ""


class _Sampling(SamplingFields):
    reads_extra_fields = True
    logprobs: int | None = None


@dataclass(frozen=True)
class Query:
    prompt: str
    sampling: _Sampling
    outputs: Sequence[str]
    is_tensorrt: bool
    is_streamed: bool
    repeats_prompt: bool

    async def prepare(self, model: Pipeline) -> Generation:
        def make_requests() -> list[Request]:
            logprobs = self.sampling.logprobs
            if _SCORED_OUTPUTS.intersection(self.outputs):
                logprobs = logprobs or 0
            params = self.sampling.sampling_params(logprobs=logprobs)
            if self.repeats_prompt:
                charge_repeats(self.prompt, params.n, "text_input")
            return [Request(Text(self.prompt), params, priority=self.sampling.priority)]

        names = _TENSORRT_NAMES if self.is_tensorrt else self.sampling.sent_as
        with renaming({"prompt": "text_input", **names}):
            if self.is_streamed:
                self.sampling.refuse_streamed_search()
            return await prepare(model, make_requests)

    def refuse_stream(self, alternative: str) -> None:
        if self.is_streamed:
            raise InvalidRequestError(
                f"stream is true, and this call has one reply. Use {alternative}.", "stream"
            )


def charge_tensor(datatype: str, shape: Sequence[int], num_bytes: int) -> None:
    """Before its raw bytes are decoded, each element into an object of its own."""
    if datatype == "BYTES":
        num_items = min(abs(math.prod(shape[:_MAX_AXES])), num_bytes)
        charge(_BYTES_PER_TEXT_BYTE * num_bytes + _ELEMENT_BYTES * num_items, "its tensors")
    else:
        charge(_ELEMENT_BYTES * num_bytes, "its tensors")


def values_of(tensors: Iterable[Tensor]) -> Json:
    return {tensor.name: list(tensor.values) for tensor in tensors}


def read_query(values: Json, parameters: Json, outputs: Sequence[str] = ()) -> Query:
    """`values` are the inputs by name, each alone or in a list. No `outputs` means the usual."""
    values, parameters = _without_idle_switches(values), _without_idle_switches(parameters)
    _refuse_unknown("input", values, INPUTS)
    _refuse_unknown("output", outputs, OUTPUTS)
    values = {name: _unwrap(name, value) for name, value in values.items()}
    # As a tensor, only TensorRT-LLM has it, and requires it.
    is_tensorrt = "max_tokens" in values and "sampling_parameters" not in values
    priority = _priority_of(parameters)
    parameters = {k: v for k, v in parameters.items() if not _PROTOCOL_PARAMETER.fullmatch(k)}
    if is_tensorrt:
        inputs = validate(_Inputs, values)
        fields = parameters | _tensorrt_fields(inputs)
    else:
        inputs = validate(_Inputs, {k: v for k, v in values.items() if k in VLLM_INPUTS})
        loose = parameters | {k: v for k, v in values.items() if k not in VLLM_INPUTS}
        fields = _vllm_fields(inputs.sampling_parameters, loose)

    if inputs.stream and inputs.exclude_input_in_output is False and not is_tensorrt:
        raise InvalidRequestError(
            "A stream never repeats the prompt. Leave out exclude_input_in_output.",
            "exclude_input_in_output",
        )
    usual = ["text_output", *["sequence_index"] * is_tensorrt]
    usual += [name for name, (_, switch) in OUTPUTS.items() if switch and getattr(inputs, switch)]
    sampling = validate(_Sampling, _DEFAULTS | {"priority": priority} | fields)
    _refuse_unknown("sampling parameter", sampling.model_extra or (), _OTHER_VLLM_FIELDS)
    return Query(
        inputs.text_input,
        sampling,
        list(dict.fromkeys(outputs)) or usual,
        is_tensorrt,
        is_streamed=inputs.stream,
        repeats_prompt=not (inputs.stream or inputs.exclude_input_in_output),
    )


def _priority_of(parameters: Json) -> Any:
    """Triton's levels start at 1, the earliest, and 0 is its default. Both are our default, 0."""
    level = parameters.get("priority", 0)
    return level - 1 if isinstance(level, int | float) and level >= 1 else level


def _vllm_fields(sampling_parameters: str | Json | None, loose: Json) -> Json:
    if isinstance(sampling_parameters, str):
        try:
            sampling_parameters = parse_object(sampling_parameters.encode())
        except InvalidRequestError:
            raise InvalidRequestError(
                "sampling_parameters must hold a JSON object.", "sampling_parameters"
            ) from None
    fields = loose | (sampling_parameters or {})
    # The backend's own clients send numbers as text, and encode `structured_outputs` twice.
    for name in fields.keys() & _Sampling.model_fields.keys() - set(_TEXT_FIELDS):
        if isinstance(fields[name], str):
            with contextlib.suppress(InvalidRequestError):
                fields[name] = parse_json(fields[name].encode())
    return fields


def _tensorrt_fields(inputs: _Inputs) -> Json:
    """Zero turns `top_k` or `top_p` off, and with both off it is greedy."""
    seed = inputs.random_seed if inputs.seed is None else inputs.seed
    fields: Json = {
        "top_k": inputs.top_k,
        "top_p": inputs.top_p or 1.0,
        "seed": seed and seed % 2**63,
        "min_tokens": inputs.min_length,
        "n": inputs.num_return_sequences,
        # Clients that have no words send an empty one.
        "stop": [word for word in inputs.stop_words if word],
        "include_stop_str_in_output": any(inputs.stop_words),
        "bad_words": [word for word in inputs.bad_words if word],
        **(inputs.model_extra or {}),
    }
    if inputs.top_k == 1 or not (inputs.top_k or inputs.top_p) or inputs.beam_width > 1:
        fields["temperature"] = 0.0
    if inputs.beam_width > 1:
        fields |= {
            "use_beam_search": True,
            "best_of": inputs.beam_width,
            "n": inputs.num_return_sequences or inputs.beam_width,
            "length_penalty": inputs.length_penalty,
        }
    if inputs.end_id is not None:
        fields |= {"ignore_eos": True} if inputs.end_id < 0 else {"stop_token_ids": [inputs.end_id]}
    if (kind := inputs.guided_decoding_guide_type) == "json":
        fields["structured_outputs"] = {"json_object": True}
    elif kind:
        fields["structured_outputs"] = {_GUIDE_KINDS[kind]: inputs.guided_decoding_guide}
    elif inputs.guided_decoding_guide:
        raise InvalidRequestError(
            "guided_decoding_guide needs a guided_decoding_guide_type.", "guided_decoding_guide"
        )
    return fields


def _without_idle_switches(values: Json) -> Json:
    """Clients also say which outputs they do not want, among them those that we lack."""
    return {
        name: value
        for name, value in values.items()
        if not (name.startswith("return_") and name not in INPUTS and value in (False, [False]))
    }


def _unwrap(name: str, value: Any) -> Any:
    if name in LIST_INPUTS:
        return value if isinstance(value, list) else [value]
    if not isinstance(value, list):
        return value
    if len(value) != 1:
        raise InvalidRequestError(
            f"{name} has {len(value)} elements, and takes one. Send each prompt as a request of "
            "its own: they are batched here.",
            name,
        )
    return value[0]


def _refuse_unknown(kind: str, names: Iterable[str], known: Container[str]) -> None:
    for name in names:
        if name not in known:
            raise InvalidRequestError(
                f"The {kind} {name!r:.100} is not supported. Leave it out.", name[:100]
            )
