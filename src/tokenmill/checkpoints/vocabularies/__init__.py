"""Turns any kind of vocabulary file into a tokenizer of the `tokenizers` library."""

from collections.abc import Collection
from pathlib import Path

import tokenizers

from tokenmill.checkpoints.folder import Folder, damaged, read_file
from tokenmill.checkpoints.vocabularies import other_files, wordpiece
from tokenmill.checkpoints.vocabularies.classes import apply_prefix_space
from tokenmill.checkpoints.vocabularies.declared import mark_special_tokens, read_added_tokens
from tokenmill.core.errors import LoadError


def _read_json(path: Path, files: Folder) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(read_file(path).decode("utf-8-sig"))
    backend.no_truncation()
    backend.no_padding()
    declared = read_added_tokens(files).values()
    backend.add_tokens([token for token in declared if backend.token_to_id(token.content) is None])
    _find_special_tokens_as_written(backend)
    return backend


def _find_special_tokens_as_written(backend: tokenizers.Tokenizer) -> None:
    """Early Llama files normalize `</s>` to `▁</s>`, which a chat template never writes."""
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    for token in backend.get_added_tokens_decoder().values():
        if token.special and token.normalized and normalize(token.content) != token.content:
            stripping = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            backend.add_special_tokens(
                [tokenizers.AddedToken(token.content, normalized=False, **stripping)]
            )


# In order of preference: a file, its reader, and the other files that it reads.
_READERS = {
    "tokenizer.json": (_read_json, ("added_tokens.json",)),
    "tokenizer.model": (other_files.read_tokenizer_model, ("added_tokens.json",)),
    "tekken.json": (other_files.read_tekken, ()),
    "qwen.tiktoken": (other_files.read_qwen_ranks, ()),
    "merges.txt": (other_files.read_merges, ("vocab.json", "added_tokens.json")),
    "vocab.txt": (wordpiece.read_wordpiece, ()),
}


def choose_vocabulary_files(names: Collection[str]) -> list[str]:
    for name, (_, others) in _READERS.items():
        if name in names:
            return [name, *(other for other in others if other in names)]
    return []


def build_tokenizer(files: Folder) -> tokenizers.Tokenizer | None:
    for name, (read, _) in _READERS.items():
        if path := files.find(name):
            try:
                backend = read(path, files)
            except LoadError:
                raise
            except Exception as error:  # the libraries raise nothing narrower
                raise damaged(path, error) from error
            apply_prefix_space(backend, files)
            mark_special_tokens(backend, files)
            return backend
    return None
