"""Bodies of `inputs` and `parameters`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Request, Text
from tokenmill.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenmill.server.api.wire import Json, Unsupported, WireList, WireModel, charge_repeats

SENT_AS = {
    "prompt": "inputs",
    "max_tokens": "max_new_tokens",
    "n": "best_of",
    "prompt_logprobs": "decoder_input_details",
    "truncate_prompt_tokens": "truncate",
    "structured_outputs": "grammar",
}


class GrammarParameter(WireModel):
    type: Literal["json", "json_object", "regex", "json_schema"]
    value: str | dict[str, Any]

    def to_params(self) -> StructuredOutputsParams:
        match self.type, self.value:
            case ("json" | "json_object", schema) | ("json_schema", {"schema": dict() as schema}):
                return StructuredOutputsParams(json=schema)
            case "regex", str(pattern):
                return StructuredOutputsParams(regex=pattern)
        needed = "a string" if self.type == "regex" else "an object with a schema"
        raise InvalidRequestError(
            f"The value of a grammar of type {self.type} must be {needed}.", "grammar"
        )


class TgiParameters(WireModel):
    max_new_tokens: int | None = Field(default=None, gt=0)
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, gt=0)
    top_k: int | None = Field(default=None, gt=0)
    top_p: float | None = Field(default=None, gt=0, lt=1)
    typical_p: float | None = Field(default=None, gt=0, lt=1)
    repetition_penalty: float | None = Field(default=None, gt=0)
    frequency_penalty: float = 0.0
    stop: WireList[str] | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**64)
    truncate: int | None = Field(default=None, gt=0)
    return_full_text: bool | None = None
    best_of: Annotated[int, Field(ge=0), AfterValidator(lambda count: count or 1)] = 1
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    grammar: GrammarParameter | None = None
    watermark: Unsupported = None
    adapter_id: str | None = None
    cache_salt: str | None = None  # ours

    @property
    def samples(self) -> bool:
        return any((self.do_sample, self.temperature, self.top_k, self.top_p, self.typical_p))

    @property
    def has_details(self) -> bool:
        return self.details or self.decoder_input_details

    def refuse_streaming(self) -> None:
        if self.best_of > 1 or self.decoder_input_details:
            name = "best_of" if self.best_of > 1 else "decoder_input_details"
            raise InvalidRequestError(f"{name} cannot be streamed. Use /generate.", name)


class TgiBody(WireModel):
    inputs: str
    parameters: TgiParameters = Field(default_factory=lambda: TgiParameters(do_sample=True))
    stream: bool = False

    def to_request(self, shows_logprobs: bool) -> Request:
        """TGI takes no defaults from the checkpoint."""
        given = self.parameters
        if given.best_of > 1 and not given.samples:
            raise InvalidRequestError("best_of needs sampling. Set do_sample.", "best_of")
        if given.return_full_text:
            charge_repeats(self.inputs, given.best_of, "inputs")
        scores: Json = {}
        if shows_logprobs or given.top_n_tokens or given.best_of > 1:
            scores["logprobs"] = given.top_n_tokens
        if given.decoder_input_details:
            scores["prompt_logprobs"] = 0
        params = SamplingParams(
            n=given.best_of,  # the reply lists the others too
            max_tokens=given.max_new_tokens,
            temperature=(given.temperature or 1.0) if given.samples else 0.0,
            top_k=given.top_k or 0,
            top_p=given.top_p or 1.0,
            min_p=0.0,
            typical_p=given.typical_p or 1.0,
            repetition_penalty=given.repetition_penalty or 1.0,
            frequency_penalty=given.frequency_penalty,
            seed=given.seed and _as_signed(given.seed),
            stop=given.stop,
            include_stop_str_in_output=True,
            truncate_prompt_tokens=given.truncate,
            structured_outputs=given.grammar.to_params() if given.grammar else None,
            cache_salt=given.cache_salt,
            **scores,
        )
        return Request(Text(self.inputs), params)


def _as_signed(seed: int) -> int:
    """The same 64 bits; but all ones would be -1, which asks for no seed."""
    return seed if seed < 2**63 else min(seed - 2**64, -2)
