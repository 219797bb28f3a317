"""Turns a job into calls, and refuses what the upstream would not honour."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import Constraint, Job
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.pipeline.tokenizer import Tokenizer
from tokenmill.upstreams.layout import Call, Layout

# An upstream has defaults of its own for these, so they are sent even where they change nothing.
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}


class CallMaker:
    def __init__(self, layout: Layout, tokenizer: Tokenizer, end_ids: Set[int]) -> None:
        self._layout = layout
        self._tokenizer = tokenizer
        self._end_tokens = {id: tokenizer.decode([id]) for id in sorted(end_ids)}
        added = tokenizer.encode("a", add_special_tokens=True) if layout.adds_bos else []
        self._added_ids = list(itertools.takewhile(tokenizer.special_tokens.__contains__, added))

    def check(self, job: Job) -> None:
        for name, value in self._sampling(job).items():
            is_default = name in (*_NEUTRAL, "seed") and name not in job.sampling.given
            if not (name in self._layout.parameters or is_default or value == _NEUTRAL.get(name)):
                raise _cannot_honour(name)
        if job.constraint and not (job.constraint.is_optional or self._form(job.constraint)):
            # Tools need a grammar only when a call is required.
            field = job.constraint.field
            raise _cannot_honour("tool_choice" if field == "tools" else field)
        if not self._layout.takes_ids:
            self._check_control_tokens(self._without_bos(job.prompt_ids))

    def calls(self, job: Job) -> list[Call]:
        sampling = {k: v for k, v in self._sampling(job).items() if k in self._layout.parameters}
        if job.constraint and (form := self._form(job.constraint)):
            fields = {field.name: getattr(form, field.name) for field in dataclasses.fields(form)}
            given = {name: v for name, v in fields.items() if v is not None and v is not False}
            sampling["structured_outputs"] = given
        if job.priority and "priority" in self._layout.parameters:  # it changes no reply
            sampling["priority"] = job.priority
        prompt: str | Sequence[int] = job.prompt_ids
        if not self._layout.takes_ids:
            prompt = self._tokenizer.decode(self._without_bos(job.prompt_ids))
        end_tokens = {} if "ignore_eos" in sampling else self._end_tokens
        calls = []
        for choice in range(len(job.generated_ids)):
            seed = {"seed": (sampling["seed"] + choice) % 2**63} if "seed" in sampling else {}
            calls.append(Call(prompt, sampling | seed, end_tokens))
        return calls

    def _sampling(self, job: Job) -> dict[str, Any]:
        sampling = job.sampling
        ignores_eos = not job.stop_ids.issuperset(self._end_tokens)
        words = {self._tokenizer.decode(ids) for ids in sampling.banned_sequences}
        unless_off = {
            "use_beam_search": job.beams is not None,
            "min_tokens": job.min_tokens,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "logit_bias": dict(sampling.logit_bias),
            "bad_words": sorted(words),
            "cache_salt": job.cache_salt,
            "ignore_eos": ignores_eos,
            "stop_token_ids": sorted(
                job.stop_ids.difference(() if ignores_eos else self._end_tokens)
            ),
        }
        unless_none = {
            "max_tokens": job.max_tokens,
            "temperature": sampling.temperature,
            "repetition_penalty": sampling.repetition_penalty,
            "logprobs": job.num_logprobs,
            "prompt_logprobs": job.num_prompt_logprobs,
        }
        if sampling.temperature:
            unless_none |= {
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "min_p": sampling.min_p,
                "typical_p": None if sampling.typical_p == 1 else sampling.typical_p,
                "seed": sampling.seed,
            }
        asked: dict[str, Any] = {name: value for name, value in unless_off.items() if value}
        return asked | {name: value for name, value in unless_none.items() if value is not None}

    def _form(self, constraint: Constraint) -> StructuredOutputsParams | None:
        """The constraint in terms that the upstream takes, if there are any."""
        if constraint.origin and self._layout.takes_constraint(constraint.origin):
            return constraint.origin
        if self._layout.takes_our_grammars:
            return StructuredOutputsParams(grammar=constraint.grammar)
        return None

    def _without_bos(self, prompt_ids: Sequence[int]) -> Sequence[int]:
        """The upstream's tokenizer puts it back."""
        num_added = len(self._added_ids)
        has_bos = list(prompt_ids[:num_added]) == self._added_ids
        return prompt_ids[num_added:] if has_bos else prompt_ids

    def _check_control_tokens(self, token_ids: Sequence[int]) -> None:
        """Ids tell a control token from its spelling. Text cannot."""
        tokenizer, specials = self._tokenizer, self._tokenizer.special_tokens
        read_back = tokenizer.encode(tokenizer.decode(token_ids), add_special_tokens=False)
        ours, theirs = (
            Counter(filter(specials.__contains__, ids)) for ids in (token_ids, read_back)
        )
        for token_id in theirs - ours:
            raise InvalidRequestError(
                f"The prompt spells the control token {specials[token_id].content}, and the "
                "upstream server, which takes only text, would obey it. Take it out.",
                "messages",
            )


def _cannot_honour(name: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{name} is not supported by the upstream server. Leave it out.",
        name,
        "unsupported_parameter",
    )
