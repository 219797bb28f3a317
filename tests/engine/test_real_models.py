"""Grammars and beams on real kernels, through the engine's own interface."""

import json
import queue
from dataclasses import replace

import jsonschema
import psutil
import pytest

from tests.support.checkpoints import GPT2, SMOLLM, VOCAB_SIZE
from tests.support.drills import wait_until
from tests.support.scoring import random_ids
from tokenmill import LLM
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import BeamSearch, Constraint, Generated, Job, Sampling
from tokenmill.loader.load import load

GREEDY = Sampling(seed=0)


def run(engine, jobs):
    """The ids and scores of each choice of each job."""
    inboxes = [queue.SimpleQueue() for _ in jobs]
    for job, inbox in zip(jobs, inboxes, strict=True):
        engine.check(job)
        engine.submit(job, inbox.put)
    results = []
    for job, inbox in zip(jobs, inboxes, strict=True):
        choices, num_ended = [([], []) for _ in job.generated_ids], 0
        while num_ended < len(choices):
            if isinstance(update := inbox.get(timeout=200), Exception):
                raise update
            if isinstance(update, Generated):
                choices[update.choice][0].extend(update.token_ids)
                choices[update.choice][1].extend(update.scores)
                num_ended += bool(update.ended_by)
        results.append(choices)
    return results


@pytest.fixture
def start():
    engines = []

    def start_engine(model, **settings):
        engines.append(load(ModelConfig(model=str(model), threads=1, **settings)).model.source)
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.close()


def search(prompt_ids, max_tokens, beams, sampling=GREEDY, **options):
    choices = ((),) * beams.width
    return Job(
        prompt_ids=prompt_ids,
        sampling=sampling,
        max_tokens=max_tokens,
        beams=beams,
        generated_ids=choices,
        **options,
    )


def oracle_beams(oracle, job):
    import torch

    rows = oracle.generate(
        torch.tensor([job.prompt_ids]),
        do_sample=False,
        num_beams=job.beams.width,
        num_return_sequences=job.beams.width,
        length_penalty=job.beams.length_penalty,
        early_stopping=job.beams.early_stopping,
        max_new_tokens=job.max_tokens,
        min_new_tokens=job.min_tokens,
        repetition_penalty=job.sampling.repetition_penalty,
        bad_words_ids=job.sampling.banned_sequences or None,
        eos_token_id=sorted(job.stop_ids),
        pad_token_id=0,
    )[:, len(job.prompt_ids) :].tolist()
    ends = [next((i + 1 for i, id in enumerate(row) if id in job.stop_ids), None) for row in rows]
    return [row[:end] for row, end in zip(rows, ends, strict=True)]


def assert_beams_match_transformers(engine, model, jobs):
    import torch
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ours = [[token_ids for token_ids, _ in choices] for choices in run(engine, jobs)]
    assert ours == [oracle_beams(oracle, job) for job in jobs]
    return ours


def test_beams_are_those_of_transformers_on_gpt2(start):
    the_capital_of_france_is, full_stop = [464, 3139, 286, 4881, 318], 13
    job = search(the_capital_of_france_is, 12, BeamSearch(width=3), stop_ids=frozenset({full_stop}))
    assert_beams_match_transformers(start(GPT2, dtype="float32"), GPT2, [job])


def test_beams_follow_every_option_as_in_transformers(start, tiny):
    stop_ids = frozenset(range(2, VOCAB_SIZE, 4))
    jobs = [
        search(
            random_ids(5, seed),
            14,
            BeamSearch(width=2 + seed, length_penalty=penalty, early_stopping=early_stopping),
            stop_ids=stop_ids,
        )
        for seed, penalty in enumerate([1.5, 2.0, 0.0, -1.0])
        for early_stopping in (True, False, "never")
    ]
    engine = start(tiny("llama"), dtype="float32")
    ((plain_ids, _), *_), *_ = run(engine, [jobs[5]])
    jobs += [
        replace(jobs[9], min_tokens=6),
        replace(jobs[5], sampling=replace(GREEDY, repetition_penalty=1.5)),
        replace(jobs[5], sampling=replace(GREEDY, banned_sequences=[plain_ids[:2], [77]])),
    ]
    results = assert_beams_match_transformers(engine, tiny("llama"), jobs)
    assert results[0:12:3] != results[1:12:3] != results[2:12:3]  # by early_stopping
    assert results[9] != results[-3] and results[-2] != results[5] != results[-1]


def test_beams_are_exact_in_a_small_cache_and_report_true_logprobs(start, tiny):
    jobs = [search(random_ids(20 + i, i), 25, BeamSearch(width=5), num_logprobs=2) for i in (0, 1)]
    roomy = start(tiny("llama"))
    expected = [run(roomy, [job])[0] for job in jobs]
    assert run(start(tiny("llama"), kv_cache_memory="48KiB", max_num_seqs=3), jobs) == expected

    token_ids, scores = expected[0][-1]
    prompt_ids, inbox = [*jobs[0].prompt_ids, *token_ids], queue.SimpleQueue()
    scoring = Job(prompt_ids=prompt_ids, sampling=GREEDY, max_tokens=0, num_prompt_logprobs=2)
    roomy.submit(scoring, inbox.put)
    assert inbox.get(timeout=60).prompt_scores[-len(scores) :] == scores


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("logit_bias", {"sampling": replace(GREEDY, logit_bias={5: 1})}),
        ("presence_penalty", {"sampling": replace(GREEDY, presence_penalty=1)}),
        ("repetition_penalty", {"sampling": replace(GREEDY, repetition_penalty=0.5)}),
        ("tools", {"constraint": Constraint(grammar="", end_ids=frozenset({2}), field="tools")}),
        ("stop_token_ids", {"stop_ids": frozenset(range(300))}),
        ("n", {"generated_ids": ((),) * 3}),
        (None, {"generated_ids": ((5,),)}),
    ],
)
def test_what_cannot_work_with_beams_is_refused(start, tiny, field, change):
    with pytest.raises(InvalidRequestError, match=r"[Bb]eam") as caught:
        start(tiny("llama")).check(replace(search([5], 4, BeamSearch(width=2)), **change))
    assert caught.value.field == field


def test_constrained_replies_are_valid_and_exact(start):
    schema = {
        "type": "object",
        "properties": {
            "favourite_colours": {"type": "array", "items": {"enum": ["red"]}, "maxItems": 4},
            "émoji 🙂 <|im_end|>": {"type": "string", "maxLength": 5},
        },
        "required": ["favourite_colours", "émoji 🙂 <|im_end|>"],
        "additionalProperties": False,
        "x-guidance": {"whitespace_flexible": False},
    }
    end_ids = frozenset({2})
    job = Job(
        prompt_ids=[1, 100, 200],
        sampling=Sampling(seed=1, temperature=1.5, logit_bias={2: 100}),
        max_tokens=80,
        stop_ids=end_ids,
        generated_ids=((),) * 2,
        num_logprobs=1,
        constraint=Constraint(
            grammar=f"start: %json {json.dumps(schema)}", end_ids=end_ids, field=""
        ),
    )
    (expected,) = run(start(SMOLLM, speculation="off"), [job])
    cramped = start(SMOLLM, kv_cache_memory="2200KiB", max_num_batched_tokens=9)
    assert run(cramped, [job]) == [expected]
    vocabulary = cramped._grammars._vocabulary
    for token_ids, _ in expected:
        assert token_ids.index(2) == len(token_ids) - 1
        jsonschema.validate(json.loads(vocabulary.decode(token_ids[:-1])), schema)


def test_closing_an_llm_ends_its_threads_while_the_object_lives_on(tiny):
    llm = LLM(tiny("llama"), threads=5)
    num_threads = psutil.Process().num_threads()
    llm.close()
    wait_until(lambda: psutil.Process().num_threads() <= num_threads - 5)  # with the engine's
