"""Small vocabularies in the older file formats, trained as the real ones were."""

import base64
import functools
import io
import json
import random
from pathlib import Path

import sentencepiece
import tokenizers

from tokenmill.checkpoints.vocabularies.pieces import LETTER_OF_BYTE

CORPUS = [
    *Path(json.__file__).read_text().splitlines(),
    *["你好，世界。问：今天天气怎么样？答：philosophy and people 2024"] * 20,  # noqa: RUF001
]
_PARTS = [
    *" ".join(CORPUS[:60]).split(),
    *[" ", "  ", "   ", "\n", "\r\n", "\t", "12345", "I'LL", "你好", "🦙", "e\u0301", "ﬁ", "<b>"]
    * 12,
]
_generator = random.Random(0)
TEXTS = [
    "",
    *("".join(_generator.choices(_PARTS, k=1 + n % 12)) for n in range(300)),
    *CORPUS[:200],
]


def train_sentencepiece(**options):
    """The bytes of a tokenizer.model, with Llama's settings unless others are given."""
    settings = {
        "model_type": "bpe",
        "vocab_size": 900,
        "byte_fallback": True,
        "split_digits": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        **settings | options,
    )
    return model.getvalue()


@functools.cache
def train_ranks():
    """Each token's bytes, in the order of their ranks."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, vocab_size=900, show_progress=False)
    spellings = map(trained.id_to_token, range(trained.get_vocab_size()))
    return [bytes(map(LETTER_OF_BYTE.index, spelling)) for spelling in spellings]


def ranks_file(tokens):
    return b"".join(b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(tokens))


def write_files(folder, files):
    """Contents that are not bytes are written as JSON."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        is_raw = isinstance(content, bytes)
        (folder / name).write_bytes(content if is_raw else json.dumps(content).encode())
    return folder
