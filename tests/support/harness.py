"""Drives the engine's core by hand, on a scripted backend, and audits its pages every step."""

from collections import Counter

from tests.support.scripted_backend import NUM_PICKED_IDS, ScriptedBackend, ScriptedQueue
from tokenmill.core.jobs import Constraint, Generated, Job, Sampling
from tokenmill.engine.beams import Search
from tokenmill.engine.core import EngineCore
from tokenmill.engine.drafts import NoDrafts
from tokenmill.engine.grammar.compiler import GrammarCompiler
from tokenmill.engine.overlap import OverlappedCore
from tokenmill.engine.sequence import SequenceGroup

END_ID = 6


class Letters:
    """The scripted backend's vocabulary."""

    tokens = (b"a", b"b", b"c", b"x", b"y", b"z", b"<end>")

    def __init__(self):
        self.special_tokens = {END_ID: None}

    def token_bytes(self, token_id):
        return self.tokens[token_id]

    def encode(self, text, add_special_tokens):
        return [self.tokens.index(letter.encode()) for letter in text if letter in "abcxyz"]

    def decode(self, token_ids):
        return b"".join(map(self.token_bytes, token_ids)).decode()


LETTERS = Letters()
GRAMMARS = GrammarCompiler(LETTERS, NUM_PICKED_IDS)


def constraint(grammar, end_id=END_ID):
    return Constraint(grammar=grammar, end_ids=frozenset({end_id}), field="guided_grammar")


class Harness:
    def __init__(
        self, num_pages=100, max_num_seqs=8, max_step_tokens=64, drafter=NoDrafts, overlaps=False
    ):
        self.backend = (ScriptedQueue if overlaps else ScriptedBackend)(num_pages)
        self.core = (OverlappedCore if overlaps else EngineCore)(
            self.backend, max_num_seqs, max_step_tokens
        )
        self.scheduler = self.core.scheduler
        self.limits = max_num_seqs, max_step_tokens
        self.drafter = drafter
        self.updates = {}

    def submit(self, prompt_ids, max_tokens=4, n=1, banned_sequences=(), **options):
        options = {"generated_ids": ((),) * n, "num_logprobs": 0} | options
        sampling = Sampling(seed=0, banned_sequences=banned_sequences)
        return self.start(
            Job(prompt_ids=prompt_ids, sampling=sampling, max_tokens=max_tokens, **options)
        )

    def start(self, job):
        matcher = job.constraint and GRAMMARS.start(job.constraint, job.stop_ids)
        search = Search(job, job.beams, NUM_PICKED_IDS) if job.beams and job.max_tokens else None
        updates = []
        task = SequenceGroup(job, updates.append, self.drafter, matcher, search)
        self.updates[task] = updates
        self.scheduler.add(task)
        return task

    def step(self):
        if not self.core.is_idle:
            self.core.step()
            step = self.backend.steps[-1]
            assert len(step.first_positions) <= self.limits[0]
            assert 0 < len(step.token_ids) <= self.limits[1]
        self.audit()

    def finish(self):
        for _ in range(5000):
            if self.core.is_idle:
                return self.audit()
            self.step()
        raise AssertionError("the engine makes no progress")

    def audit(self):
        pool = self.scheduler.pool
        held = Counter(page for sequence in self.scheduler.running for page in sequence.page_ids)
        assert held == {page: count for page, count in enumerate(pool.ref_counts) if count}
        assert pool.num_available == pool.num_pages - len(held)
        assert len(self.scheduler.running) <= self.limits[0]
        assert not any(sequence.page_ids for sequence in self.scheduler.waiting)

    def output(self, task, choice=0):
        own = [u for u in self.updates[task] if isinstance(u, Generated) and u.choice == choice]
        return [token_id for update in own for token_id in update.token_ids]

    def endings(self, task, choice=0):
        own = [u for u in self.updates[task] if isinstance(u, Generated) and u.choice == choice]
        return [update.ended_by for update in own if update.ended_by]

    def rows_computed(self):
        return sum(len(step.token_ids) for step in self.backend.steps)


def solo(job):
    """The job's output by choice, and how each ended, with room to spare and no drafts."""
    harness = Harness(max_num_seqs=100)
    task = harness.start(job)
    harness.finish()
    return [
        (harness.output(task, c), harness.endings(task, c)) for c in range(len(job.generated_ids))
    ]
