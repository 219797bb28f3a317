"""Vocabularies other than tokenizer.json: SentencePiece, tiktoken, Tekken, and GPT-2's two files.

Where a checkpoint's own code adds tokens, they are added here, and that code is never run.
"""

import base64
import json
from pathlib import Path

import tokenizers
from tokenizers import normalizers, processors

from tokenmill.checkpoints.folder import Folder, read_file
from tokenmill.checkpoints.vocabularies import splitting
from tokenmill.checkpoints.vocabularies.classes import find_class
from tokenmill.checkpoints.vocabularies.declared import read_added_tokens, read_named_tokens
from tokenmill.checkpoints.vocabularies.pieces import LETTER_OF_BYTE, Pieces, surround
from tokenmill.checkpoints.vocabularies.sentencepiece_model import SentencePieceModel
from tokenmill.core.errors import LoadError

# ChatGLM spells two of these "sop" and "eop", which would be found inside ordinary words.
_CHATGLM_TOKENS = (
    *("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
)
_CHATGLM_OPENING = ("[gMASK]", "<sop>")
_QWEN_TOKENS = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *(f"<|extra_{number}|>" for number in range(205)),
)
# Files up to version 7 do not list them.
_TEKKEN_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_BAICHUAN_ROLE_IDS = (195, 196)
_MAX_ADDED_TOKENS = 2**20


def read_tokenizer_model(path: Path, files: Folder) -> tokenizers.Tokenizer:
    """GLM-4 keeps tiktoken ranks under SentencePiece's file name."""
    if find_class(files) != "ChatGLM4Tokenizer":
        return _read_sentencepiece(path, files)
    pieces = _read_ranks(path)
    _add_listed_tokens(pieces, files)
    backend = _build_tiktoken(pieces, splitting.LLAMA3)
    surround(backend, _CHATGLM_OPENING)
    return backend


def read_qwen_ranks(path: Path, files: Folder) -> tokenizers.Tokenizer:
    pieces = _read_ranks(path)
    for id, text in enumerate(_QWEN_TOKENS, len(pieces.spellings)):
        pieces.place(id, text)
    backend = _build_tiktoken(pieces, splitting.QWEN)
    backend.normalizer = normalizers.NFC()
    return backend


def read_tekken(path: Path, files: Folder) -> tokenizers.Tokenizer:
    """Mistral's tiktoken ranks, whose ids start after a block of control tokens."""
    content = json.loads(read_file(path))
    config = content["config"]
    size, num_special = config["default_vocab_size"], config["default_num_special_tokens"]
    ranked = content["vocab"][: size - num_special]
    if not 0 <= num_special < _MAX_ADDED_TOKENS or len(ranked) != size - num_special:
        raise ValueError("its sizes do not match its tokens")
    if any(token["rank"] != rank for rank, token in enumerate(ranked)):
        raise ValueError("some ranks are missing")
    listed = {token["rank"]: token["token_str"] for token in content.get("special_tokens") or ()}
    named, pieces = listed or dict(enumerate(_TEKKEN_TOKENS)), Pieces([])
    for id in range(num_special):
        pieces.place(id, named.get(id, f"<SPECIAL_{id}>"))
    pieces.spellings += (_spell(base64.b64decode(token["token_bytes"])) for token in ranked)
    backend = _build_tiktoken(pieces, (config["pattern"],))
    surround(backend, ["<s>"])
    return backend


def read_merges(path: Path, files: Folder) -> tokenizers.Tokenizer:
    ids = files.read_json("vocab.json")
    pieces = Pieces(sorted(ids, key=ids.__getitem__))
    if not ids or sorted(ids.values()) != list(range(len(ids))):
        raise ValueError("it needs a vocab.json beside it, with ids that count from 0")
    _add_listed_tokens(pieces, files)
    lines = read_file(path).decode("utf-8-sig").splitlines()
    merges = [
        line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")
    ]
    is_qwen = find_class(files) == "Qwen2Tokenizer"  # these files do not say how to split
    patterns = splitting.QWEN if is_qwen else splitting.GPT2
    backend = pieces.build_byte_level(merges, patterns, takes_whole_words=False)
    backend.normalizer = normalizers.NFC() if is_qwen else None
    _surround_as_configured(backend, files)
    if find_class(files) == "RobertaTokenizer":
        backend.post_processor = processors.RobertaProcessing(
            ("</s>", ids["</s>"]), ("<s>", ids["<s>"])
        )
    return backend


def _read_sentencepiece(path: Path, files: Folder) -> tokenizers.Tokenizer:
    model = SentencePieceModel.parse(read_file(path))
    if not model.is_bpe:
        raise LoadError(
            f"{path} is not a BPE vocabulary, the only kind of SentencePiece that is read. "
            "Use --tokenizer to name a copy that has a tokenizer.json."
        )
    pieces = Pieces.from_kinds(model.spellings, model.kinds, marks_spaces=True)
    _add_listed_tokens(pieces, files)
    name = find_class(files).lower()
    if name == "chatglmtokenizer":
        for id, text in enumerate(_CHATGLM_TOKENS, len(model.spellings)):
            pieces.place(id, text)
    elif name == "baichuantokenizer":
        for id in _BAICHUAN_ROLE_IDS:
            pieces.place(id, model.spellings[id])

    cleaners: list[normalizers.Normalizer] = []
    if model.charsmap:
        cleaners.append(normalizers.Precompiled(model.charsmap))
    if model.collapses_spaces:
        cleaners.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    merges = pieces.merges_by_score(model.scores)
    backend = pieces.build_sentencepiece(merges, model.adds_space, cleaners)
    is_legacy = files.read_json("tokenizer_config.json").get("legacy") is not False
    if name == "llamatokenizer" and model.adds_space and not (is_legacy or cleaners):
        splitting.mark_spaces(backend, at_start=True, after_tokens=False)
    if name == "chatglmtokenizer":
        surround(backend, _CHATGLM_OPENING)
    else:
        _surround_as_configured(backend, files)
    return backend


def _read_ranks(path: Path) -> Pieces:
    """Each line has a token in base64, and its rank, which is its id."""
    lines = map(str.split, read_file(path).decode("utf-8-sig").splitlines())
    ranked = sorted((int(rank), base64.b64decode(token)) for token, rank in filter(None, lines))
    if len(ranked) < 256 or any(rank != id for id, (rank, _) in enumerate(ranked)):
        raise ValueError("some ranks are missing")
    return Pieces([_spell(token) for _, token in ranked])


def _spell(token: bytes) -> str:
    return token.decode("latin-1").translate(LETTER_OF_BYTE)


def _build_tiktoken(pieces: Pieces, patterns: splitting.Patterns) -> tokenizers.Tokenizer:
    merges = pieces.derive_merges(range(len(pieces.spellings)))
    return pieces.build_byte_level(merges, patterns, takes_whole_words=True)


def _add_listed_tokens(pieces: Pieces, files: Folder) -> None:
    for id, token in read_added_tokens(files).items():
        if not 0 <= id < len(pieces.spellings) + _MAX_ADDED_TOKENS:
            raise ValueError(f"the added token {id} lies far outside it")
        pieces.place(id, token.content, token.special, lstrip=token.lstrip, rstrip=token.rstrip)


def _surround_as_configured(backend: tokenizers.Tokenizer, files: Folder) -> None:
    settings = files.read_json("tokenizer_config.json")
    named = {"bos_token": "<s>", "eos_token": "</s>"} | read_named_tokens(files)
    surround(
        backend,
        [named["bos_token"]] * bool(settings.get("add_bos_token")),
        [named["eos_token"]] * bool(settings.get("add_eos_token")),
    )
