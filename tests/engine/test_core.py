"""The scheduler and the step loop against a scripted backend, with the pages audited every step."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted_backend import POISON_ID, ScriptedBackend, logprob_of, next_token
from tokenmill.engine.core import EngineCore
from tokenmill.engine.drafts import LookupDrafter, NoDrafts
from tokenmill.engine.sequence import Task
from tokenmill.errors import GenerationError
from tokenmill.jobs import Generated, Job, Prefilled, Sampling


class Harness:
    def __init__(self, num_pages=100, max_num_seqs=8, max_step_tokens=64, drafter=NoDrafts):
        self.backend = ScriptedBackend(num_pages)
        self.core = EngineCore(self.backend, max_num_seqs, max_step_tokens)
        self.scheduler = self.core.scheduler
        self.limits = max_num_seqs, max_step_tokens
        self.drafter = drafter
        self.updates = {}

    def submit(self, prompt_ids, max_tokens=4, n=1, **options):
        options = {"generated_ids": ((),) * n, "num_logprobs": 0} | options
        job = Job(
            prompt_ids=prompt_ids, sampling=Sampling(seed=0), max_tokens=max_tokens, **options
        )
        updates = []
        task = Task(job, updates.append, self.drafter)
        self.updates[task] = updates
        self.scheduler.add(task)
        return task

    def step(self):
        if not self.scheduler.is_idle:
            self.core.step()
            step = self.backend.steps[-1]
            assert len(step.first_positions) <= self.limits[0]
            assert 0 < len(step.token_ids) <= self.limits[1]
        self.audit()

    def finish(self):
        for _ in range(5000):
            if self.scheduler.is_idle:
                return self.audit()
            self.step()
        raise AssertionError("the engine makes no progress")

    def audit(self):
        pool = self.scheduler.pool
        held = Counter(page for sequence in self.scheduler.running for page in sequence.page_ids)
        assert held == {page: count for page, count in enumerate(pool.ref_counts) if count}
        assert pool.num_available == pool.num_pages - len(held)
        assert not any(sequence.page_ids for sequence in self.scheduler.waiting)

    def output(self, task, choice=0):
        own = [u for u in self.updates[task] if isinstance(u, Generated) and u.choice == choice]
        return [token_id for update in own for token_id in update.token_ids]

    def rows_computed(self):
        return sum(len(step.token_ids) for step in self.backend.steps)


def expected_output(job, choice):
    token_ids = list(job.prompt_ids)
    for _ in range(job.max_tokens):
        token_ids.append(next_token(token_ids, choice))
        if token_ids[-1] in job.stop_ids:
            break
    return token_ids[len(job.prompt_ids) :]


jobs = st.fixed_dictionaries(
    {
        "prompt_ids": st.builds(
            lambda shared, own: [0, 1, 2] * shared + own,
            st.integers(0, 5),
            st.lists(st.integers(0, 2), min_size=1, max_size=8),
        ),
        "max_tokens": st.integers(0, 17),
        "n": st.integers(1, 3),
        "stop_ids": st.sampled_from([frozenset(), frozenset({5}), frozenset({2})]),
        "num_prompt_logprobs": st.sampled_from([None, None, 0]),
    }
)
cancellations = st.tuples(st.integers(0, 9), st.sampled_from([None, 0, 1]))


@settings(max_examples=300)
@given(
    actions=st.lists(
        st.one_of(jobs, jobs, st.integers(1, 6), cancellations), min_size=4, max_size=25
    ),
    num_pages=st.integers(10, 24),
    max_num_seqs=st.integers(1, 6),
    max_step_tokens=st.integers(1, 30),
    drafter=st.sampled_from([NoDrafts, LookupDrafter]),
)
def test_any_schedule_gives_each_job_its_solo_output(actions, **limits):
    harness, tasks, cancelled = Harness(**limits), [], set()
    for action in actions:
        if isinstance(action, dict):
            tasks.append(harness.submit(**action))
        elif isinstance(action, int):
            for _ in range(action):
                harness.step()
        elif tasks:
            task, choice = tasks[action[0] % len(tasks)], action[1]
            harness.core.cancel(task, choice)
            cancelled |= {(task, c) for c in range(3) if choice in (None, c)}
            harness.audit()
    harness.finish()

    for task in tasks:
        job, updates = task.job, harness.updates[task]
        assert [isinstance(u, Prefilled) for u in updates] == [i == 0 for i in range(len(updates))]
        if updates and job.num_prompt_logprobs is not None:
            ends = range(2, len(job.prompt_ids) + 1)
            scores = [score.logprob for score in updates[0].prompt_scores]
            assert scores == [logprob_of(job.prompt_ids[:end]) for end in ends]
        for choice in range(len(job.generated_ids)):
            output, expected = harness.output(task, choice), expected_output(job, choice)
            endings = [u.ended_by for u in updates[1:] if u.choice == choice and u.ended_by]
            if (task, choice) in cancelled:
                assert output == expected[: len(output)]
            else:
                is_stopped = bool(expected) and expected[-1] in job.stop_ids
                assert (output, endings) == (expected, ["stop_id" if is_stopped else "length"])


def test_a_long_prompt_does_not_stall_a_stream():
    harness = Harness(max_step_tokens=8)
    stream = harness.submit([1], max_tokens=50)
    harness.step()
    harness.submit([2] * 100)
    for _ in range(10):
        harness.step()
    assert len(harness.output(stream)) == 11


def test_choices_compute_the_prompt_once():
    harness = Harness()
    harness.submit(list(range(23)), max_tokens=2, n=5)
    harness.finish()
    assert harness.rows_computed() == 23 + 4 + 5


def test_a_cached_prompt_computes_only_its_last_page():
    harness = Harness()
    for _ in range(2):
        task = harness.submit(list(range(20)), max_tokens=1)
        harness.finish()
    assert harness.updates[task][0].num_cached_tokens == 16
    assert harness.rows_computed() == 20 + 4


def test_freed_pages_are_used_before_new_ones():
    harness = Harness()
    for token_id in range(20):
        harness.submit([token_id], max_tokens=2)
        harness.finish()
    assert len(harness.scheduler.pool.ref_counts) == 1


def test_the_newest_sequence_is_preempted():
    harness = Harness(num_pages=5)
    older, newer = harness.submit([1] * 4, max_tokens=14), harness.submit([2] * 4, max_tokens=14)
    for _ in range(14):
        harness.step()
    assert harness.scheduler.num_preemptions == 1
    assert len(harness.output(older)) == 14 > len(harness.output(newer))


def test_a_job_continues_from_its_own_earlier_output():
    harness = Harness()
    whole = harness.submit([0, 1, 2], max_tokens=12, n=2)
    harness.finish()
    first, second = harness.output(whole, 0), harness.output(whole, 1)
    resumed = harness.submit([0, 1, 2], max_tokens=12, generated_ids=(first[:5], second))
    harness.finish()
    assert (harness.output(resumed, 0), harness.output(resumed, 1)) == (first[5:], [])


def test_right_drafts_save_steps():
    plain, drafting = Harness(), Harness(drafter=LookupDrafter)
    for harness in (plain, drafting):
        harness.submit([0, 1, 2] * 5, max_tokens=100)
        harness.finish()
    assert len(drafting.backend.steps) < 0.8 * len(plain.backend.steps)


def test_a_crowd_gets_no_drafts():
    harness = Harness(drafter=LookupDrafter)
    for _ in range(8):
        harness.submit([0, 1, 2] * 2, max_tokens=10)
    harness.finish()
    assert harness.rows_computed() == 8 * (6 + 9)


def test_one_failure_fails_only_its_own_job():
    harness = Harness()
    poisoned = harness.submit([1, POISON_ID], n=2)
    deaf = harness.submit([1, 1], n=2)
    deaf.deliver = lambda update: 1 / 0
    bystander = harness.submit([1, 2])
    harness.finish()
    assert [type(update) for update in harness.updates[poisoned]] == [GenerationError]
    assert harness.output(bystander) == expected_output(bystander.job, 0)
