"""The fields that chat and text completions share."""

from typing import Any

from pydantic import Field

from tokenmill.dialects.wire import WireDict, WireList, WireModel
from tokenmill.errors import InvalidRequestError
from tokenmill.request import SamplingParams

# Parameters of OpenAI's and vLLM's that are not built, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template": (),
    "documents": ([],),
    "early_stopping": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "infilling": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prediction": (),
    "priority": (0,),
    "prompt_embeds": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "suffix_first": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncation_side": ("left",),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_PASSED_ON = (
    SamplingParams.__dataclass_fields__.keys()
    - {"logit_bias", "logprobs", "max_tokens"}
    - _UNSUPPORTED.keys()
)


class StreamOptions(WireModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelBody(WireModel):
    model: str | None = None

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise InvalidRequestError(
                    f"{name} is not supported. Leave it out.", name, "unsupported_parameter"
                )


class GenerationBody(ModelBody):
    """Only types are checked here. `SamplingParams` checks ranges, for every front door."""

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: WireDict[float] = Field(default_factory=dict)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    stop: str | WireList[str] | None = None
    stop_token_ids: WireList[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    echo: bool = False

    def sampling_params(
        self, logprobs: int | bool, default_max_tokens: int | None
    ) -> SamplingParams:
        """`logprobs` is a count, or a switch that `top_logprobs` gives the count for."""
        self.refuse_unsupported()
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequestError(
                "best_of other than n is not supported. Leave it out.", "best_of"
            )
        if self.top_logprobs and logprobs is not True and logprobs != self.top_logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if not all(key.isdecimal() and len(key) <= 10 for key in self.logit_bias):
            raise InvalidRequestError("The keys of logit_bias must be token ids.", "logit_bias")

        sent_as = {}  # parameters that came under another name
        max_tokens = default_max_tokens if self.max_tokens is None else self.max_tokens
        if self.max_completion_tokens is not None:
            max_tokens, sent_as["max_tokens"] = self.max_completion_tokens, "max_completion_tokens"
        num_top = None if logprobs is False else logprobs
        if logprobs is True:
            num_top, sent_as["logprobs"] = self.top_logprobs or 0, "top_logprobs"
        try:
            if max_tokens is not None and max_tokens < (0 if self.echo else 1):
                raise InvalidRequestError(
                    "max_tokens must be at least 1, or 0 with echo.", "max_tokens"
                )
            return SamplingParams(
                **{name: getattr(self, name) for name in _PASSED_ON},
                logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
                logprobs=num_top,
                max_tokens=max_tokens,
            )
        except InvalidRequestError as error:
            if error.field not in sent_as:
                raise
            name = sent_as[error.field]
            raise InvalidRequestError(str(error).replace(error.field, name, 1), name) from None
