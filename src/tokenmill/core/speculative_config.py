"""vLLM's --speculative-config. No key of it can change a reply."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from tokenmill.core.errors import LoadError
from tokenmill.core.log_once import warn_once

MAX_SPECULATIVE_TOKENS = 64
_FLAG = "--speculative-config"


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: Literal["draft_model", "mtp"]
    num_speculative_tokens: int = 8  # the most in one draft; the engine chooses how many
    # Of a draft model.
    model: str = ""
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self | None:
        """None unless it asks for drafts from a model, in a way that is built."""
        values = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in given.items()
            if value is not None
        }
        for key, value in values.items():
            _check_value(key, value)
        method = _method_of(values.pop("method", ""), values.get("model", ""))
        if method not in ("draft_model", "mtp"):
            if values and not method.startswith("ngram"):
                warn_once(f"{_FLAG} is ignored: its method must be draft_model, mtp or ngram.")
            return None
        if method == "draft_model" and not values.get("model"):
            raise LoadError(f'{_FLAG} needs a "model" to draft with, or "method": "mtp".')
        for key in values.keys() - {each.name for each in fields(cls)}:
            warn_once(f"{key!r:.80} in {_FLAG} is ignored.")
            del values[key]
        return cls(method="mtp" if method == "mtp" else "draft_model", **values)


def _method_of(method: str, model: str) -> str:
    """As in vLLM, a model's name tells the method where none is given."""
    if method:
        return "mtp" if method.endswith("mtp") else method
    if model in ("ngram", "[ngram]"):
        return "ngram"
    if any(word in model.lower() for word in ("eagle3", "eagle-", "medusa")):
        return "eagle"
    return "draft_model" if model else ""


def _check_value(key: str, value: object) -> None:
    most = {"num_speculative_tokens": MAX_SPECULATIVE_TOKENS, "max_model_len": 2**31}.get(key)
    if most and not (type(value) is int and 0 < value <= most):
        raise LoadError(f"In {_FLAG}, {key} is a whole number from 1 to {most}, not {value!r:.80}.")
    if key in ("method", "model", "revision", "quantization") and not isinstance(value, str):
        raise LoadError(f"In {_FLAG}, {key} takes text, not {value!r:.80}.")
