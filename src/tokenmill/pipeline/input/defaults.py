"""What a checkpoint's generation config contributes to each job."""

import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.folder import Folder
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.jobs import Sampling
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.pipeline.special_tokens import specials_of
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
    seeds: random.Random | None = None  # for the requests that bring none
    stop_strings: Sequence[str] = ()  # likewise

    @classmethod
    def load(
        cls,
        settings: ModelConfig,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        stop_tokens: Sequence[str] = (),
    ) -> Self:
        overrides = settings.override_generation_config or {}
        config = {**_read_generation_config(checkpoint, settings.generation_config), **overrides}
        values = {name: config[name] for name in _NEUTRAL if config.get(name) is not None}
        try:
            max_tokens = SamplingParams(
                **values, max_tokens=config.get("max_new_tokens")
            ).max_tokens
        except InvalidRequestError as error:
            raise LoadError(f"In generation_config.json, {error} Correct that file.") from error
        if config.get("do_sample") is False and "temperature" not in overrides:
            values["temperature"] = 0.0

        model_config = {**checkpoint.read_json("config.json"), **checkpoint.config_overrides}
        listed = config.get("eos_token_id", model_config.get("eos_token_id"))
        end_ids = list(listed) if isinstance(listed, list) else [listed]
        if tokenizer and "eos_token" in tokenizer.named_tokens:
            end_ids.append(tokenizer.backend.token_to_id(tokenizer.named_tokens["eos_token"]))
        # A special token is no part of a reply's text, so as a string it would never match.
        special_ids = specials_of(tokenizer).id_of
        end_ids += map(special_ids.get, checkpoint.stop_strings)
        stop_strings = [stop for stop in checkpoint.stop_strings if stop not in special_ids]
        end_ids += map(tokenizer.backend.token_to_id, stop_tokens) if tokenizer else ()
        usable = frozenset(id for id in end_ids if isinstance(id, int) and 0 <= id < vocab_size)
        overridden = frozenset(overrides.keys() & _NEUTRAL)
        seeds = None if settings.seed is None else random.Random(settings.seed)
        return cls(_NEUTRAL | values, usable, max_tokens, overridden, seeds, stop_strings)

    def resolve(self, params: SamplingParams, vocab_size: int) -> Sampling:
        given = {name: value for name in _NEUTRAL if (value := getattr(params, name)) is not None}
        values = self.values | given
        if values["top_p"] == 0:  # which leaves only the likeliest token
            values |= {"temperature": 0.0, "top_p": 1.0}
            given["temperature"] = 0.0
        seed = params.seed
        if seed is None and self.seeds and not params.use_beam_search:
            seed = self.seeds.getrandbits(63)
        is_seeded = seed not in (None, _UNSEEDED)
        return Sampling(
            seed=int(seed or 0) % 2**64 if is_seeded else secrets.randbits(64),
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


def _read_generation_config(checkpoint: Checkpoint, origin: str) -> dict[str, Any]:
    """The checkpoint's end tokens hold, wherever the sampling defaults come from."""
    own = checkpoint.read_json("generation_config.json")
    if origin == "auto":
        return own
    ends = {key: own[key] for key in own.keys() & {"eos_token_id"}}
    if origin == "vllm":
        return ends
    folder = Folder(Path(origin).expanduser())
    if not folder.find("generation_config.json"):
        raise LoadError(
            "--generation-config takes auto, vllm, or a folder that holds a "
            f"generation_config.json. {origin!r} is none of these."
        )
    return ends | folder.read_json("generation_config.json")
