"""The samplers' slow twin."""

from collections import Counter

import numpy as np


def slow_probabilities(logits, row, prompt=(), generated=(), bias=None):
    logits = np.array(logits, np.float64)
    for token_id, value in (bias or {}).items():
        logits[token_id] += value
    for token_id in {*prompt, *generated}:
        is_positive = logits[token_id] > 0
        logits[token_id] *= row.repetition_penalty ** (-1 if is_positive else 1)
    for token_id, count in Counter(generated).items():
        logits[token_id] -= row.frequency_penalty * count + row.presence_penalty
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order] - logits.max()) / row.temperature)
    weights[weights < row.min_p] = 0
    weights[row.top_k or len(weights) :] = 0
    weights[np.cumsum(weights) - weights >= row.top_p * weights.sum()] = 0
    if row.typical_p < 1:
        kept = weights[weights > 0] / weights.sum()
        distances = np.abs(np.log(kept) - kept @ np.log(kept))
        nearest = np.argsort(distances)
        farthest = distances[nearest[(np.cumsum(kept[nearest]) < row.typical_p).sum()]]
        weights[np.flatnonzero(distances > farthest)] = 0
    return (weights / weights.sum())[np.argsort(order)]


def draws(row, count, counter="position"):
    return [row._replace(**{counter: value}) for value in range(count)]


def assert_follows(token_ids, probabilities):
    counts = np.bincount(token_ids, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(token_ids)
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 3).all()
