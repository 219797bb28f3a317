"""A backend whose "model" is a function of the tokens that it finds in a sequence's pages."""

import zlib
from dataclasses import replace

import numpy as np

from tokenmill.backends.base import Step, StepOutput

POISON_ID = 666
OUT_OF_MEMORY_ID = 667
NUM_PICKED_IDS = 7  # prompts may hold higher ones


def next_token(token_ids, choice):
    """Mostly a short cycle, so that drafts are sometimes right, yet sensitive to every token."""
    digest = zlib.crc32(bytes(t % 256 for t in [*token_ids, choice]))
    return (token_ids[-1] + 1) % 3 if digest % 5 else digest % NUM_PICKED_IDS


def logprob_of(token_ids):
    return -float(zlib.crc32(bytes(t % 256 for t in token_ids)) % 1000)


def likeliest_after(token_ids):
    """Ids and logprobs for a beam."""
    logprobs = [logprob_of([*token_ids, id]) / 256 for id in range(NUM_PICKED_IDS)]
    order = np.argsort(np.negative(logprobs), kind="stable")
    return order, np.take(logprobs, order)


class ScriptedBackend:
    def __init__(self, num_pages, page_tokens=4):
        self.num_pages = num_pages
        self.page_tokens = page_tokens
        self.slots = np.full((num_pages, page_tokens), 99)
        self.steps = []

    def launch(self, step):
        self.steps.append(step)
        return self

    def result(self, masks=None):
        step = self.steps[-1]
        for source, target in step.page_copies.reshape(-1, 2):
            self.slots[target] = self.slots[source]
        places = [
            (step.page_ids[step.page_starts[s] : step.page_starts[s + 1]], first + i)
            for s, first in enumerate(step.first_positions)
            for i in range(step.row_starts[s + 1] - step.row_starts[s])
        ]
        for token_id, (pages, position) in zip(step.token_ids, places, strict=True):
            self.slots[pages[position // self.page_tokens], position % self.page_tokens] = token_id

        num_picks = len(step.picks)
        output = StepOutput(
            np.zeros(num_picks, int),
            np.zeros(num_picks),
            np.ones(num_picks, int),
            np.zeros((num_picks, NUM_PICKED_IDS), int),
            np.zeros((num_picks, NUM_PICKED_IDS)),
            failures={
                s: "Out of memory."
                for s, rows in enumerate(np.split(step.token_ids, step.row_starts[1:-1]))
                if OUT_OF_MEMORY_ID in rows
            },
        )
        for i, pick in enumerate(step.picks):
            pages, position = places[pick["row"]]
            seen = self.slots[pages].flatten()[: position + 1].tolist()
            token_id = pick["given_id"] if pick["is_given"] else _sample(step, i, seen, masks)
            if token_id is None or POISON_ID in seen:
                output.logprobs[i] = np.nan
                continue
            output.token_ids[i], output.logprobs[i] = token_id, logprob_of([*seen, int(token_id)])
            if pick["num_top"]:
                output.top_ids[i], output.top_logprobs[i] = likeliest_after(seen)
        return output


def _sample(step, index, seen, masks):
    """The first id from `next_token` on that is neither masked nor biased away."""
    pick = step.picks[index]
    first = next_token(seen, int(pick["choice"]))
    banned_ids = step.bias_ids[pick["bias_start"] : pick["bias_end"]].tolist()
    mask = int(masks[index, 0]) if pick["is_masked"] else -1
    in_turn = [(first + i) % NUM_PICKED_IDS for i in range(NUM_PICKED_IDS)]
    return next((id for id in in_turn if mask >> id & 1 and id not in banned_ids), None)


class ScriptedQueue(ScriptedBackend):
    """The same model, as a `QueuedBackend` that insists on the order of its calls."""

    def __init__(self, num_pages):
        super().__init__(num_pages)
        self.rows = self.output = None
        self.num_ahead = 0  # passes that were queued while a step was unread
        self.is_closed = False

    def forward(self, rows):
        assert self.rows is None
        token_ids = [self.output.token_ids[~id] if id < 0 else id for id in rows.token_ids]
        self.rows = replace(rows, token_ids=np.array(token_ids))
        self.num_ahead += self.output is not None

    def sample(self, picks, masks):
        assert self.output is None and (picks.history_ids >= 0).all()
        self.output = self.launch(Step(**vars(self.rows), **vars(picks))).result(masks)
        self.rows = None

    def read(self):
        output, self.output = self.output, None
        return output

    def on_failure(self, report):
        self.report = report

    def close(self):
        self.is_closed = True
