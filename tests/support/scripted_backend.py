"""A backend whose "model" is a function of the tokens that it finds in a sequence's pages."""

import zlib
from collections import Counter

import numpy as np

from tokenmill.backends.base import BackendInfo, StepOutput
from tokenmill.engine.cache.capacity import Capacity

POISON_ID = 666
OUT_OF_MEMORY_ID = 667
PAGE_TOKENS = 4
NUM_SAMPLED_IDS = 7  # prompts may hold higher ones


def next_token(token_ids, choice):
    """Mostly a short cycle, so that drafts are sometimes right, yet sensitive to every token."""
    digest = zlib.crc32(bytes(t % 256 for t in [*token_ids, choice]))
    return (token_ids[-1] + 1) % 3 if digest % 5 else digest % NUM_SAMPLED_IDS


def logprob_of(token_ids):
    return -float(zlib.crc32(bytes(t % 256 for t in token_ids)) % 1000)


def likeliest_after(token_ids):
    """Ids and logprobs for a beam."""
    logprobs = [logprob_of([*token_ids, id]) / 256 for id in range(NUM_SAMPLED_IDS)]
    order = np.argsort(np.negative(logprobs), kind="stable")
    return order, np.take(logprobs, order)


class ScriptedBackend:
    """Insists on the order of its calls, and on right pages and penalty counts for every row.

    A token's cached value is its cache group, and all the tokens up to it. Each page of a
    recurrent state holds its place in the state, and all the tokens so far.
    """

    def __init__(
        self, num_pages, windows=(None,), can_overlap=False, max_model_len=20_000, state_pages=0
    ):
        self.info = BackendInfo(
            page_tokens=PAGE_TOKENS,
            page_bytes=1,
            state_pages=state_pages,
            free_bytes=num_pages,
            can_overlap=can_overlap,
        )
        self.capacity = Capacity(num_pages, max_model_len, windows)
        self.pages = [[None] * PAGE_TOKENS for _ in range(num_pages)]
        self.tables, self.slots = {}, {}
        self.steps, self.sampling_batches = [], []
        self.contexts = self.output = None
        self.num_ahead = 0  # passes that were queued while a step was unread
        self.is_closed = False

    def forward(self, batch):
        assert self.contexts is None and (self.output is None or self.info.can_overlap)
        self.steps.append(batch)
        self.num_ahead += self.output is not None
        writes = {tuple(place): page for *place, page in batch.page_writes.tolist()}
        assert len(writes) == len(batch.page_writes)
        self.tables |= writes
        for source, target in batch.page_copies:
            self.pages[target] = list(self.pages[source])
        self.contexts = []
        for s, slot in enumerate(batch.slots.tolist()):
            token_ids = batch.token_ids[batch.row_starts[s] : batch.row_starts[s + 1]].tolist()
            for position, id in enumerate(token_ids, batch.first_positions[s]):
                token_id = int(self.output.token_ids[~id]) if id < 0 else id
                self.contexts.append(self._attend(slot, position, token_id))
        if self.info.state_pages:
            self._update_states(batch)

    def sample(self, batch, masks):
        assert self.output is None
        self.sampling_batches.append(batch)
        for reset in batch.resets:
            self.slots[reset.slot] = reset, Counter()
        for slot, token_id in batch.generated.tolist():
            self.slots[slot][1][token_id] += 1
        count, last_rows = len(batch.rows), self.steps[-1].row_starts[1:] - 1
        self.output = output = StepOutput(
            np.zeros(count, int),
            np.zeros(count),
            np.ones(count, int),
            np.zeros((count, NUM_SAMPLED_IDS), int),
            np.zeros((count, NUM_SAMPLED_IDS)),
            failures={
                s: "Out of memory."
                for s, row in enumerate(last_rows)
                if OUT_OF_MEMORY_ID in self.contexts[row]
            },
        )
        for i, row in enumerate(batch.rows):
            seen = self.contexts[row["row"]]
            mask = int(masks[i, 0]) if row["is_masked"] else -1
            token_id = row["given_id"] if row["is_given"] else self._choose(batch, row, seen, mask)
            if token_id is None or POISON_ID in seen:
                output.logprobs[i] = np.nan
                continue
            output.token_ids[i], output.logprobs[i] = token_id, logprob_of([*seen, int(token_id)])
            if row["num_top"]:
                output.top_ids[i], output.top_logprobs[i] = likeliest_after(seen)
        self.contexts = None

    def read(self):
        output, self.output = self.output, None
        return output

    def on_failure(self, report):
        self.report = report

    def close(self):
        self.is_closed = True

    def _attend(self, slot, position, token_id):
        def page(group, place):
            return self.pages[self.tables[slot, group, place // PAGE_TOKENS]]

        earlier = page(0, position - 1)[(position - 1) % PAGE_TOKENS][1] if position else ()
        context = (*earlier, token_id)
        for group, window in enumerate(self.capacity.windows):
            page(group, position)[position % PAGE_TOKENS] = group, context
            # Of a long context, the oldest visible token and ten pages stand for the rest.
            first = max(position + 1 - window, 0) if window else 0
            for place in (first, *range(position - 1, max(first, position - 40), -PAGE_TOKENS)):
                assert page(group, place)[place % PAGE_TOKENS] == (group, context[: place + 1])
        return context

    def _update_states(self, batch):
        pages, num_kept_rows, saved_rows = batch.states
        assert len(set(pages.ravel())) == pages.size and (np.diff(saved_rows) > 0).all()
        for own, first_row in zip(pages, batch.row_starts[:-1], strict=False):
            if earlier := self.contexts[first_row][:-1]:
                assert [self.pages[page][0] for page in own] == [
                    (~place, earlier) for place in range(len(own))
                ]
        rows = [*(batch.row_starts[:-1] + num_kept_rows - 1), *saved_rows]
        for own, row in zip(pages, rows, strict=True):
            for place, page in enumerate(own):
                self.pages[page] = [(~place, self.contexts[row])] * PAGE_TOKENS

    def _choose(self, batch, row, seen, mask):
        """The first id from `next_token` on that is neither masked, banned nor biased away."""
        reset, counts = self.slots[row["slot"]]
        assert row["position"] == len(seen)
        if row["repetition_penalty"] != 1:
            drafts = batch.listed_ids[row["drafts_start"] : row["drafts_end"]].tolist()
            prompt_ids = tuple(reset.prompt_ids.tolist())
            assert seen[: len(prompt_ids)] == prompt_ids
            assert counts + Counter(drafts) == Counter(seen[len(prompt_ids) :])
        banned_ids = {*reset.bias_ids, *batch.listed_ids[row["banned_start"] : row["banned_end"]]}
        first = next_token(seen, int(row["choice"]))
        in_turn = [(first + i) % NUM_SAMPLED_IDS for i in range(NUM_SAMPLED_IDS)]
        return next((id for id in in_turn if mask >> id & 1 and id not in banned_ids), None)
