"""Turns one job's updates into a request's events."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from tokenmill.events import Candidate, Delta, Event, Finished, Started, Token
from tokenmill.jobs import Generated, GeneratedText, Job, Prefilled, Score
from tokenmill.request import Request
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.stop_strings import StopScanner
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has passed every check."""

    request: Request
    job: Job
    prompt_text: str | None  # as it was sent, if it was text and none of it was cut


@dataclass
class _OpenChoice:
    detokenizer: Detokenizer
    scanner: StopScanner
    num_tokens: int = 0


class ReplyDecoder:
    def __init__(self, index: int, prepared: PreparedRequest, tokenizer: Tokenizer | None) -> None:
        self._index = index
        self._request = prepared.request
        self._job = prepared.job
        self._prompt_text = prepared.prompt_text
        self._tokenizer = tokenizer
        self._params = params = prepared.request.params
        self._open = {
            choice: _OpenChoice(
                Detokenizer(
                    tokenizer,
                    skips_special=params.skip_special_tokens,
                    spaces_special=params.spaces_between_special_tokens,
                ),
                StopScanner(params.stop_strings, params.include_stop_str_in_output),
            )
            for choice in range(params.n)
        }

    def decode(self, update: Prefilled | Generated | GeneratedText) -> Iterator[Event]:
        if isinstance(update, Prefilled):
            yield self._start(update)
        elif (
            isinstance(update, Generated) and update.choice in self._open
        ):  # else it ran on past a stop string
            yield from self._continue(update, self._open[update.choice])

    def _start(self, update: Prefilled) -> Started:
        prompt_ids, seed = self._job.prompt_ids, self._job.sampling.seed
        if not self._request.echo and self._params.prompt_logprobs is None:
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

    def _continue(self, update: Generated, choice: _OpenChoice) -> Iterator[Event]:
        detokenizer, scanner, params = choice.detokenizer, choice.scanner, self._params
        text, tokens = "", []
        for token_id, score in zip_longest(update.token_ids, update.scores):
            tokens.append(_describe(token_id, score, detokenizer))
            choice.num_tokens += 1
            if self._shows(token_id, detokenizer):
                may_stop = choice.num_tokens >= params.min_tokens
                text += scanner.add(detokenizer.add(token_id), may_stop)
            if scanner.match is not None:
                break

        finished = None
        if scanner.match is not None:
            finished = Finished(self._index, update.choice, "stop", scanner.match)
        elif update.ended_by:
            text += scanner.flush() + detokenizer.flush()
            if update.ended_by == "length":
                finished = Finished(self._index, update.choice, "length", None)
            else:
                stop_id = tokens[-1].id if self._is_requested_stop(tokens[-1].id) else None
                finished = Finished(self._index, update.choice, "stop", stop_id)
        if tokens:
            yield Delta(self._index, update.choice, text, tokens)
        if finished:
            del self._open[update.choice]
            yield finished

    def _shows(self, token_id: int, detokenizer: Detokenizer) -> bool:
        """The end of text stays out of the text, and so does a stop id that is a special token."""
        if token_id not in self._job.stop_ids or self._params.include_stop_str_in_output:
            return True
        return self._is_requested_stop(token_id) and not detokenizer.is_special(token_id)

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
