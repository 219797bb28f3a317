import base64
import codecs
import json
import unicodedata

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers
from tokenizers import normalizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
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
from tokenmill.core.config import ModelConfig
from tokenmill.pipeline.builder import PipelineBuilder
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
        ("llama", "GPT2Tokenizer", "bytes"),
        ("qwen2", "LlamaTokenizerFast", "bytes"),
        ("qwen3_moe", None, "bytes"),
        ("gemma2", "GemmaTokenizer", "marked"),
        ("opt", None, "bytes"),
    ],
)
def test_no_class_replaces_what_tokenizer_json_says(
    saved_tokenizers, tmp_path, model_type, tokenizer_class, kind
):
    files = {"config.json": {"model_type": model_type}, "tokenizer.json": saved_tokenizers[kind]}
    ours = load(tmp_path, files, tokenizer_class, legacy=False)
    theirs = tokenizers.Tokenizer.from_buffer(saved_tokenizers[kind])
    for text in [*TEXTS[:60], " a</s>b</s> c"]:
        assert ours.encode(text, True) == theirs.encode(text).ids, text


def test_add_prefix_space_overrules_the_file(saved_tokenizers, tmp_path):
    files = {"tokenizer.json": saved_tokenizers["marked"]}
    llama = load(tmp_path / "llama", files, "LlamaTokenizer", add_prefix_space=False)
    assert "".join(llama.spellings(llama.encode("a</s>b c", False))) == "a</s>b▁c"
    files = {"tokenizer.json": (real_folder(GPT2) / "tokenizer.json").read_bytes()}
    gpt2 = load(tmp_path / "gpt2", files, "GPT2Tokenizer", add_prefix_space=True)
    assert gpt2.spellings(gpt2.encode("a", False)) == ["Ġa"]


def test_a_special_token_that_the_file_normalizes_is_still_found(saved_tokenizers, tmp_path):
    saved = json.loads(saved_tokenizers["marked"])
    saved["added_tokens"] = [token | {"normalized": True} for token in saved["added_tokens"]]
    assert 2 not in tokenizers.Tokenizer.from_str(json.dumps(saved)).encode("a</s>").ids
    ours = load(tmp_path, {"tokenizer.json": saved}, "LlamaTokenizer")
    assert ours.encode("a</s>", False)[-1] == 2 and 2 in ours.special_tokens


@pytest.mark.parametrize(("legacy", "expected"), [(True, "▁▁a</s>▁b"), (False, "▁▁a</s>b")])
def test_legacy_says_whether_a_space_follows_a_token(tmp_path, legacy, expected):
    files = {"tokenizer.model": train_sentencepiece()}
    ours = load(tmp_path, files, "LlamaTokenizer", legacy=legacy)
    assert "".join(ours.spellings(ours.encode(" a</s>b", False))) == expected


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[THINK]"]], ids=["v3", "v13"])
def test_tekken_against_tiktoken(tmp_path, listed):
    tokens, pattern = train_ranks(), GGUF_PRE_TOKENIZER_SPLITS["tekken"]
    content = {
        "config": {"pattern": pattern, "default_vocab_size": 830, "default_num_special_tokens": 30},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": listed and [{"rank": i, "token_str": t} for i, t in enumerate(listed)],
    }
    ours = Tokenizer.load(Checkpoint(write_files(tmp_path, {"tekken.json": content})))
    ranks = {token: rank for rank, token in enumerate(tokens[:800])}
    theirs = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    for text in TEXTS:
        assert ours.encode(text, True) == [1, *(30 + id for id in theirs.encode(text))], text
    assert ours.encode(f"{'[THINK]' if listed else '[INST]'}<SPECIAL_29>", False) == [3, 29]
    assert ours.named_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_tokens_that_only_the_settings_declare(saved_tokenizers, tmp_path):
    listed = {
        900: {"content": "<|im_start|>", "normalized": False},
        901: {"content": "<|x|>", "special": True},
    }
    settings = {"added_tokens_decoder": listed, "additional_special_tokens": ["<|im_start|>"]}
    ours = load(
        tmp_path, {"tokenizer.json": saved_tokenizers["marked"]}, "LlamaTokenizer", **settings
    )
    theirs, text = transformers.TokenizersBackend.from_pretrained(tmp_path), "<|im_start|>a<|x|>b"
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
        ("tekken.json", lambda: b'{"config": {}}', "Cannot read .*download it"),
        ("merges.txt", lambda: b"a b", "needs a vocab.json"),
    ],
)
def test_a_damaged_vocabulary(tmp_path, name, content, message):
    with pytest.raises(LoadError, match=message):
        load(tmp_path, {name: content()})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("tokenizer_config.json", "chat_template", 5),
        ("tokenizer_config.json", "chat_template", [{"name": "default", "template": 5}]),
        ("tokenizer_config.json", "eos_token", {"content": 2}),
        ("tokenizer_config.json", "add_bos_token", "false"),
        ("tokenizer_config.json", "added_tokens_decoder", {"x": {"content": "a"}}),
        ("tokenizer_config.json", "tokenizer_class", ["A"]),
        ("special_tokens_map.json", "additional_special_tokens", "<a>"),
        ("added_tokens.json", "<a>", "900"),
        ("generation_config.json", "eos_token_id", [2, "3"]),
        ("generation_config.json", "do_sample", "no"),
        ("generation_config.json", "temperature", "0.5"),
        ("generation_config.json", "max_new_tokens", [1]),
        ("config.json", "eos_token_id", "</s>"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(saved_tokenizers, tmp_path, name, key, value):
    files = {"tokenizer.json": saved_tokenizers["marked"], name: {key: value}}
    with pytest.raises(LoadError, match=f"{name}.*{key.replace('_new', '')}.*Correct that file"):
        PipelineBuilder.load(ModelConfig(model="m"), Checkpoint(write_files(tmp_path, files)), 900)
