"""What the tests of drafts from a model share."""

import contextlib
from dataclasses import replace
from unittest import mock

from tests.support.scoring import random_ids
from tokenmill import LLM, SamplingParams
from tokenmill.engine.drafts import LookupDrafter
from tokenmill.engine.speculation import speculator

_COMMON = SamplingParams(max_tokens=30, logprobs=2, ignore_eos=True)
PROMPTS = [random_ids(100), random_ids(270, seed=1), random_ids(7, seed=2)]
PARAMS = [
    replace(_COMMON, temperature=0),
    replace(_COMMON, temperature=0.9, seed=0, top_p=0.9, top_k=40, n=2),
    replace(_COMMON, seed=7, logit_bias={5: 9}, repetition_penalty=1.1),
]


@contextlib.contextmanager
def drafting_at_no_cost():
    """Tiny models would rightly back off. Yields each verified draft, with the ids before it."""
    verified, learn = [], speculator.Speculator._learn

    def record(self, draft, num_proposed, num_accepted):
        verified.append((draft.sequence.token_ids.tolist(), draft))
        learn(self, draft, num_proposed, num_accepted)

    with (
        mock.patch.multiple(speculator.Speculator, _cost_s=lambda *_: 0, _learn=record),
        mock.patch.object(speculator, "_TRIAL_SHARE", 1e6),
        mock.patch.object(LookupDrafter, "propose", lambda *_: ()),
    ):
        yield verified


def load(folder, **settings):
    return LLM(folder, **{"threads": 1} | settings)


def generate(llm, prompts, params):
    return [result.outputs for result in llm.generate(prompts, params, use_tqdm=False)]


def stats_of(llm):
    return llm._executor.model.source.stats
