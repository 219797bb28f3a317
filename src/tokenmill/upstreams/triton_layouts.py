"""The ways in which Triton models lay out a language model's inputs and outputs."""

import json
import uuid
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.upstreams.layout import (
    VLLM_PARAMETERS,
    VLLM_SPELL_ALL,
    Call,
    Layout,
    Message,
    Piece,
    score_of,
)


@dataclass(frozen=True)
class TritonModel:
    """What a model's config says. The names are those after `--upstream-tensors`."""

    inputs: Set[str]
    outputs: Set[str]
    is_decoupled: bool  # it can stream
    adds_bos: bool


class TritonLayout(Layout):
    """`encode` returns values by name: the model's inputs become tensors, the rest parameters.

    `decode` gets a reply's tensors and parameters by name, each as a flat list.
    """

    def __init__(self, model: TritonModel) -> None:
        self.model = model
        self.adds_bos = model.adds_bos

    def _declared(self, **values: Any) -> Message:
        return {name: value for name, value in values.items() if name in self.model.inputs}


class VllmLayout(TritonLayout):
    """Triton's vLLM backend."""

    name = "vLLM"

    def __init__(self, model: TritonModel) -> None:
        super().__init__(model)
        has_logprobs = "return_logprobs" in model.inputs
        self.parameters = VLLM_PARAMETERS | ({"logprobs"} if has_logprobs else set())
        self.reports_finish = "return_finish_reason" in model.inputs
        # Versions without this input send the prompt and all the text each time.
        self.is_cumulative = self.repeats_prompt = "exclude_input_in_output" not in model.inputs

    def takes_constraint(self, form: StructuredOutputsParams) -> bool:
        return True

    def encode(self, call: Call) -> Message:
        sampling = {**call.sampling, **VLLM_SPELL_ALL}
        if "structured_outputs" in sampling:
            sampling["structured_outputs"] = json.dumps(sampling["structured_outputs"])
        return self._declared(
            text_input=call.prompt,
            sampling_parameters=json.dumps(sampling),
            stream=self.model.is_decoupled,
            exclude_input_in_output=True,
            return_finish_reason=True,
            return_num_output_tokens=True,
            return_logprobs="logprobs" in sampling,
        )

    def decode(self, reply: Message) -> Piece:
        reason = _only(reply, "finish_reason")
        # For each token, its own entry and then the likeliest, by id.
        positions = json.loads(_only(reply, "logprobs") or "null") or []
        token_ids = [int(next(iter(entries))) for entries in positions]
        scores = [
            score_of(
                id, {int(k): e["logprob"] for k, e in entries.items()}, entries[str(id)]["rank"]
            )
            for id, entries in zip(token_ids, positions, strict=True)
        ]
        return Piece(
            text=_only(reply, "text_output") or "",
            token_ids=token_ids,
            scores=scores,
            num_tokens=_only(reply, "num_output_tokens"),
            finish_reason=None if reason == "None" else reason,
        )


class _TensorRtLayout(TritonLayout):
    """Each parameter is a tensor, under the first of its names that the model has."""

    _NAMES: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "max_tokens": ("max_tokens", "request_output_len"),
        "min_tokens": ("min_tokens", "min_length"),
        "temperature": ("temperature",),
        "top_k": ("top_k", "runtime_top_k"),
        "top_p": ("top_p", "runtime_top_p"),
        "min_p": ("min_p", "runtime_min_p"),
        "seed": ("seed", "random_seed"),
        "repetition_penalty": ("repetition_penalty",),
        "frequency_penalty": ("frequency_penalty",),
        "presence_penalty": ("presence_penalty",),
        "bad_words": ("bad_words",),
        "ignore_eos": ("end_id",),
    }

    def __init__(self, model: TritonModel) -> None:
        super().__init__(model)
        self._tensor_of = {
            parameter: name
            for parameter, names in self._NAMES.items()
            for name in reversed(names)
            if name in model.inputs
        }
        self.parameters = set(self._tensor_of)
        self.repeats_prompt = not (model.is_decoupled or "exclude_input_in_output" in model.inputs)

    def takes_constraint(self, form: StructuredOutputsParams) -> bool:
        is_known = form.json is not None or form.json_object or form.regex is not None
        return (
            is_known
            and not form.whitespace_pattern
            and "guided_decoding_guide" in self.model.inputs
        )

    def encode(self, call: Call) -> Message:
        sampling = dict(call.sampling)
        if "top_k" in self._tensor_of:
            sampling["top_k"] = max(sampling.get("top_k", 1), 0)  # greedy has no top_k
            if sampling.get("temperature") == 0:
                del sampling["temperature"]
        if "ignore_eos" in sampling:
            sampling["ignore_eos"] = -1  # an end id that never comes
        guide = _guide(sampling["structured_outputs"]) if "structured_outputs" in sampling else {}
        tensors = {name: sampling[key] for key, name in self._tensor_of.items() if key in sampling}
        return tensors | self._declared(
            stream=self.model.is_decoupled,
            streaming=self.model.is_decoupled,
            exclude_input_in_output=True,
            **guide,
        )


class TensorRtTextLayout(_TensorRtLayout):
    """TensorRT-LLM's `ensemble` and `tensorrt_llm_bls`, and any model of that shape."""

    name = "TensorRT-LLM"

    def encode(self, call: Call) -> Message:
        stop_words = {"stop_words": list(call.end_tokens.values())} if call.end_tokens else {}
        return super().encode(call) | self._declared(
            text_input=call.prompt, return_num_output_tokens=True, **stop_words
        )

    def decode(self, reply: Message) -> Piece:
        text = _only(reply, "text_output") or ""
        return Piece(text=text, num_tokens=_only(reply, "num_output_tokens"))


class TensorRtIdsLayout(_TensorRtLayout):
    """TensorRT-LLM's `tensorrt_llm`, the engine inside the ensemble."""

    name = "TensorRT-LLM with token ids"
    takes_ids = True

    def __init__(self, model: TritonModel) -> None:
        super().__init__(model)
        self.parameters = {*self.parameters, "stop_token_ids"}  # we see them, and cancel

    def encode(self, call: Call) -> Message:
        end_id = {"end_id": next(iter(call.end_tokens))} if call.end_tokens else {}
        return super().encode(call) | self._declared(
            input_ids=list(call.prompt), input_lengths=len(call.prompt), **end_id
        )

    def decode(self, reply: Message) -> Piece:
        return Piece(token_ids=reply.get("output_ids", [])[: _only(reply, "sequence_length")])


class DistributedLayout(TritonLayout):
    """Triton-distributed's vLLM workers, which have parameters in place of inputs."""

    name = "Triton-distributed"
    parameters = VLLM_PARAMETERS
    is_cumulative = True
    repeats_prompt = True

    def encode(self, call: Call) -> Message:
        return {
            "prompt": call.prompt,
            "sampling_params": "JSON:" + json.dumps({**call.sampling, **VLLM_SPELL_ALL}),
            "request_id": str(uuid.uuid4()),
        }

    def decode(self, reply: Message) -> Piece:
        return Piece(text=_only(reply, "text") or _only(reply, "text_output") or "")


def recognise(model: TritonModel) -> type[TritonLayout] | None:
    if not model.inputs:
        return DistributedLayout
    if model.inputs >= {"input_ids", "request_output_len"} and "output_ids" in model.outputs:
        return TensorRtIdsLayout
    if "text_input" in model.inputs and "text_output" in model.outputs:
        if "sampling_parameters" in model.inputs:
            return VllmLayout
        if "max_tokens" in model.inputs:
            return TensorRtTextLayout
    return None


def _only(reply: Message, name: str) -> Any:
    (value,) = reply.get(name) or [None]
    return value


def _guide(form: Mapping[str, Any]) -> dict[str, str]:
    if "json_object" in form:
        return {"guided_decoding_guide_type": "json"}
    kind, guide = ("json_schema", form["json"]) if "json" in form else ("regex", form["regex"])
    text = guide if isinstance(guide, str) else json.dumps(guide)
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": text}
