"""Replies, with their details token by token."""

import codecs
import statistics
from collections.abc import AsyncGenerator, AsyncIterator, Container, Sequence

from tokenmill.core.events import Candidate, Delta, Event, Finished, Started, Token, Usage
from tokenmill.server.api.http import sse_frame
from tokenmill.server.api.tgi.bodies import TgiParameters
from tokenmill.server.api.wire import Json, logprob_of

_NO_ID = -1  # of text from a server that sends no ids


class _Transcript:
    """One choice's tokens. The texts of those that are not special add up to its text."""

    def __init__(self, special_ids: Container[int]) -> None:
        self.tokens: list[Json] = []
        self.top_tokens: list[list[Json]] = []
        self.usage = Usage()
        self._special_ids = special_ids
        self._texts: list[str] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def add(self, delta: Delta) -> None:
        self.usage.count(delta)
        self._texts.append(delta.text)
        if not delta.tokens:
            self.add_text(delta.text)
        for token in delta.tokens:
            is_special = token.id in self._special_ids
            text = token.utf8.decode() if is_special else self._decoder.decode(token.utf8)
            self.tokens.append(self._entry(token.id, text, token.score))
            self.top_tokens.append([self._entry(c.id, c.text, c) for c in token.top])
        if delta.is_last and delta.tokens and not self.tokens[-1]["special"]:
            # The text can end inside this token, at a stop string, or inside a character.
            self.tokens[-1]["text"] = self.text[delta.tokens[-1].text_offset :]

    def add_text(self, text: str) -> None:
        self.tokens.append(self._entry(_NO_ID, text, None))
        self.top_tokens.append([])

    def _entry(self, token_id: int, text: str, score: Candidate | None) -> Json:
        return {
            "id": token_id,
            "text": text,
            "logprob": score and logprob_of(score),
            "special": token_id in self._special_ids,
        }


class TgiRenderer:
    def __init__(self, given: TgiParameters, prefix: str, special_ids: Container[int]) -> None:
        """`prefix` goes in front of the generated text."""
        self._given = given
        self._prefix = prefix
        self._special_ids = special_ids

    def whole(self, events: Sequence[Event]) -> Json:
        given = self._given
        (started,) = (event for event in events if isinstance(event, Started))
        prefill = list(map(_prefill_entry, started.prompt_tokens))
        transcripts = [_Transcript(self._special_ids) for _ in range(given.best_of)]
        endings = {event.choice: event for event in events if isinstance(event, Finished)}
        for event in events:
            if isinstance(event, Delta):
                transcripts[event.choice].add(event)
        sequences = [
            {"generated_text": self._prefix + own.text, "prefill": prefill, "tokens": own.tokens}
            | self._summary(started, own, endings[choice])
            | ({"top_tokens": own.top_tokens} if given.top_n_tokens else {})
            for choice, own in enumerate(transcripts)
        ]
        best = max(sequences, key=_mean_logprob) if given.best_of > 1 else sequences[0]
        reply = {"generated_text": best.pop("generated_text")}
        if others := [sequence for sequence in sequences if sequence is not best]:
            best["best_of_sequences"] = others
        return reply | {"details": best} if given.has_details else reply

    async def frames(self, events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
        transcript, num_sent = _Transcript(self._special_ids), 0
        async for event in events:
            if isinstance(event, Started):
                started = event
            elif isinstance(event, Delta):
                transcript.add(event)
                # The last token goes out together with the ending.
                while num_sent < len(transcript.tokens) - event.is_last:
                    yield sse_frame(self._frame(transcript, num_sent))
                    num_sent += 1
            else:
                if num_sent == len(transcript.tokens):
                    transcript.add_text("")
                ending: Json = {"generated_text": self._prefix + transcript.text}
                if self._given.details:
                    summary = self._summary(started, transcript, event)
                    ending["details"] = summary | {"input_length": len(started.prompt_ids)}
                yield sse_frame(self._frame(transcript, num_sent) | ending)

    def _frame(self, transcript: _Transcript, position: int) -> Json:
        frame = {"index": position + 1, "token": transcript.tokens[position]}
        if self._given.top_n_tokens:
            frame["top_tokens"] = transcript.top_tokens[position]
        return frame | {"generated_text": None, "details": None}

    def _summary(self, started: Started, transcript: _Transcript, finished: Finished) -> Json:
        stopped_by = "eos_token" if finished.stop_reason is None else "stop_sequence"
        return {
            "finish_reason": "length" if finished.reason == "length" else stopped_by,
            "generated_tokens": transcript.usage.num_completion_tokens
            + finished.num_unlisted_tokens,
            "seed": started.seed if self._given.samples else None,
        }


def _prefill_entry(token: Token) -> Json:
    text = token.utf8.decode(errors="replace")
    return {"id": token.id, "text": text, "logprob": token.score and logprob_of(token.score)}


def _mean_logprob(sequence: Json) -> float:
    return statistics.fmean(token["logprob"] for token in sequence["tokens"])
