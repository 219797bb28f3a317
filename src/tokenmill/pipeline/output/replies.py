"""Turns one job's updates into a request's events."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

from tokenmill.core.events import Candidate, Delta, Event, Finished, FinishReason, Started, Token
from tokenmill.core.jobs import Generated, GeneratedText, Prefilled, Score
from tokenmill.pipeline.output.detokenizer import Detokenizer
from tokenmill.pipeline.output.reply_text import ReplyText
from tokenmill.pipeline.prepared import PreparedRequest
from tokenmill.pipeline.tokenizer import Tokenizer


class ReplyDecoder:
    def __init__(self, index: int, prepared: PreparedRequest, tokenizer: Tokenizer | None) -> None:
        self._index = index
        self._request = prepared.request
        self._job = prepared.job
        self._prompt_text = prepared.prompt_text
        self._tokenizer = tokenizer
        self._params = prepared.request.params
        self._open = {
            choice: ReplyText(self._params, prepared.structure, tokenizer)
            for choice in range(len(self._job.generated_ids))
        }

    @property
    def describes_prompt(self) -> bool:
        """Then decoding the first update takes as long as the prompt is."""
        return self._request.echo or self._params.prompt_logprobs is not None

    def decode(self, update: Prefilled | Generated | GeneratedText) -> Iterator[Event]:
        if isinstance(update, Prefilled):
            yield self._start(update)
        elif update.choice in self._open:  # else it ran on past a stop string
            yield from self._continue(update, self._open[update.choice])

    def _start(self, update: Prefilled) -> Started:
        prompt_ids, seed = self._job.prompt_ids, self._job.sampling.seed
        if not self.describes_prompt:
            return Started(self._index, prompt_ids, update.num_cached_tokens, seed)
        detokenizer = Detokenizer(self._tokenizer, skips_special=False, spaces_special=False)
        tokens, pieces = [], []
        for token_id, score in zip_longest(prompt_ids, [None, *update.prompt_scores]):
            tokens.append(_describe(token_id, score, detokenizer))
            pieces.append(detokenizer.add(token_id))
        text = "".join(pieces) + detokenizer.flush()
        if self._prompt_text is not None:
            # Decoding also shows what the tokenizer put in front, such as a BOS and a space.
            shift, text = max(text.rfind(self._prompt_text), 0), self._prompt_text
            tokens = [replace(t, text_offset=max(t.text_offset - shift, 0)) for t in tokens]
        return Started(self._index, prompt_ids, update.num_cached_tokens, seed, text, tokens)

    def _continue(self, update: Generated | GeneratedText, reply: ReplyText) -> Iterator[Event]:
        if isinstance(update, Generated):
            tokens = self._add_tokens(update, reply)
        else:
            tokens = []
            reply.add_text(update.text, update.num_tokens, self._job.stop_ids)
        is_last = reply.has_stopped or update.ended_by is not None
        finished = self._finish(update, reply) if is_last else None
        reasoning, text, calls = reply.take()
        if tokens or reasoning or text or calls:
            yield Delta(self._index, update.choice, text, tokens, reasoning, calls, is_last)
        if finished:
            del self._open[update.choice]
            yield finished

    def _add_tokens(self, update: Generated, reply: ReplyText) -> list[Token]:
        tokens, detokenizer = [], reply.detokenizer
        stop_at = len(update.token_ids) if update.ended_by == "stop_id" else -1
        for token_id, score in zip_longest(update.token_ids, update.scores):
            tokens.append(_describe(token_id, score, detokenizer))
            reply.add_token(token_id, len(tokens) != stop_at or self._shows_stop(token_id, reply))
            if reply.has_stopped:
                break
        return tokens

    def _finish(self, update: Generated | GeneratedText, reply: ReplyText) -> Finished:
        reason: FinishReason = "stop"
        stop_reason: str | int | None = None
        if not reply.has_stopped:
            reply.close()
            last_ids = update.token_ids[-1:] if isinstance(update, Generated) else ()
            if update.ended_by == "length":
                reason = "length"
            else:
                stop_reason = next(filter(self._is_requested_stop, last_ids), None)
        if reply.stop_string is not None:
            reason, stop_reason = "stop", reply.stop_string
        elif reply.has_broken_call:
            reason = "length"
        elif reply.has_calls and reason == "stop":
            reason, stop_reason = "tool_calls", None
        num_unlisted = reply.num_tokens if isinstance(update, GeneratedText) else 0
        return Finished(
            self._index,
            update.choice,
            reason,
            stop_reason,
            reply.num_reasoning_tokens,
            num_unlisted,
        )

    def _shows_stop(self, token_id: int, reply: ReplyText) -> bool:
        """The end of text stays out of the text, and so does a stop id that is a special token."""
        if self._params.structured_outputs:
            return False
        return self._params.include_stop_str_in_output or (
            self._is_requested_stop(token_id) and not reply.detokenizer.is_special(token_id)
        )

    def _is_requested_stop(self, token_id: int) -> bool:
        return token_id in (self._params.stop_token_ids or ())


def _describe(token_id: int, score: Score | None, detokenizer: Detokenizer) -> Token:
    """Called before the token is added to the text."""
    utf8, offset = detokenizer.bytes_of(token_id), detokenizer.num_characters
    if score is None:
        return Token(token_id, utf8, offset)
    top = [
        Candidate(top_id, detokenizer.bytes_of(top_id), logprob, rank)
        for rank, (top_id, logprob) in enumerate(
            zip(score.top_ids, score.top_logprobs, strict=True), start=1
        )
    ]
    return Token(token_id, utf8, offset, Candidate(token_id, utf8, score.logprob, score.rank), top)
