"""The memory that replies take on their way out, as upper bounds of what was measured."""

import sys
from collections.abc import Sequence

from tokenmill.core.budget import charge, current_budget
from tokenmill.core.jobs import Job
from tokenmill.pipeline.prepared import PreparedRequest

_CHOICE_BYTES = 2500  # its decoder, and its entry in the reply
_TOKEN_BYTES = 200  # in events that are joined
_UNJOINED_TOKEN_BYTES = 400
_TEXT_BYTES_PER_TOKEN = 16
_UPDATE_BYTES = 160
# For each token with a logprob: in the engine's update, as an event, and in a dialect's JSON.
_SCORE_BYTES = 70
_CANDIDATE_BYTES = 130
_RENDERED_CANDIDATE_BYTES = 450


def charge_replies(requests: Sequence[PreparedRequest], max_running: int, max_unread: int) -> None:
    """All that does not depend on how many tokens the model goes on to write."""
    if not (budget := current_budget.get()):
        return
    jobs = [prepared.job for prepared in requests]
    num_sequences = sum(job.beams.width if job.beams else len(job.generated_ids) for job in jobs)
    charge(num_sequences * _CHOICE_BYTES, "its choices", "n")
    charge(min(num_sequences, max_running) * budget.bytes_per_choice, "its running choices", "n")
    num_unread = min(max_unread, sum(len(job.generated_ids) * job.max_tokens for job in jobs))
    num_scores = max((_num_candidates(job.num_logprobs) for job in jobs), default=0)
    charge(num_unread * (_UPDATE_BYTES + num_scores * _SCORE_BYTES), "the reply")


def charge_echo(prepared: PreparedRequest) -> None:
    """The prompt's text and logprobs, which each choice may repeat."""
    job, request = prepared.job, prepared.request
    if not request.echo and job.num_prompt_logprobs is None:
        return
    num_tokens, num_candidates = len(job.prompt_ids), _num_candidates(job.num_prompt_logprobs)
    events_bytes = num_tokens * (_TOKEN_BYTES + num_candidates * (_SCORE_BYTES + _CANDIDATE_BYTES))
    text_bytes = max(3 * sys.getsizeof(prepared.prompt_text), num_tokens * _TEXT_BYTES_PER_TOKEN)
    choice_bytes = text_bytes + num_tokens * num_candidates * _RENDERED_CANDIDATE_BYTES
    field = "echo" if request.echo else "prompt_logprobs"
    charge(events_bytes + request.params.n * choice_bytes, f"{field} in each choice", field)


def bytes_per_token(prepared: PreparedRequest, keeps_tokens: bool) -> int:
    """What each generated token adds to a reply that keeps its events, or only its text."""
    if not keeps_tokens:
        return _TEXT_BYTES_PER_TOKEN
    num_candidates = _num_candidates(prepared.job.num_logprobs)
    is_plain = prepared.structure is None and not num_candidates
    token_bytes = _TOKEN_BYTES if is_plain else _UNJOINED_TOKEN_BYTES
    return token_bytes + num_candidates * (_CANDIDATE_BYTES + _RENDERED_CANDIDATE_BYTES)


def num_certain_tokens(job: Job) -> int:
    """How many it will generate at least. Clients often allow far more than they get."""
    per_choice = min(job.min_tokens, job.max_tokens) if job.stop_ids else job.max_tokens
    return per_choice * len(job.generated_ids)


def _num_candidates(num_logprobs: int | None) -> int:
    return 0 if num_logprobs is None else 1 + num_logprobs
