"""Flattens a plan into a backend's step, and splits the step's output by chunk again."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.step import PICK, Pick, Step, StepOutput
from tokenmill.engine.scheduler import Chunk, Plan
from tokenmill.jobs import Score


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a step found for one chunk."""

    chunk: Chunk
    prompt_scores: list[Score]
    # The sampled token, and one more for each draft that it confirmed.
    token_ids: list[int]
    scores: list[Score]
    has_failed: bool


class StepBuilder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._picks: list[Pick] = []
        # Per chunk: the picks that score the prompt, and those that sample.
        self._pick_ranges: list[tuple[range, range]] = []
        self._history_ids = array("i")
        self._bias_ids = array("i")
        self._bias_values = array("f")

    def build(self) -> Step:
        token_ids, page_ids = array("i"), array("i")
        row_starts, page_starts, first_positions = [0], [0], []
        for chunk in self._plan.chunks:
            sequence = chunk.sequence
            first = sequence.num_computed_tokens
            row_of_position_zero = len(token_ids) - first
            self._pick_ranges.append(
                (
                    self._add_scoring_picks(chunk, row_of_position_zero),
                    self._add_sampling_picks(chunk, row_of_position_zero),
                )
            )
            token_ids += sequence.token_ids[first : first + chunk.num_tokens]
            token_ids.extend(chunk.draft_ids)
            page_ids += sequence.page_ids
            first_positions.append(first)
            row_starts.append(len(token_ids))
            page_starts.append(len(page_ids))
        return Step(
            token_ids=np.array(token_ids, np.int32),
            row_starts=np.array(row_starts, np.int32),
            first_positions=np.array(first_positions, np.int32),
            page_starts=np.array(page_starts, np.int32),
            page_ids=np.array(page_ids, np.int32),
            page_copies=np.array(self._plan.page_copies, np.int32),
            picks=np.array(self._picks, PICK),
            history_ids=np.array(self._history_ids, np.int32),
            bias_ids=np.array(self._bias_ids, np.int32),
            bias_values=np.array(self._bias_values, np.float32),
        )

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

        for chunk, (scored, sampled) in zip(self._plan.chunks, self._pick_ranges, strict=True):
            stop_ids = chunk.sequence.task.job.stop_ids
            num_kept = 1
            for i, draft_id in zip(sampled, chunk.draft_ids, strict=False):
                if token_ids[i] != draft_id or draft_id in stop_ids or math.isnan(logprobs[i]):
                    break
                num_kept += 1
            kept = sampled[:num_kept]
            yield Outcome(
                chunk,
                prompt_scores=scores_of(scored),
                token_ids=token_ids[kept.start : kept.stop],
                scores=scores_of(kept),
                has_failed=any(map(math.isnan, logprobs[scored.start : kept.stop])),
            )

    def _add_scoring_picks(self, chunk: Chunk, row_of_position_zero: int) -> range:
        sequence, first_pick = chunk.sequence, len(self._picks)
        unscored = sequence.task.rows_to_score
        end = min(unscored.stop, sequence.num_computed_tokens + chunk.num_tokens)
        for position in range(unscored.start, end):
            self._picks.append(
                Pick(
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
        job, sampling = task.job, task.job.sampling
        history_start = len(self._history_ids)
        has_history = sampling.has_penalties
        if has_history:
            self._history_ids += sequence.token_ids
            self._history_ids.extend(chunk.draft_ids)
        for position in range(length, length + len(chunk.draft_ids) + 1):
            may_stop = position - sequence.num_prompt_tokens >= job.min_tokens
            bias_ids, bias_values = task.bias if may_stop else task.bias_without_stops
            self._bias_ids += bias_ids
            self._bias_values += bias_values
            self._picks.append(
                Pick(
                    seed=sampling.seed,
                    choice=sequence.choice,
                    position=position,
                    row=row_of_position_zero + position - 1,
                    wants_logprobs=job.num_logprobs is not None,
                    num_top=job.num_logprobs or 0,
                    temperature=sampling.temperature,
                    top_p=sampling.top_p,
                    min_p=sampling.min_p,
                    top_k=sampling.top_k,
                    repetition_penalty=sampling.repetition_penalty,
                    frequency_penalty=sampling.frequency_penalty,
                    presence_penalty=sampling.presence_penalty,
                    history_start=history_start,
                    output_start=history_start + sequence.num_prompt_tokens * has_history,
                    history_end=history_start + position * has_history,
                    bias_start=len(self._bias_ids) - len(bias_ids),
                    bias_end=len(self._bias_ids),
                )
            )
        return range(first_pick, len(self._picks))
