"""A GGUF file's own tokenizer and template."""

import pytest
import sentencepiece
import transformers
from tokenizers import Regex, pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from tests.support.checkpoints import SMOLLM, real_folder
from tests.support.gguf_files import describe_byte_level, write_gguf
from tests.support.vocabularies import TEXTS, train_sentencepiece
from tokenmill import LLM, LoadError
from tokenmill.checkpoints.gguf import vocabulary
from tokenmill.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokenmill.checkpoints.vocabularies.sentencepiece_model import SentencePieceModel
from tokenmill.pipeline.input.template_source import find_chat_format
from tokenmill.pipeline.tokenizer import Tokenizer


def describe_sentencepiece(content, **others):
    model = SentencePieceModel.parse(content)
    values = {
        "model": "llama",
        "tokens": [*model.spellings, "<|end|>", "[PAD901]"],
        "scores": [*model.scores, 0.0, 0.0],
        "token_type": [*model.kinds, 4, 5],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (values | others).items()}


@pytest.fixture
def checkpoint_with(tiny, tmp_path):
    return lambda metadata: GgufCheckpoint(
        [write_gguf(tiny("llama"), tmp_path / "model.gguf", metadata=metadata)]
    )


def test_smollm_tokenizes_as_its_original(checkpoint_with):
    checkpoint = checkpoint_with(describe_byte_level(real_folder(SMOLLM), "smollm"))
    ours = Tokenizer.load(checkpoint)
    theirs = transformers.TokenizersBackend.from_pretrained(real_folder(SMOLLM))
    for text in [*TEXTS, "Steps:\n\n1.  2<|im_end|> 345"]:
        assert ours.encode(text, True) == theirs.encode(text), text
    assert ours.special_tokens.keys() == theirs.added_tokens_decoder.keys()
    assert find_chat_format(checkpoint, ours, None).source == theirs.chat_template


def test_the_ways_to_split_are_those_that_transformers_knows():
    shared = vocabulary.PATTERNS.keys() & GGUF_PRE_TOKENIZER_SPLITS.keys()
    assert len(shared) >= 16
    assert all(vocabulary.PATTERNS[name] == (GGUF_PRE_TOKENIZER_SPLITS[name],) for name in shared)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bloom", "It's| x+=|.|y| 12345| ok你好|!\n\n|2"),
        ("deepseek-coder", "It|'|s| x|+=|.|y| |1|2|3|4|5| ok|你好|!|\n|\n|2"),
        ("deepseek-llm", "It|'|s| x|+=.|y| |12345| ok|你好|!|\n|\n|2"),
        ("deepseek-v3", "It|'s| x|+=.|y| |123|45| ok|你好|!\n\n|2"),
        ("falcon", "It|'|s| x|+=.|y| |123|45| ok你好|!|\n|\n|2"),
        ("mpt", "It|'s| x|+=.|y| 12345| ok你好|!|\n|\n|2"),
        ("seed-coder", "It|'s| x|+=.|y| |1|2|3|4|5| ok你好|!|\n\n|2"),
        ("starcoder", "It|'s| x|+=.|y| |1|2|3|4|5| ok你好|!|\n\n|2"),
    ],
)
def test_the_other_ways_to_split(name, words):
    """llama.cpp cuts at the same places."""
    splitters = [pre_tokenizers.Split(Regex(p), "isolated") for p in vocabulary.PATTERNS[name]]
    found = pre_tokenizers.Sequence(splitters).pre_tokenize_str(words.replace("|", ""))
    assert "|".join(word for word, _ in found) == words


def test_gemma4_has_merges_in_place_of_scores(checkpoint_with):
    tokens = ["<unk>", "<bos>", "<eos>", "<0x21>", "▁", "a", "b", "ab", "▁a"]
    values = {"model": "gemma4", "tokens": tokens, "merges": ["▁ a", "a b"], "bos_token_id": 1}
    ours = Tokenizer.load(checkpoint_with({f"tokenizer.ggml.{k}": v for k, v in values.items()}))
    assert ours.encode("ab ab!", True) == [1, 7, 8, 6, 3]
    assert ours.decode([8, 6, 3]) == " ab!"


def test_a_control_token_is_followed_by_one_space(checkpoint_with):
    ours = Tokenizer.load(checkpoint_with(describe_sentencepiece(train_sentencepiece())))
    assert "".join(ours.spellings(ours.encode("<s>a</s> b", False))) == "<s>▁a</s>▁b"


def test_a_template_of_the_wrong_type_is_named(checkpoint_with):
    with pytest.raises(LoadError, match=r"tokenizer.chat_template is .* of the wrong type"):
        checkpoint_with({"tokenizer.chat_template": 5}).read_json("tokenizer_config.json")


@pytest.mark.parametrize(("written", "expected"), [(1.25, 1.25), (0.87825, 1.0)])
def test_yarns_attention_factor(checkpoint_with, written, expected):
    values = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": written, "yarn_ext_factor": 1.0}
    config = checkpoint_with(
        {f"llama.rope.scaling.{k}": v for k, v in values.items()}
    ).read_config()
    assert config["rope_scaling"]["attention_factor"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("adds_space", [True, False], ids=["llama", "gemma"])
def test_sentencepiece_against_its_library(checkpoint_with, adds_space):
    whole = [] if adds_space else ["▁▁", "▁▁▁", "<b>"]
    content = train_sentencepiece(add_dummy_prefix=adds_space, user_defined_symbols=whole)
    checkpoint = checkpoint_with(describe_sentencepiece(content, add_space_prefix=adds_space))
    ours = Tokenizer.load(checkpoint)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=content)
    for text in [*TEXTS, " ", "  a"]:
        assert ours.encode(text, True) == theirs.encode(text, add_bos=True), text
    assert checkpoint.read_json("generation_config.json")["eos_token_id"] == [2, 900]
    assert 900 in ours.special_tokens and ours.token_bytes(901) == b""


def test_a_reply_in_harmony_goes_on_after_its_first_message(checkpoint_with):
    tokens = ["<|end|>", "<|return|>", "<|call|>", "a"]
    values = {"tokens": tokens, "token_type": [3, 3, 3, 1], "eos_token_id": 1}
    checkpoint = checkpoint_with({f"tokenizer.ggml.{key}": own for key, own in values.items()})
    assert checkpoint.read_json("generation_config.json")["eos_token_id"] == [1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "rwkv"}, "model = 'rwkv'.*--tokenizer"),
        ({"model": "gpt2", "pre": "novel"}, "pre = 'novel'.*--tokenizer"),
        ({"model": "gpt2", "pre": "qwen2", "merges": ["no such"]}, "Cannot read"),
        ({"scores": [0.0]}, "scores do not match"),
        ({"tokens": [1, 2]}, "tokens is of the wrong type"),
    ],
)
def test_a_vocabulary_that_cannot_be_used(checkpoint_with, changes, message):
    with pytest.raises(LoadError, match=message):
        Tokenizer.load(checkpoint_with(describe_sentencepiece(train_sentencepiece(), **changes)))


def test_another_tokenizer_stands_in(tiny, tmp_path):
    metadata = describe_sentencepiece(train_sentencepiece(), model="rwkv")
    path = write_gguf(tiny("llama"), tmp_path / "model.gguf", metadata=metadata)
    with LLM(path, tokenizer=real_folder(SMOLLM), threads=1) as llm:
        assert llm.generate("<|im_start|>")[0].prompt_token_ids == [1]
