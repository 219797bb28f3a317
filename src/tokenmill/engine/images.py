"""Encodes the images of running sequences between steps, and hands their rows to the steps."""

import time
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.base import (
    IMAGE_ROW,
    NO_IMAGES,
    Backend,
    Floats,
    ImageRows,
    Ints,
    PackedBatch,
)
from tokenmill.engine.scheduler import Chunk
from tokenmill.engine.sequence import Sequence
from tokenmill.models.vision.stages import Encoding, Stage
from tokenmill.models.vision.tower import Tower

# The latest features are kept, for a picture that comes again after other text.
_KEPT_FEATURE_BYTES = 128 * 2**20
_Key = tuple[str, bytes]  # a job's salt, and a tile's digest


@dataclass
class _Work:
    sequence: Sequence
    key: _Key
    encoding: Encoding
    stage: Stage


class ImageEncoder:
    """Runs one stage of one tile at a time. Beside other work, it takes half of the time."""

    def __init__(self, backend: Backend, tower: Tower) -> None:
        self._backend = backend
        self._tower = tower
        self._kept = OrderedDict[_Key, Floats]()
        self._kept_bytes = 0
        self._work: _Work | None = None
        self._num_tiles = 0
        self._rests_until = 0.0

    def advance(self, sequences: Collection[Sequence], is_alone: bool) -> Sequence | None:
        """The sequences lack features, and come oldest first. Returns one that has failed."""
        for sequence in sequences:
            while sequence.missing_tiles and (key := _next_key(sequence)) in self._kept:
                self._kept.move_to_end(key)
                sequence.features[sequence.missing_tiles.pop(0)] = self._kept[key]
        waiting = [sequence for sequence in sequences if sequence.missing_tiles]
        work = self._work
        if work and not (work.sequence in waiting and work.key == _next_key(work.sequence)):
            work = self._work = None
        started_at = time.monotonic()
        if not waiting or (started_at < self._rests_until and not is_alone):
            return None
        sequence = work.sequence if work else self._choose(waiting)
        try:
            self._work = self._run_stage(work or self._start(sequence))
        except MemoryError:
            self._work = None
            return sequence
        self._rests_until = 2 * time.monotonic() - started_at
        return None

    def _choose(self, waiting: list[Sequence]) -> Sequence:
        """In turn the oldest, so that none starves, and the one that is nearest to done."""
        self._num_tiles += 1
        return (
            waiting[0] if self._num_tiles % 2 else min(waiting, key=lambda s: len(s.missing_tiles))
        )

    def _start(self, sequence: Sequence) -> _Work:
        encoding = self._tower.encode(sequence.group.job.tiles[sequence.missing_tiles[0]].pixels)
        return _Work(sequence, _next_key(sequence), encoding, next(encoding))

    def _run_stage(self, work: _Work) -> _Work | None:
        graph, inputs = work.stage
        num_rows = len(inputs[0])
        batch = PackedBatch(
            np.array([0, num_rows], np.int32),
            np.zeros(num_rows, np.int32),
            rows=[np.ascontiguousarray(rows, np.float32) for rows in inputs],
        )
        try:
            work.stage = work.encoding.send(self._backend.encode(graph, batch))
        except StopIteration as end:
            work.sequence.features[work.sequence.missing_tiles.pop(0)] = end.value
            self._keep(work.key, end.value)
            return None
        return work

    def _keep(self, key: _Key, features: Floats) -> None:
        self._kept[key] = features
        self._kept_bytes += features.nbytes
        while self._kept_bytes > _KEPT_FEATURE_BYTES and len(self._kept) > 1:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes


def _next_key(sequence: Sequence) -> _Key:
    job = sequence.group.job
    return job.cache_salt, job.tiles[sequence.missing_tiles[0]].digest


def take_image_rows(chunks: list[Chunk], token_ids: Ints) -> ImageRows:
    """What images change in a step. A sequence gives up the features that it needs no more."""
    rows, features, num_features, end_row = None, [], 0, 0
    for chunk in chunks:
        sequence, first, end = chunk.sequence, chunk.first_position, chunk.end_position
        first_row, end_row = end_row, end_row + end - first + len(chunk.draft_ids)
        images = sequence.group.images
        if not (images and (sequence.features or images.rope_offsets is not None)):
            continue
        if rows is None:
            rows = np.zeros(len(token_ids), IMAGE_ROW)
            rows["feature"] = -1
        if images.rope_offsets is not None:
            steps = np.arange(first, first + end_row - first_row)
            offsets = images.rope_offsets.take(steps, 0, mode="clip")
            rows["rope_offsets"][first_row:end_row] = offsets
        for index in list(sequence.features):
            positions = sequence.group.job.tiles[index].positions
            start, stop = positions.searchsorted([first, end])
            if not stop:
                break
            own = positions[start:stop] + (first_row - first)
            rows["feature"][own] = np.arange(num_features, num_features := num_features + len(own))
            features.append(sequence.features[index][start:stop])
            if images.tower.max_joint_tokens:
                rows["num_ahead"][own] = positions[-1] - positions[start:stop]
            if images.tower.input_id is not None:
                token_ids[own] = images.tower.input_id
            if stop == len(positions):
                del sequence.features[index]
    if rows is None:
        return NO_IMAGES
    return ImageRows(rows, np.vstack(features) if features else NO_IMAGES.features)
