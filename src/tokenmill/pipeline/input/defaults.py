"""What a checkpoint's generation config contributes to each job."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.jobs import Sampling
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.pipeline.tokenizer import Tokenizer

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_GREEDY_BELOW = 1e-5
_MAX_BIAS = 100
_UNSEEDED = -1  # as in vLLM


@dataclass(frozen=True)
class GenerationDefaults:
    values: dict[str, Any]
    end_ids: frozenset[int]
    max_tokens: int | None
    overridden: frozenset[str] = frozenset()  # by the server's settings; they count as given

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        stop_tokens: Sequence[str] = (),
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        overrides = overrides or {}
        config = {**checkpoint.read_json("generation_config.json"), **overrides}
        values = {name: config[name] for name in _NEUTRAL if config.get(name) is not None}
        try:
            max_tokens = SamplingParams(
                **values, max_tokens=config.get("max_new_tokens")
            ).max_tokens
        except InvalidRequestError as error:
            raise LoadError(f"In generation_config.json, {error} Correct that file.") from error
        if config.get("do_sample") is False and "temperature" not in overrides:
            values["temperature"] = 0.0

        listed = config.get("eos_token_id", checkpoint.read_json("config.json").get("eos_token_id"))
        end_ids = list(listed) if isinstance(listed, list) else [listed]
        if tokenizer and "eos_token" in tokenizer.named_tokens:
            end_ids.append(tokenizer.backend.token_to_id(tokenizer.named_tokens["eos_token"]))
        end_ids += map(tokenizer.backend.token_to_id, stop_tokens) if tokenizer else ()
        usable = frozenset(id for id in end_ids if isinstance(id, int) and 0 <= id < vocab_size)
        return cls(_NEUTRAL | values, usable, max_tokens, frozenset(overrides.keys() & _NEUTRAL))

    def resolve(self, params: SamplingParams, vocab_size: int) -> Sampling:
        given = {name: value for name in _NEUTRAL if (value := getattr(params, name)) is not None}
        values = self.values | given
        is_seeded = params.seed not in (None, _UNSEEDED)
        seed = params.seed if is_seeded else secrets.randbits(64)
        return Sampling(
            seed=int(seed or 0) % 2**64,
            temperature=values["temperature"] if values["temperature"] >= _GREEDY_BELOW else 0.0,
            top_p=values["top_p"],
            top_k=min(max(values["top_k"], 0), vocab_size),
            min_p=values["min_p"],
            typical_p=params.typical_p,
            repetition_penalty=values["repetition_penalty"],
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias={
                token_id: min(max(bias, -_MAX_BIAS), _MAX_BIAS)
                for token_id, bias in (params.logit_bias or {}).items()
            },
            given=self.overridden.union([*given, "seed"] if is_seeded else given),
        )
