"""Flattens a step's chunks into the backend's batches."""

from array import array
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.base import (
    NO_STATES,
    SAMPLE_ROW,
    ForwardBatch,
    Masks,
    SampleRow,
    SamplingBatch,
    SlotReset,
)
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.images import take_image_rows
from tokenmill.engine.scheduler import Chunk
from tokenmill.engine.sequence import Sequence

_GIVEN = -1  # the settings of rows that only score a token


def build_forward(chunks: list[Chunk], cache: CacheManager) -> ForwardBatch:
    token_ids, row_starts = array("i"), [0]
    for chunk in chunks:
        token_ids += chunk.sequence.token_ids[chunk.first_position : chunk.end_position]
        if chunk.draft_ids:
            token_ids.extend(chunk.draft_ids)
        row_starts.append(len(token_ids))
    adapters = [chunk.sequence.group.adapter_weights for chunk in chunks]
    ends = ((chunk.sequence, chunk.end_position, len(chunk.draft_ids)) for chunk in chunks)
    ids = np.array(token_ids, np.int32)
    return ForwardBatch(
        ids,
        np.array(row_starts, np.int32),
        np.array([chunk.first_position for chunk in chunks], np.int32),
        np.array([chunk.sequence.slot for chunk in chunks], np.int32),
        *cache.take_changes(),
        adapters=adapters if any(own is not None for own in adapters) else (),
        states=cache.states.plan_step(ends) if cache.states else NO_STATES,
        images=take_image_rows(chunks, ids),
    )


class SamplingSlots:
    """Keeps each slot's settings, so that a plain sample costs only its slot, row and position."""

    def __init__(self, num_slots: int) -> None:
        self._settings = np.zeros(num_slots + 1, SAMPLE_ROW)
        self._settings[_GIVEN] = SampleRow(is_given=True, wants_logprobs=True)

    def build(self, chunks: list[Chunk]) -> SamplingBatch:
        """Notes its samples in each chunk. A sequence that was removed since the pass has none."""
        resets: list[SlotReset] = []
        generated: list[int] = []
        samples: list[int] = []  # three numbers each: settings, row and position
        given: dict[int, tuple[int, int]] = {}  # by sample: given_id and num_top
        ranges: dict[int, tuple[int, ...]] = {}  # by sample
        listed_ids = array("i")
        end_row = 0
        for chunk in chunks:
            sequence, length, draft_ids = chunk.sequence, chunk.end_position, chunk.draft_ids
            group, slot, token_ids = sequence.group, sequence.slot, sequence.token_ids
            row_offset = end_row - chunk.first_position  # from a position to its row
            end_row = row_offset + length + len(draft_ids)
            if sequence.is_removed:
                continue
            if not group.is_prefilled:
                for position in range(length)[group.rows_to_score.start : group.rows_to_score.stop]:
                    num_top = group.job.num_prompt_logprobs or 0
                    given[len(samples) // 3] = token_ids[position + 1], num_top
                    samples += _GIVEN, row_offset + position, 0
                    chunk.num_scored += 1
            chunk.first_sample = len(samples) // 3
            if length < len(token_ids) or sequence.ended_by:
                continue
            # One for the last token, and one after each draft, as if the drafts before it held.
            chunk.num_sampled = 1 + len(draft_ids)
            if group.search:  # a beam only reports its likeliest tokens
                given[chunk.first_sample] = (
                    0,
                    group.search.num_top(token_ids, sequence.banned_ids()),
                )
                samples += _GIVEN, row_offset + length - 1, 0
                continue
            if not sequence.num_counted_tokens:
                resets.append(self._reset(sequence))
            if group.has_penalties:
                for token_id in token_ids[sequence.num_counted_tokens :]:
                    generated += slot, token_id
                sequence.num_counted_tokens = length
            samples += slot, row_offset + length - 1, length
            if draft_ids or length < group.min_length or group.bans.depends_on_context:
                for position in range(length, length + len(draft_ids)):
                    samples += slot, row_offset + position, position + 1
                for index in range(chunk.num_sampled):
                    ranges[chunk.first_sample + index] = _list_ids(chunk, index, listed_ids)

        # `take` would release the GIL, and the step would then wait for the event loop.
        rows = self._settings[samples[::3]]
        rows["row"], rows["position"] = samples[1::3], samples[2::3]
        if given:
            _set_fields(rows, ("given_id", "num_top"), given)
        if ranges:
            _set_fields(rows, ("drafts_start", "drafts_end", "banned_start", "banned_end"), ranges)
        counted = np.array(generated, np.int32).reshape(-1, 2)
        return SamplingBatch(resets, counted, rows, np.array(listed_ids, np.int32))

    def _reset(self, sequence: Sequence) -> SlotReset:
        group, job, sampling = sequence.group, sequence.group.job, sequence.group.job.sampling
        self._settings[sequence.slot] = SampleRow(
            seed=sampling.seed,
            choice=sequence.choice,
            slot=sequence.slot,
            wants_logprobs=job.num_logprobs is not None,
            num_top=job.num_logprobs or 0,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            typical_p=sampling.typical_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            is_masked=sequence.matcher is not None,
        )
        sequence.num_counted_tokens = len(group.prompt_ids)
        prompt_ids = np.asarray(group.prompt_ids if group.has_penalties else (), np.int32)
        return SlotReset(sequence.slot, *group.bias, prompt_ids)


def _set_fields(
    rows: NDArray[np.void], names: tuple[str, ...], values: Mapping[int, tuple[int, ...]]
) -> None:
    for name, column in zip(names, zip(*values.values(), strict=True), strict=True):
        rows[name][list(values)] = column


def _list_ids(chunk: Chunk, num_drafts: int, listed_ids: "array[int]") -> tuple[int, ...]:
    """Lists the drafts and the bans of the sample after `num_drafts`, and returns their ranges."""
    sequence, group, draft_ids = chunk.sequence, chunk.sequence.group, chunk.draft_ids[:num_drafts]
    drafts_start = len(listed_ids)
    if group.has_penalties:
        listed_ids.extend(draft_ids)
    banned_start = len(listed_ids)
    if not sequence.matcher:
        if chunk.end_position + num_drafts < group.min_length:
            listed_ids += group.stop_ids
        if group.bans.depends_on_context:
            listed_ids.extend(group.bans.after(sequence.token_ids, draft_ids))
    return drafts_start, banned_start, banned_start, len(listed_ids)


def compute_masks(chunks: list[Chunk], num_samples: int) -> Masks | None:
    """Only the rows of masked samples are written."""
    masks = None
    for chunk in chunks:
        sequence, draft_ids = chunk.sequence, chunk.draft_ids
        if not (matcher := sequence.matcher):
            continue
        if masks is None:
            masks = np.empty((num_samples, matcher.num_mask_words), np.uint32)
        for num_drafts in range(chunk.num_sampled):
            if num_drafts:
                matcher.try_draft(draft_ids[num_drafts - 1])
            may_stop = chunk.end_position + num_drafts >= sequence.group.min_length
            banned_ids = sequence.banned_ids(draft_ids[:num_drafts])
            matcher.fill_mask(masks[chunk.first_sample + num_drafts], may_stop, banned_ids)
    return masks
