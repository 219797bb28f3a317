"""The fields that every request to a model shares: `model`, `keep_alive` and `options`."""

import math
import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field

from tokenmill.core.sampling_params import SamplingParams
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.pipeline.special_tokens import specials_of
from tokenmill.server.api.wire import WireList, WireModel

_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS_S)})", re.ASCII)
_DURATION = re.compile(rf"[-+]?(?:{_NUMBER}|(?:{_PART.pattern})+)", re.ASCII)
_MAX_DURATION_CHARACTERS = 64
_FOR_EVER_S = 1e9


def _to_seconds(value: float | str) -> float:
    """A number of seconds, or a duration in Go's syntax. A negative one is infinite."""
    if isinstance(value, str):
        if len(value) > _MAX_DURATION_CHARACTERS or not _DURATION.fullmatch(value):
            raise ValueError("this must be seconds, or a duration such as 5m or 1h30m")
        parts = [float(number) * _UNITS_S[unit] for number, unit in _PART.findall(value)]
        value = sum(parts) * (-1 if value[0] == "-" else 1) if parts else float(value)
    return value if 0 <= value < _FOR_EVER_S else math.inf


class Options(WireModel):
    # They tune Ollama's own engine. Here, every request gets the model's whole context.
    ignored_fields: ClassVar = frozenset(
        {"num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa"}
        | {"use_mmap", "use_mlock", "low_vram", "f16_kv", "logits_all", "vocab_only"}
        | {"embedding_only", "mirostat", "mirostat_tau", "mirostat_eta", "tfs_z"}
        | {"penalize_newline"}
    )

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float = 1.0
    seed: int | None = None
    num_predict: int | None = None
    stop: str | WireList[str] | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None  # 0 turns the penalty off; otherwise all tokens count
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def to_params(self, model: Pipeline, **others: Any) -> SamplingParams:
        """Where Ollama takes 0 or less for "no limit" or "off", so does this."""
        return SamplingParams(
            temperature=self.temperature and max(self.temperature, 0),
            top_k=self.top_k and max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            seed=self.seed,
            max_tokens=self.num_predict if (self.num_predict or 0) > 0 else None,
            repetition_penalty=1.0 if self.repeat_last_n == 0 else self.repeat_penalty or None,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            **self._stops(model),
            **others,
        )

    def _stops(self, model: Pipeline) -> dict[str, Any]:
        """A special token is no part of a reply's text, so as a string it would never match."""
        if self.stop is None:
            return {}
        stops = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        special_ids = specials_of(model.prompts.tokenizer).id_of if stops else {}
        return {
            "stop": [stop for stop in stops if stop not in special_ids],
            "stop_token_ids": [special_ids[stop] for stop in stops if stop in special_ids] or None,
        }


class ModelBody(WireModel):
    model: str
    keep_alive: Annotated[float | str, AfterValidator(_to_seconds)] | None = None
    options: Options = Field(default_factory=Options)

    @property
    def keep_alive_s(self) -> float | None:
        return None if self.keep_alive is None else float(self.keep_alive)
