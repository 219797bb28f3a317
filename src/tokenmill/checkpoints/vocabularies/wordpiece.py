"""BERT's vocabulary: a piece for each line, with `##` before those that continue a word."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tokenmill.checkpoints.folder import Folder, read_file
from tokenmill.checkpoints.vocabularies.declared import read_named_tokens

_USUAL_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
}


def read_wordpiece(path: Path, files: Folder) -> tokenizers.Tokenizer:
    lines = read_file(path).decode("utf-8-sig").removesuffix("\n").split("\n")
    settings = files.read_json("tokenizer_config.json")
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    spellings = [line.removesuffix("\r") for line in lines]
    return build_wordpiece(spellings, read_named_tokens(files), normalizer)


def build_wordpiece(
    spellings: Sequence[str], named_tokens: Mapping[str, str], normalizer: normalizers.Normalizer
) -> tokenizers.Tokenizer:
    ids, named = {text: id for id, text in enumerate(spellings)}, {**_USUAL_TOKENS, **named_tokens}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=named["unk_token"]))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    separator, first = named["sep_token"], named["cls_token"]
    backend.post_processor = processors.BertProcessing(
        (separator, ids[separator]), (first, ids[first])
    )
    backend.add_special_tokens([text for text in named.values() if text in ids])
    return backend
