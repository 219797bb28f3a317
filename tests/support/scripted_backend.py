"""A backend whose "model" is a function of the tokens that it finds in a sequence's pages."""

import zlib

import numpy as np

from tokenmill.backends.step import StepOutput

POISON_ID = 666


def next_token(token_ids, choice):
    """Mostly a short cycle, so that drafts are sometimes right, yet sensitive to every token."""
    digest = zlib.crc32(bytes(t % 256 for t in [*token_ids, choice]))
    return (token_ids[-1] + 1) % 3 if digest % 5 else digest % 7


def logprob_of(token_ids):
    return -float(zlib.crc32(bytes(t % 256 for t in token_ids)) % 1000)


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

        token_ids, logprobs = [], []
        for pick in step.picks:
            pages, position = places[pick["row"]]
            seen = self.slots[pages].flatten()[: position + 1].tolist()
            sampled = next_token(seen, int(pick["choice"]))
            token_ids.append(int(pick["given_id"]) if pick["is_given"] else sampled)
            logprobs.append(np.nan if POISON_ID in seen else logprob_of([*seen, token_ids[-1]]))
        no_top = np.zeros((len(token_ids), 0))
        ranks = np.ones(len(token_ids), int)
        return StepOutput(np.array(token_ids, int), np.array(logprobs), ranks, no_top, no_top)
