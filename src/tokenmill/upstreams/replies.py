"""Turns the pieces of an upstream's reply into one choice's updates."""

import operator
from dataclasses import replace
from typing import Literal

from tokenmill.core.errors import UpstreamError
from tokenmill.core.jobs import Generated, GeneratedText, Job
from tokenmill.pipeline.tokenizer import Tokenizer
from tokenmill.upstreams.layout import Call, Layout, Piece

_Ending = Literal["stop_id", "length"]
_ENDINGS: dict[str, _Ending] = {"stop": "stop_id", "length": "length"}
_INCOMPLETE = "\ufffd"  # at the end of a text, the next token may turn it into a character


class ReplyReader:
    """Reads ids if the reply starts with some, and otherwise text."""

    def __init__(
        self, job: Job, choice: int, call: Call, layout: Layout, tokenizer: Tokenizer
    ) -> None:
        self._reports_finish = layout.reports_finish
        self._id_reader = _IdReader(job, choice, call, layout)
        self._reader: _IdReader | _TextReader = _TextReader(job, choice, call, layout, tokenizer)
        self._has_output = False
        self._ending: _Ending | None = None

    def read(self, piece: Piece) -> Generated | GeneratedText | None:
        if piece.finish_reason is not None:
            if piece.finish_reason not in _ENDINGS:
                raise UpstreamError(f"it ended the reply with {piece.finish_reason!r}")
            self._ending = _ENDINGS[piece.finish_reason]
        if piece.token_ids and not self._has_output:
            self._reader = self._id_reader
        self._has_output |= bool(piece.text or piece.token_ids)
        return self._reader.read(piece)

    def finish(self) -> Generated | GeneratedText:
        """For a stream that has ended without an error, if no update has ended the reply."""
        if self._ending is None and self._reports_finish:
            raise UpstreamError("it ended the stream before the reply")
        return self._reader.finish(self._ending)


class _IdReader:
    """Ids show where the reply ends, even if the upstream runs on."""

    def __init__(self, job: Job, choice: int, call: Call, layout: Layout) -> None:
        self._job = job
        self._choice = choice
        self._call = call
        self._repeated_ids = list(job.prompt_ids) if layout.repeats_prompt else []
        self._num_tokens = 0
        self._held = Generated(choice, [], [], None)  # ends with a stop id that may not stop it

    def read(self, piece: Piece) -> Generated | None:
        job = self._job
        new_ids = list(map(operator.index, piece.token_ids or ()))
        if not new_ids:
            return None
        if not 0 <= min(new_ids) <= max(new_ids) < 2**31:
            raise ValueError("an id is out of range")
        if new_ids[: len(self._repeated_ids)] == self._repeated_ids:
            del new_ids[: len(self._repeated_ids)]
        self._repeated_ids = []

        ending: _Ending | None = None
        for index, token_id in enumerate(new_ids):
            self._num_tokens += 1
            if token_id in job.stop_ids and self._must_stop():
                ending = "stop_id"
            elif self._num_tokens >= job.max_tokens:
                ending = "length"
            if ending:
                del new_ids[index + 1 :]
                break
        top = slice(job.num_logprobs)
        scores = [
            score._replace(top_ids=score.top_ids[top], top_logprobs=score.top_logprobs[top])
            for score in piece.scores[: len(new_ids)]
        ]
        if job.num_logprobs is not None and len(scores) < len(new_ids):
            raise UpstreamError("it sent no logprobs")

        held, self._held = self._held, Generated(self._choice, [], [], None)
        update = Generated(
            self._choice, [*held.token_ids, *new_ids], [*held.scores, *scores], ending
        )
        if ending != "stop_id" and job.stop_ids.intersection(new_ids[-1:]):
            self._held = update
            return None
        return update

    def finish(self, ending: _Ending | None) -> Generated:
        if self._held.token_ids:
            return replace(self._held, ended_by=ending or self._held.ended_by or "stop_id")
        # The upstream kept back its end token, or it has a shorter context.
        end_ids = [] if ending == "length" else list(self._call.end_tokens)[:1]
        return Generated(self._choice, end_ids, (), "stop_id" if end_ids else "length")

    def _must_stop(self) -> bool:
        """Only the upstream knows where a grammar may end, or that it outranks `min_tokens`."""
        is_constrained = "structured_outputs" in self._call.sampling
        return self._num_tokens > self._job.min_tokens and not is_constrained


class _TextReader:
    """Text ends with its stream, since the count can come last."""

    def __init__(
        self, job: Job, choice: int, call: Call, layout: Layout, tokenizer: Tokenizer
    ) -> None:
        self._job = job
        self._choice = choice
        self._prompt = call.prompt
        self._layout = layout
        self._tokenizer = tokenizer
        self._texts: list[str] = []  # that were passed on
        self._num_tokens = 0  # likewise
        self._num_reported: int | None = None
        self._cumulative_text = ""

    def read(self, piece: Piece) -> GeneratedText | None:
        text = piece.text
        if text.encode() and self._job.num_logprobs is not None:  # encoding vets the text too
            raise UpstreamError("it sent no logprobs")
        if self._layout.repeats_prompt and (self._layout.is_cumulative or not self._texts):
            text = self._without_prompt(text)
        if self._layout.is_cumulative and text:
            text = self._take_new(text)

        if piece.num_tokens_in_all is not None:
            self._num_reported = piece.num_tokens_in_all
        elif piece.num_tokens is not None:
            self._num_reported = (self._num_reported or 0) + piece.num_tokens
        if not text:
            return None
        self._texts.append(text)
        # Until the upstream says otherwise, each piece is a token.
        so_far = len(self._texts) if self._num_reported is None else self._num_reported
        return self._update(text, so_far, None)

    def finish(self, ending: _Ending | None) -> GeneratedText:
        text = self._cumulative_text[len(self._cumulative_text.rstrip(_INCOMPLETE)) :]
        max_tokens = self._job.max_tokens
        if self._num_reported is not None:
            num_tokens = self._num_reported
        elif ending == "length":
            num_tokens = max_tokens
        else:
            whole = self._tokenizer.encode("".join(self._texts) + text, add_special_tokens=False)
            num_tokens = min(max(len(whole), self._num_tokens), max_tokens)
        ending = ending or ("length" if num_tokens >= max_tokens else "stop_id")
        return self._update(text, num_tokens, ending)

    def _update(self, text: str, num_tokens_so_far: int, ending: _Ending | None) -> GeneratedText:
        num_new = max(num_tokens_so_far - self._num_tokens, 0)
        self._num_tokens += num_new
        return GeneratedText(self._choice, text, num_new, ending)

    def _without_prompt(self, text: str) -> str:
        """A server repeats it as it was sent, or decodes it without its special tokens."""
        if isinstance(self._prompt, str) and text.startswith(self._prompt):
            return text[len(self._prompt) :]
        if self._layout.is_cumulative:
            return text
        specials = self._tokenizer.special_tokens
        plain_ids = [id for id in self._job.prompt_ids if id not in specials]
        return text.removeprefix(self._tokenizer.decode(plain_ids))

    def _take_new(self, text: str) -> str:
        final = self._cumulative_text.rstrip(_INCOMPLETE)
        if not text.startswith(final):
            raise UpstreamError("it changed text that it had already sent")
        self._cumulative_text = text
        return text.rstrip(_INCOMPLETE)[len(final) :]
