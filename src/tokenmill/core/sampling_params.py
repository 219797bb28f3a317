"""How a caller wants tokens to be generated, and the range of each parameter."""

import functools
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.vllm.fates import Table
from tokenmill.core.vllm.keywords import SAMPLING_KEYWORDS, STRUCTURED_OUTPUT_KEYWORDS

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_LISTED_IDS = 2**18  # in `logit_bias` or `stop_token_ids`
MAX_REGEX_CHARACTERS = 2**13
MAX_GRAMMAR_CHARACTERS = 2**16  # also of all choices together
MAX_SALT_CHARACTERS = 1024

_INT64_MAX = 2**63 - 1
_Class = TypeVar("_Class", bound=type[Any])


@dataclass(frozen=True)
class _Range:
    lowest: float
    highest: float = math.inf
    is_whole: bool = False
    excludes_lowest: bool = False

    def check(self, name: str, value: Any) -> None:
        is_number = isinstance(value, numbers.Integral if self.is_whole else numbers.Real)
        if (
            is_number
            and not isinstance(value, bool)
            and self.lowest <= value <= self.highest
            and not (self.excludes_lowest and value == self.lowest)
        ):
            return
        kind = "a whole number" if self.is_whole else "a number"
        start = "above" if self.excludes_lowest else "from"
        raise InvalidRequestError(
            f"{name} must be {kind} {start} {self.lowest} up to {self.highest}, "
            f"not {reprlib.repr(value)}.",
            name,
        )


_RANGES = {
    "n": _Range(1, MAX_CHOICES, is_whole=True),
    "best_of": _Range(1, MAX_CHOICES, is_whole=True),
    "length_penalty": _Range(-100, 100),
    "temperature": _Range(0, 1_000_000),
    "top_p": _Range(0, 1),
    "top_k": _Range(-1, _INT64_MAX, is_whole=True),
    "min_p": _Range(0, 1),
    "typical_p": _Range(0, 1, excludes_lowest=True),
    "seed": _Range(-_INT64_MAX - 1, _INT64_MAX, is_whole=True),
    "frequency_penalty": _Range(-2, 2),
    "presence_penalty": _Range(-2, 2),
    "repetition_penalty": _Range(0, 1_000_000, excludes_lowest=True),
    "max_tokens": _Range(0, _INT64_MAX, is_whole=True),
    "min_tokens": _Range(0, _INT64_MAX, is_whole=True),
    "logprobs": _Range(0, MAX_LOGPROBS, is_whole=True),
    "prompt_logprobs": _Range(0, MAX_LOGPROBS, is_whole=True),
    "truncate_prompt_tokens": _Range(-1, _INT64_MAX, is_whole=True),
    "thinking_token_budget": _Range(-1, _INT64_MAX, is_whole=True),
}
_NEVER_NONE = (
    "n",
    "length_penalty",
    "typical_p",
    "frequency_penalty",
    "presence_penalty",
    "min_tokens",
)
_TOKEN_ID = _Range(0, 2**31 - 1, is_whole=True)


def _also_takes(table: Table) -> Callable[[_Class], _Class]:
    """Lets a dataclass's constructor take the keywords in `table`, beside its fields."""

    def decorate(cls: _Class) -> _Class:
        construct, names = cls.__init__, {each.name for each in fields(cls)}

        @functools.wraps(construct)
        def translate_and_construct(self: object, **keywords: Any) -> None:
            construct(self, **table.translate(keywords, names))

        cls.__init__ = translate_and_construct
        return cls

    return decorate


@_also_takes(STRUCTURED_OUTPUT_KEYWORDS)
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that a reply must have. Exactly one of the first five is given."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema, as data or as text
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    whitespace_pattern: str | None = None  # between the tokens of JSON

    def __post_init__(self) -> None:
        forms = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(form is not None for form in forms) != 1:
            fault = "exactly one of json, json_object, regex, choice and grammar"
        elif self.whitespace_pattern is not None and not self.is_json:
            fault = "a whitespace_pattern only for JSON"
        elif not _fit([self.regex or self.whitespace_pattern or ""], MAX_REGEX_CHARACTERS):
            fault = f"a regex as a string of up to {MAX_REGEX_CHARACTERS} characters"
        elif not _fit([self.grammar or ""], MAX_GRAMMAR_CHARACTERS):
            fault = f"a grammar as a string of up to {MAX_GRAMMAR_CHARACTERS} characters"
        elif self.choice is not None and not (
            self.choice and _fit(self.choice, MAX_GRAMMAR_CHARACTERS)
        ):
            fault = f"a choice as a list of strings, of up to {MAX_GRAMMAR_CHARACTERS} characters"
        else:
            return
        raise InvalidRequestError(f"A structured output takes {fault}.", "structured_outputs")

    @property
    def is_json(self) -> bool:
        return self.json is not None or self.json_object


@_also_takes(SAMPLING_KEYWORDS)
@dataclass(kw_only=True)  # not frozen, since scripts for vLLM assign to it
class SamplingParams:
    """How to generate. The names are vLLM's; docs/openai.md describes each.

    Where `temperature`, `top_p`, `top_k`, `min_p` or `repetition_penalty` is None, the
    checkpoint's generation config decides. A `max_tokens` of None fills the context, unless
    that config sets `max_new_tokens`.
    """

    n: int = 1
    best_of: int | None = None  # samples to draw, or beams to keep; the best `n` are returned
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float = 1.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None  # for chats; -1 is no limit
    cache_salt: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, allowed in _RANGES.items():
            if (value := getattr(self, name)) is not None or name in _NEVER_NONE:
                allowed.check(name, value)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) cannot exceed max_tokens ({self.max_tokens}).",
                "min_tokens",
            )
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequestError(
                "truncate_prompt_tokens must be positive, or -1 for as many as fit.",
                "truncate_prompt_tokens",
            )
        for name in ("logit_bias", "stop_token_ids"):
            if len(getattr(self, name) or ()) > MAX_LISTED_IDS:
                raise InvalidRequestError(f"{name} takes up to {MAX_LISTED_IDS} ids.", name)
        for token_id in self.stop_token_ids or ():
            _TOKEN_ID.check("stop_token_ids", token_id)
        for token_id, bias in (self.logit_bias or {}).items():
            _TOKEN_ID.check("logit_bias", token_id)
            _Range(-1e30, 1e30).check("logit_bias", bias)
        _check_phrases("stop", self.stop_strings)
        _check_phrases("bad_words", self.bad_words or ())
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise InvalidRequestError(
                "structured_outputs must be a StructuredOutputsParams.", "structured_outputs"
            )
        if self.cache_salt is not None and not (
            self.cache_salt and _fit([self.cache_salt], MAX_SALT_CHARACTERS)
        ):
            raise InvalidRequestError(
                f"cache_salt takes a string of 1 to {MAX_SALT_CHARACTERS} characters.", "cache_salt"
            )
        self._check_search()

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @property
    def num_samples(self) -> int:
        """How many replies are generated, to return `n` of them."""
        return self.n if self.use_beam_search else self.best_of or self.n

    def _check_search(self) -> None:
        if (self.best_of or self.n) < self.n:
            raise InvalidRequestError(
                f"best_of ({self.best_of}) cannot be less than n ({self.n}).", "best_of"
            )
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise InvalidRequestError(
                'early_stopping must be true, false or "never".', "early_stopping"
            )
        # Not temperature, which many clients always send, and which vLLM's beams ignore too.
        conflicts = {
            "top_p": self.top_p not in (None, 1),
            "top_k": self.top_k not in (None, -1, 0),
            "min_p": bool(self.min_p),
            "stop": bool(self.stop_strings),
        }
        for name in filter(conflicts.get, conflicts) if self.use_beam_search else ():
            raise InvalidRequestError(
                f"{name} cannot be combined with beam search. Leave out one of the two.", name
            )


def _are_strings(values: Sequence[Any]) -> bool:
    return not isinstance(values, str) and all(isinstance(value, str) for value in values)


def _fit(texts: Sequence[str], max_characters: int) -> bool:
    return _are_strings(texts) and sum(len(text) or 1 for text in texts) <= max_characters


def _check_phrases(name: str, phrases: Sequence[str]) -> None:
    if not (
        len(phrases) <= MAX_STOP_STRINGS
        and _are_strings(phrases)
        and all(0 < len(phrase) <= MAX_STOP_LENGTH for phrase in phrases)
    ):
        raise InvalidRequestError(
            f"{name} takes up to {MAX_STOP_STRINGS} strings, each of 1 to {MAX_STOP_LENGTH} "
            "characters.",
            name,
        )
