"""Flattens a plan into a backend's step, and splits the step's output by chunk again."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.base import (
    SAMPLE_ROW,
    ForwardBatch,
    Masks,
    SampleRow,
    SamplingBatch,
    Step,
    StepOutput,
)
from tokenmill.core.jobs import Score
from tokenmill.engine.scheduler import Chunk, SchedulerOutput
from tokenmill.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a step found for one chunk."""

    chunk: Chunk
    prompt_scores: list[Score]
    # The sampled token, and one more for each draft that it confirmed. A beam samples nothing,
    # and has one score, for the likeliest tokens in it.
    token_ids: list[int]
    scores: list[Score]
    failure: str | None = None


class StepBuilder:
    """A sequence may be removed between any two calls. It is then left out of the later ones."""

    def __init__(self, plan: SchedulerOutput) -> None:
        self.plan = plan
        self._row_starts = [0]
        self._picks: list[SampleRow] = []
        # Per chunk: the picks that score the prompt, and those that sample.
        self._pick_ranges: list[tuple[range, range]] = []
        self._history_ids = array("i")
        self._bias_ids = array("i")
        self._bias_values = array("f")

    def build(self) -> Step:
        return Step(**vars(self.build_rows()), **vars(self.build_picks()))

    def build_rows(self) -> ForwardBatch:
        token_ids, page_ids = array("i"), array("i")
        row_starts, page_starts, first_positions = self._row_starts, [0], []
        for chunk in self.plan.chunks:
            sequence = chunk.sequence
            first = sequence.num_computed_tokens
            token_ids += sequence.token_ids[first : first + chunk.num_tokens]
            token_ids.extend(chunk.draft_ids)
            page_ids += sequence.page_ids
            first_positions.append(first)
            row_starts.append(len(token_ids))
            page_starts.append(len(page_ids))
        return ForwardBatch(
            token_ids=np.array(token_ids, np.int32),
            row_starts=np.array(row_starts, np.int32),
            first_positions=np.array(first_positions, np.int32),
            page_starts=np.array(page_starts, np.int32),
            page_ids=np.array(page_ids, np.int32),
            page_copies=np.array(self.plan.page_copies, np.int32),
        )

    def build_picks(self) -> SamplingBatch:
        for chunk, first_row in zip(self.plan.chunks, self._row_starts, strict=False):
            scored = sampled = range(0)
            if not chunk.sequence.is_removed:
                row_of_position_zero = first_row - chunk.sequence.num_computed_tokens
                scored = self._add_scoring_picks(chunk, row_of_position_zero)
                sampled = self._add_sampling_picks(chunk, row_of_position_zero)
            self._pick_ranges.append((scored, sampled))
        return SamplingBatch(
            picks=np.array(self._picks, SAMPLE_ROW),
            history_ids=np.array(self._history_ids, np.int32),
            bias_ids=np.array(self._bias_ids, np.int32),
            bias_values=np.array(self._bias_values, np.float32),
        )

    def sampling_picks(self) -> Iterator[tuple[Chunk, range]]:
        for chunk, (_, sampled) in zip(self.plan.chunks, self._pick_ranges, strict=True):
            if not chunk.sequence.is_removed:
                yield chunk, sampled

    def compute_masks(self) -> Masks | None:
        """For the step that was built. Only the rows of masked picks are written."""
        masks = None
        for chunk, (_, sampled) in zip(self.plan.chunks, self._pick_ranges, strict=True):
            sequence, draft_ids = chunk.sequence, chunk.draft_ids
            if not (matcher := sequence.matcher):
                continue
            if masks is None:
                masks = np.empty((len(self._picks), matcher.num_mask_words), np.uint32)
            for num_drafts, i in enumerate(sampled):
                if num_drafts:
                    matcher.try_draft(draft_ids[num_drafts - 1])
                banned_ids = sequence.task.bans.after(sequence.token_ids, draft_ids[:num_drafts])
                may_stop = sequence.may_stop_at(self._picks[i].position)
                matcher.fill_mask(masks[i], may_stop, banned_ids)
        return masks

    def split(self, output: StepOutput) -> Iterator[Outcome]:
        token_ids, logprobs = output.token_ids.tolist(), output.logprobs.tolist()

        def scores_of(picks: range) -> list[Score]:
            return [
                Score(
                    logprobs[i],
                    int(output.ranks[i]),
                    output.top_ids[i, : self._picks[i].num_top].tolist(),
                    output.top_logprobs[i, : self._picks[i].num_top].tolist(),
                )
                for i in picks
                if self._picks[i].wants_logprobs
            ]

        for index, chunk in enumerate(self.plan.chunks):
            if chunk.sequence.is_removed:
                continue
            scored, sampled = self._pick_ranges[index]
            task = chunk.sequence.task
            num_kept = 1
            for i, draft_id in zip(sampled, chunk.draft_ids, strict=False):
                is_confirmed = token_ids[i] == draft_id and not math.isnan(logprobs[i])
                if not is_confirmed or draft_id in task.job.stop_ids:
                    break
                num_kept += 1
            kept = sampled[:num_kept]
            if index in output.failures:
                yield Outcome(chunk, [], [], [], output.failures[index])
            elif any(map(math.isnan, logprobs[scored.start : kept.stop])):
                yield Outcome(chunk, [], [], [], _why_nothing_was_picked(chunk.sequence))
            else:
                new_ids = [] if task.search else token_ids[kept.start : kept.stop]
                yield Outcome(chunk, scores_of(scored), new_ids, scores_of(kept))

    def _add_scoring_picks(self, chunk: Chunk, row_of_position_zero: int) -> range:
        sequence, first_pick = chunk.sequence, len(self._picks)
        unscored = sequence.task.rows_to_score
        end = min(unscored.stop, chunk.end_position)
        for position in range(unscored.start, end):
            self._picks.append(
                SampleRow(
                    row=row_of_position_zero + position,
                    is_given=True,
                    given_id=sequence.token_ids[position + 1],
                    wants_logprobs=True,
                    num_top=sequence.task.job.num_prompt_logprobs or 0,
                )
            )
        return range(first_pick, len(self._picks))

    def _add_sampling_picks(self, chunk: Chunk, row_of_position_zero: int) -> range:
        """One for the last token, and one after each draft, as if the drafts before it held."""
        sequence, first_pick = chunk.sequence, len(self._picks)
        if not chunk.samples:
            return range(first_pick, first_pick)
        task, length = sequence.task, len(sequence.token_ids)
        if task.search:
            num_top = task.search.num_top(sequence.token_ids, task.bans.after(sequence.token_ids))
            row = row_of_position_zero + length - 1
            self._picks.append(
                SampleRow(row=row, is_given=True, wants_logprobs=True, num_top=num_top)
            )
            return range(first_pick, first_pick + 1)
        job, sampling = task.job, task.job.sampling
        history_start = len(self._history_ids)
        has_history = sampling.has_penalties
        if has_history:
            self._history_ids += sequence.token_ids
            self._history_ids.extend(chunk.draft_ids)
        for position in range(length, length + len(chunk.draft_ids) + 1):
            bias_start = len(self._bias_ids)
            self._add_bias(chunk, position)
            self._picks.append(
                SampleRow(
                    seed=sampling.seed,
                    choice=sequence.choice,
                    position=position,
                    row=row_of_position_zero + position - 1,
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
                    history_start=history_start,
                    output_start=history_start + sequence.num_prompt_tokens * has_history,
                    history_end=history_start + position * has_history,
                    bias_start=bias_start,
                    bias_end=len(self._bias_ids),
                    is_masked=sequence.matcher is not None,
                )
            )
        return range(first_pick, len(self._picks))

    def _add_bias(self, chunk: Chunk, position: int) -> None:
        """Under a grammar, tokens are ruled out by the mask instead, which can overrule that."""
        sequence, task = chunk.sequence, chunk.sequence.task
        keeps_stops = sequence.matcher or sequence.may_stop_at(position)
        bias_ids, bias_values = task.bias if keeps_stops else task.bias_without_stops
        self._bias_ids += bias_ids
        self._bias_values += bias_values
        if task.job.sampling.banned_sequences and not sequence.matcher:
            draft_ids = chunk.draft_ids[: position - len(sequence.token_ids)]
            banned_ids = task.bans.after(sequence.token_ids, draft_ids)
            self._bias_ids.extend(banned_ids)
            self._bias_values.extend([-math.inf] * len(banned_ids))


def _why_nothing_was_picked(sequence: Sequence) -> str:
    if sequence.matcher and (error := sequence.matcher.error):
        return f"The reply's grammar failed: {error}"
    message = "The model's logits are not numbers. Its weights may be damaged, or overflow."
    if sequence.task.job.sampling.banned_sequences:
        message += " Or else bad_words rule out every token."
    return message
