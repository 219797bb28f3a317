"""Drives any backend by hand through the things that a step can do with recurrent states."""

from dataclasses import replace

import numpy as np

from tests.support.scoring import backend_config, random_ids
from tokenmill.backends.base import SAMPLE_ROW, ForwardBatch, SampleRow, SamplingBatch, StateBatch
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.models.families import describe

TEXT = random_ids(7)


def open_config(folder, **settings):
    checkpoint = Checkpoint(folder)
    spec = describe(checkpoint.read_config())
    tensors = checkpoint.open_tensors(spec.optional_prefix)
    config = backend_config(spec.bind(tensors), tensors, 16, **settings)
    return replace(config, settings=replace(config.settings, max_num_seqs=2))


def _ints(values, *shape):
    return np.array(values, np.int32).reshape(-1, *shape)


def check_states(backend, assert_same):
    """Each of two slots has one page of keys and values, and there are four states."""
    size = backend.info.state_pages
    backend.allocate_cache(2 + 4 * size)
    states = 2 + np.random.default_rng(0).permutation(4 * size).reshape(4, size)

    def step(*chunks, saved=()):
        """A chunk is a state, a first position, an end, and the end of its drafts.

        `saved` pairs rows with states. Returns a logprob for each row.
        """
        own, firsts, ends, draft_ends = _ints(chunks, 4).T
        token_ids = [id for a, b in zip(firsts, draft_ends, strict=True) for id in TEXT[a:b]]
        saved_rows, saved_states = _ints(saved, 2).T
        backend.forward(
            ForwardBatch(
                _ints(token_ids),
                _ints([0, *np.cumsum(draft_ends - firsts)]),
                _ints(firsts),
                _ints(range(len(chunks))),
                _ints([(0, 0, 0, 0), (1, 0, 0, 1)], 4),
                *[_ints([], 2)] * 2,
                states=StateBatch(
                    _ints(states[[*own, *saved_states]], size),
                    _ints(ends - firsts),
                    _ints(saved_rows),
                ),
            )
        )
        rows = [SampleRow(row=i, is_given=True, wants_logprobs=True) for i in range(len(token_ids))]
        backend.sample(SamplingBatch([], _ints([], 2), np.array(rows, SAMPLE_ROW), _ints([])), None)
        return backend.read().logprobs

    expected = step((0, 0, 7, 7))
    assert len(set(expected)) == 7
    # Position 0 starts from nothing. The second sequence has drafts, and is saved on either side.
    both = step((0, 0, 1, 1), (1, 0, 3, 5), saved=[(2, 2), (5, 3)])
    assert_same(both, np.concatenate([expected[:1], expected[:5]]))
    assert_same(step((0, 1, 3, 3), (3, 5, 7, 7)), np.concatenate([expected[1:3], expected[5:]]))
    assert_same(step((2, 2, 3, 4), (1, 3, 5, 5)), np.concatenate([expected[2:4], expected[3:5]]))
    backend.close()
