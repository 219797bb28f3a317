# ruff: noqa: RUF001

import pytest
import transformers

from tests.support.scripted_text import ScriptedModel, byte_tokenizer
from tokenmill import InvalidRequestError, SamplingParams
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.request import Infill, Request
from tokenmill.pipeline.input.infill import InfillEncoder
from tokenmill.pipeline.tokenizer import Tokenizer

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
STARCODER = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|endoftext|>")
DEEPSEEK = ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<｜end▁of▁sentence｜>")


def model_with(tokens):
    return ScriptedModel(tokenizer=byte_tokenizer((), added=tokens))


@pytest.mark.parametrize(("tokens", "bos"), [(QWEN, ""), (STARCODER, ""), (DEEPSEEK, "<s>")])
def test_the_format_is_recognised_from_the_vocabulary(tokens, bos):
    model, (prefix, suffix, middle, stop) = model_with(tokens), tokens
    prepared = model.prepare(Infill("def f(", "): pass"))
    assert (
        prepared.job.prompt_ids == model.ids_of(f"{bos}{prefix}def f({suffix}): pass{middle}")[:-1]
    )
    token_ids = model.ids_of(f" x{stop}")[:-1]
    assert token_ids[-1] in prepared.job.stop_ids
    assert model.fold(prepared, model.as_tokens(token_ids)).text == " x"


def test_code_llama_has_a_space_before_the_prefix_alone(tmp_path):
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "a",
        "b",
        "▁a",
        "▁b",
    ]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    theirs = transformers.CodeLlamaTokenizer(vocab, [("▁", "a"), ("▁", "b")])
    theirs.save_pretrained(tmp_path)
    ours = InfillEncoder(Tokenizer.load(Checkpoint(tmp_path)))
    orders = [ours.encode(Infill("a b", "b a", suffix_first)) for suffix_first in (False, True)]
    assert [" ".join(theirs.convert_ids_to_tokens(ids)) for ids in orders] == [
        "<s> ▁<PRE> ▁a ▁b ▁<SUF> b ▁a ▁<MID>",
        "<s> ▁<PRE> ▁<SUF> b ▁a ▁<MID> ▁a ▁b",
    ]
    assert theirs.eot_id in ours.stop_ids


def test_a_marker_in_the_code_stays_text():
    model, code = model_with(QWEN), "x = '<|fim_middle|></s>'"
    token_ids = model.prepare(Infill(code, code)).job.prompt_ids
    assert (
        len(token_ids) == 3 + 2 * len(code) and model.tokenizer.decode(token_ids).count(code) == 2
    )


def test_what_cannot_be_filled_in_is_refused():
    with pytest.raises(InvalidRequestError, match="cannot fill in the middle"):
        model_with(()).prepare(Infill("a", "b"))
    with pytest.raises(InvalidRequestError, match="take the prefix first"):
        model_with(QWEN).prepare(Infill("a", "b", suffix_first=True))
    with pytest.raises(InvalidRequestError, match="cannot be truncated"):
        model_with(QWEN).prepare(Infill("a", "b"), truncate_prompt_tokens=3)
    with pytest.raises(InvalidRequestError, match="echo"):
        Request(Infill("a", "b"), SamplingParams(), echo=True)
