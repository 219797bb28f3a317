"""The three forms of logprobs on the wire."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.core.events import Candidate, Token
from tokenmill.server.api.wire import Json, logprob_of


@dataclass(frozen=True)
class LogprobWriter:
    names_tokens_by_id: bool

    def entries(self, tokens: Sequence[Token]) -> list[Json]:
        """The form of chat and Responses."""
        return [
            self._entry(token.score) | {"top_logprobs": list(map(self._entry, token.top))}
            for token in tokens
            if token.score
        ]

    def columns(self, tokens: Sequence[Token], num_top: int) -> Json:
        """The form of text completions."""
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [token.score and logprob_of(token.score) for token in tokens],
            "top_logprobs": [self._top_by_name(token, num_top) or None for token in tokens],
            "text_offset": [token.text_offset for token in tokens],
        }

    def _entry(self, candidate: Candidate) -> Json:
        return {
            "token": self._name(candidate),
            "logprob": logprob_of(candidate),
            "bytes": list(candidate.utf8),
        }

    def _top_by_name(self, token: Token, num_top: int) -> dict[str, float]:
        """Of tokens that read alike, the best one counts."""
        top: dict[str, float] = {}
        for candidate in sorted(_shown(token, num_top), key=lambda c: c.rank):
            top.setdefault(self._name(candidate), logprob_of(candidate))
        return top

    def _name(self, token: Token | Candidate) -> str:
        if self.names_tokens_by_id:
            return f"token_id:{token.id}"
        return token.utf8.decode(errors="replace")


def by_id(tokens: Sequence[Token], num_top: int) -> list[Json | None]:
    """The form of vLLM's `prompt_logprobs`."""
    return [
        {
            str(c.id): {"logprob": logprob_of(c), "rank": c.rank, "decoded_token": c.text}
            for c in _shown(token, num_top)
        }
        or None
        for token in tokens
    ]


def _shown(token: Token, num_top: int) -> list[Candidate]:
    return [c for c in token.candidates if c.id == token.id or c.rank <= num_top]
