import codecs
import unicodedata

import pytest
import sentencepiece
import tiktoken
import transformers
from tokenizers import normalizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from tests.support.checkpoints import GPT2, real_folder
from tests.support.vocabularies import (
    TEXTS,
    ranks_file,
    train_ranks,
    train_sentencepiece,
    write_files,
)
from tokenmill import LoadError
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.pipeline.tokenizer import Tokenizer


def load(folder, files, tokenizer_class=None, **settings):
    config = {"tokenizer_config.json": {"tokenizer_class": tokenizer_class, **settings}}
    return Tokenizer.load(Checkpoint(write_files(folder, config | files)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "▁▁▁▁", "<b>"]},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
        {"byte_fallback": False},
    ],
)
def test_sentencepiece_against_its_library(tmp_path, options):
    model = train_sentencepiece(**options)
    ours = load(tmp_path, {"tokenizer.model": model})
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    for text in TEXTS:
        token_ids = theirs.encode(text)
        assert ours.encode(text, True) == token_ids, text
        assert theirs.unk_id() in token_ids or ours.decode(token_ids) == theirs.decode(token_ids)


def test_chatglm_adds_its_tokens_after_the_vocabulary(tmp_path):
    model = train_sentencepiece()
    listed = {"902": {"content": "[sMASK]"}, "903": {"content": "sop"}}
    ours = load(
        tmp_path, {"tokenizer.model": model}, "ChatGLMTokenizer", added_tokens_decoder=listed
    )
    words = sentencepiece.SentencePieceProcessor(model_proto=model).encode("philosophy people")
    assert ours.encode("<|user|>philosophy people", True) == [901, 903, 906, *words]


@pytest.mark.parametrize("family", ["qwen", "glm4"])
def test_tiktoken_against_its_library(tmp_path, family):
    tokens = train_ranks()
    as_saved = codecs.BOM_UTF8 + ranks_file(tokens).replace(b"\n", b"\r\n") + b"\r\n"
    if family == "qwen":
        specials, pattern = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], PRETOKENIZE_REGEX
        ours, opening = load(tmp_path, {"qwen.tiktoken": as_saved}), []
    else:
        specials = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>"]
        pattern, opening = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), [902, 904]
        listed = {900 + i: {"content": text, "special": True} for i, text in enumerate(specials)}
        files = {"tokenizer.model": as_saved}
        ours = load(tmp_path, files, "ChatGLM4Tokenizer", added_tokens_decoder=listed)
    theirs = tiktoken.Encoding(
        family,
        pat_str=pattern,
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={text: 900 + index for index, text in enumerate(specials)},
    )
    for text in [*TEXTS, " a".join(specials)]:
        normal = unicodedata.normalize("NFC", text) if family == "qwen" else text
        assert ours.encode(text, True) == opening + theirs.encode(normal, allowed_special="all")
    assert list(map(ours.token_bytes, range(900))) == tokens


def test_gpt2s_real_vocabulary_in_the_older_formats(tmp_path):
    original = Tokenizer.load(Checkpoint(real_folder(GPT2)))
    original.backend.model.save(str(tmp_path))  # vocab.json and merges.txt, as OPT has them
    ours = load(tmp_path, {}, "GPT2Tokenizer", bos_token="<|endoftext|>", add_bos_token=True)
    tokens = list(map(original.token_bytes, range(50256)))
    from_ranks = load(tmp_path / "ranks", {"qwen.tiktoken": ranks_file(tokens)})
    ranks = {token: rank for rank, token in enumerate(tokens)}
    theirs = tiktoken.Encoding(
        "", pat_str=PRETOKENIZE_REGEX, mergeable_ranks=ranks, special_tokens={}
    )
    for text in TEXTS:
        assert ours.encode(text, True) == [50256, *original.encode(text, False)]
        assert from_ranks.encode(text, True) == theirs.encode(unicodedata.normalize("NFC", text))


@pytest.fixture(scope="module")
def saved_tokenizers(tmp_path_factory):
    """A tokenizer.json of each kind, which splits text as no class of transformers does."""
    folder = tmp_path_factory.mktemp("saved")
    marked = load(
        folder / "marked", {"tokenizer.model": train_sentencepiece()}, add_bos_token=True
    ).backend
    as_bytes = load(folder / "bytes", {"qwen.tiktoken": ranks_file(train_ranks())}).backend
    as_bytes.normalizer, as_bytes.model.ignore_merges = normalizers.Lowercase(), False
    return {"marked": marked.to_str().encode(), "bytes": as_bytes.to_str().encode()}


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "kind"),
    [
        ("llama", "LlamaTokenizer", "marked"),
        ("llama", "CodeLlamaTokenizer", "marked"),
        ("llama", "LlamaTokenizerFast", "bytes"),
        ("llama", "PreTrainedTokenizerFast", "bytes"),
        ("mistral", "LlamaTokenizer", "marked"),
        ("mixtral", "LlamaTokenizer", "marked"),
        ("phi3", "LlamaTokenizer", "marked"),
        ("phi3", "GPT2Tokenizer", "bytes"),
        ("qwen2", "LlamaTokenizerFast", "bytes"),
        ("qwen3", "Qwen2Tokenizer", "bytes"),
        ("qwen3_moe", None, "bytes"),
        ("gemma2", "GemmaTokenizer", "marked"),
        ("gemma3_text", None, "marked"),
        ("glm4", "PreTrainedTokenizer", "bytes"),
        ("granite", "GPT2Tokenizer", "bytes"),
        ("smollm3", "PreTrainedTokenizerFast", "bytes"),
        ("smollm3", "GPT2Tokenizer", "bytes"),
        ("opt", None, "bytes"),
    ],
)
def test_classes_against_transformers(
    saved_tokenizers, tmp_path, model_type, tokenizer_class, kind
):
    files = {"config.json": {"model_type": model_type}, "tokenizer.json": saved_tokenizers[kind]}
    ours = load(tmp_path, files, tokenizer_class, add_bos_token=True)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in [*TEXTS[:60], "a</s>b</s> c"]:
        assert ours.encode(text, True) == theirs.encode(text), text


def test_tokens_that_only_the_settings_declare(saved_tokenizers, tmp_path):
    listed = {900: {"content": "<|im_start|>"}, 901: {"content": "<|x|>", "special": True}}
    settings = {"added_tokens_decoder": listed, "additional_special_tokens": ["<|im_start|>"]}
    ours = load(
        tmp_path, {"tokenizer.json": saved_tokenizers["marked"]}, "LlamaTokenizer", **settings
    )
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "<|im_start|>a<|x|>b"
    assert ours.encode(text, True) == theirs.encode(text)
    assert ours.special_tokens.keys() == {0, 1, 2, 900, 901}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", lambda: train_sentencepiece()[:4000], "Cannot read .*download it"),
        ("tokenizer.model", lambda: b"", "Cannot read .*download it"),
        ("tokenizer.model", lambda: b"version https://git-lfs.github.com", "git lfs pull"),
        (
            "tokenizer.model",
            lambda: train_sentencepiece(model_type="unigram", vocab_size=500),
            "not a BPE vocabulary.*--tokenizer",
        ),
        ("qwen.tiktoken", lambda: ranks_file(train_ranks())[:-2], "Cannot read .*download it"),
        ("qwen.tiktoken", lambda: b"<html>", "Cannot read .*download it"),
        ("merges.txt", lambda: b"a b", "needs a vocab.json"),
    ],
)
def test_a_damaged_vocabulary(tmp_path, name, content, message):
    with pytest.raises(LoadError, match=message):
        load(tmp_path, {name: content()})
