"""Drives the engine's core by hand, on a scripted backend, and audits its pages every step."""

from collections import Counter

from tests.support.scripted_backend import NUM_SAMPLED_IDS, PAGE_TOKENS, ScriptedBackend
from tokenmill.core.config import ModelConfig
from tokenmill.core.jobs import Constraint, Generated, Job, Sampling
from tokenmill.engine.beams import Search
from tokenmill.engine.core import EngineCore
from tokenmill.engine.drafts import NoDrafts
from tokenmill.engine.grammar.compiler import GrammarCompiler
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
GRAMMARS = GrammarCompiler(LETTERS, NUM_SAMPLED_IDS)


def constraint(grammar, end_id=END_ID):
    return Constraint(grammar=grammar, end_ids=frozenset({end_id}), field="guided_grammar")


class Harness:
    def __init__(
        self,
        num_pages=100,
        max_num_seqs=8,
        max_step_tokens=64,
        drafter=NoDrafts,
        overlaps=False,
        windows=(None,),
        row_s=1e-6,
        state_pages=0,
    ):
        self.backend = ScriptedBackend(num_pages, windows, overlaps, state_pages=state_pages)
        config = ModelConfig(
            model="", max_num_seqs=max_num_seqs, max_num_batched_tokens=max_step_tokens
        )
        self.core = EngineCore(self.backend, config, self.backend.capacity, LETTERS.special_tokens)
        sharer = self.core.scheduler.sharer
        record_step = sharer.record_step
        sharer.record_step = lambda num_rows, duration_s: record_step(num_rows, num_rows * row_s)
        self.pool = self.core.cache.pool
        self.scheduler = self.core.scheduler
        self.limits = max_num_seqs, max_step_tokens
        self.drafter = drafter
        self.updates = {}

    def submit(self, prompt_ids, max_tokens=4, n=1, banned_sequences=(), penalty=1, **options):
        options = {"generated_ids": ((),) * n, "num_logprobs": 0} | options
        sampling = Sampling(seed=0, banned_sequences=banned_sequences, repetition_penalty=penalty)
        return self.start(
            Job(prompt_ids=prompt_ids, sampling=sampling, max_tokens=max_tokens, **options)
        )

    def start(self, job):
        matcher = job.constraint and GRAMMARS.start(job.constraint, job.stop_ids)
        search = Search(job, job.beams, NUM_SAMPLED_IDS) if job.beams and job.max_tokens else None
        updates = []
        group = SequenceGroup(job, updates.append, self.drafter, matcher, search)
        self.updates[group] = updates
        self.scheduler.add(group)
        return group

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
        pool, running = self.pool, self.scheduler.running
        held = Counter(page for sequence in running for page in self._visible_pages(sequence))
        assert held == {page: count for page, count in enumerate(pool.ref_counts) if count}
        assert pool.num_available == pool.num_pages - len(held)
        slots = {sequence.slot for sequence in running}
        assert len(slots) == len(running) and slots <= set(range(self.limits[0]))
        requests = set(self.scheduler.groups.values())
        assert running == {sequence for request in requests for sequence in request.running}
        assert sum(client.num_running for client in {r.client for r in requests}) == len(running)
        assert all(bool(r.waiting) == (r in r.client.queue) for r in requests)
        assert not any(sequence.page_tables for sequence in self.scheduler.waiting)

    def _visible_pages(self, sequence):
        """To any token of the page that it is filling."""
        page_start = sequence.num_computed_tokens // PAGE_TOKENS * PAGE_TOKENS
        for window, table in zip(self.backend.capacity.windows, sequence.page_tables, strict=True):
            yield from table[max(page_start + 1 - window, 0) // PAGE_TOKENS if window else 0 :]
        if states := self.core.cache.states:
            yield from states.pages_of(sequence)
            for saved in states._states[sequence].saved.values():
                yield from saved.tolist()

    def output(self, group, choice=0):
        own = [u for u in self.updates[group] if isinstance(u, Generated) and u.choice == choice]
        return [token_id for update in own for token_id in update.token_ids]

    def endings(self, group, choice=0):
        own = [u for u in self.updates[group] if isinstance(u, Generated) and u.choice == choice]
        return [update.ended_by for update in own if update.ended_by]

    def rows_computed(self):
        return sum(len(step.token_ids) for step in self.backend.steps)


def solo(job):
    """The job's output by choice, and how each ended, with pages to spare and no drafts."""
    harness = Harness(max_num_seqs=100)
    group = harness.start(job)
    harness.finish()
    return [
        (harness.output(group, c), harness.endings(group, c)) for c in range(len(job.generated_ids))
    ]
