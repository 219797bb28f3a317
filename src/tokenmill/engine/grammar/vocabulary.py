"""A model's vocabulary, in the form that llguidance takes."""

import llguidance

from tokenmill.core.jobs import Vocabulary

# Some tokenizers put a space before a text. Then it goes behind this, which merges with nothing.
_LEAD_IN = "\x02"


def build_tokenizer(vocabulary: Vocabulary, vocab_size: int) -> llguidance.LLTokenizer:
    # llguidance holds the GIL during each of these calls, so other threads get a turn in between.
    wrapper = llguidance.TokenizerWrapper(_Tokens(vocabulary, vocab_size))
    tokenizer = llguidance.LLTokenizer(wrapper, slices=[])
    return tokenizer.with_slices(llguidance.LLTokenizer.general_slices())


class _Tokens:
    """Its end of text is one more id, which no model has. So a grammar can name the real ones."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        special_ids = {id for id in vocabulary.special_tokens if id < vocab_size}
        self.eos_token_id = vocab_size
        self.special_token_ids = [*special_ids, self.eos_token_id]
        self.tokens = [*map(vocabulary.token_bytes, range(vocab_size)), b"<end of grammar>"]
        self._plain_tokens = {
            id: token for id, token in enumerate(self.tokens[:-1]) if id not in special_ids
        }
        self._byte_ids = {
            token[0]: id for id, token in self._plain_tokens.items() if len(token) == 1
        }

    def __call__(self, utf8: bytes) -> list[int]:
        """Ids that spell exactly a text that the grammar forces, the tokenizer's own if they do."""
        text = utf8.decode()
        token_ids = self._vocabulary.encode(text, False)
        if self._spells(token_ids, utf8):
            return token_ids
        num_lead_in_tokens = len(self._vocabulary.encode(_LEAD_IN, False))
        token_ids = self._vocabulary.encode(_LEAD_IN + text, False)[num_lead_in_tokens:]
        if self._spells(token_ids, utf8):
            return token_ids
        # The text was normalized, or it spells a special token.
        return [self._byte_ids[byte] for byte in utf8 if byte in self._byte_ids]

    def _spells(self, token_ids: list[int], utf8: bytes) -> bool:
        return b"".join(self._plain_tokens.get(id, b"") for id in token_ids) == utf8
