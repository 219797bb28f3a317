"""vLLM's flat sampling fields."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.server.api.openai.constraints import ConstraintFields
from tokenmill.server.api.openai.unsupported import UNSUPPORTED, refuse_unsupported, unsupported
from tokenmill.server.api.wire import WireDict, WireList


class SamplingFields(ConstraintFields):
    """Only types are checked here. `SamplingParams` has the defaults and the ranges."""

    ignored_fields: ClassVar = frozenset(UNSUPPORTED)  # or refused

    n: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: WireDict[float] | None = None
    bad_words: WireList[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | WireList[str] | None = None
    stop_token_ids: WireList[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)

    @property
    def num_choices(self) -> int:
        return SamplingParams.n if self.n is None else self.n

    @property
    def sent_as(self) -> dict[str, str]:
        """The client's name for each parameter that it sent under another name than ours."""
        given = list(self.constraints())
        return {"structured_outputs": given[0]} if len(given) == 1 else {}

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        refuse_unsupported(self)
        if self.truncation_side == "right" and self.truncate_prompt_tokens is not None:
            raise unsupported("truncation_side")
        sent = {name: getattr(self, name) for name in self.model_fields_set & _PASSED_ON}
        if self.logit_bias:
            if not all(key.isdecimal() and len(key) <= 10 for key in self.logit_bias):
                raise InvalidRequestError("The keys of logit_bias must be token ids.", "logit_bias")
            sent["logit_bias"] = {int(key): bias for key, bias in self.logit_bias.items()}
        return SamplingParams(**sent | overrides, structured_outputs=self.to_structured_outputs())

    def refuse_streamed_search(self) -> None:
        """The best sequences are known only at the end."""
        if self.use_beam_search or (self.best_of or 0) > self.num_choices:
            name = "use_beam_search" if self.use_beam_search else "best_of"
            raise InvalidRequestError(
                f"{name} picks among finished sequences, so it cannot be streamed. Leave out one "
                f"of {name} and stream.",
                name,
            )


_PASSED_ON = SamplingFields.model_fields.keys() - {
    *ConstraintFields.model_fields,
    "priority",
    "truncation_side",
}
