"""Quantized GGUF files, from end to end."""

import contextlib
import re

import gguf
import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import SMOLLM, make_tiny, real_folder
from tests.support.gguf_files import describe_byte_level, write_gguf
from tests.support.scoring import model_scores, our_scores, random_ids, score_errors
from tokenmill import LLM, SamplingParams
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load_engine

TOKEN_IDS = random_ids(60)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}


@pytest.fixture(scope="module")
def blocks_by_type():
    """Random blocks with weights of a usual size, since the package cannot write most types."""
    generator, found = np.random.default_rng(0), {}
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        blocks = generator.integers(0, 256, (4000, block_bytes), np.uint8)
        with contextlib.suppress(NotImplementedError), np.errstate(all="ignore"):
            sizes = np.sqrt(np.mean(gguf.dequantize(blocks, kind) ** 2, axis=1))
            found[kind.name] = blocks[np.argsort(np.abs(np.log(sizes / 0.04)))[:20]]
    return found


def write_pair(folder, blocks_by_type, choose_type):
    """A quantized file, and one with the same values in float32."""
    generator, values = np.random.default_rng(0), {}

    def store(name, weight):
        kind = gguf.GGMLQuantizationType[choose_type(name)]
        shape = (*weight.shape[:-1], weight.shape[-1] // gguf.GGML_QUANT_SIZES[kind][0])
        raw = generator.choice(blocks_by_type[kind.name], shape).reshape(*shape[:-1], -1)
        values[name] = gguf.dequantize(raw, kind)
        return kind.name, raw

    quantized = write_gguf(folder, folder / "quantized.gguf", store)
    return quantized, write_gguf(folder, folder / "plain.gguf", tensors=values)


def test_every_type_that_the_package_reads_in_one_file(blocks_by_type, tmp_path, caplog):
    make_tiny("llama", **WIDE, num_hidden_layers=4).save_pretrained(tmp_path)
    unused = [name for name in blocks_by_type if name not in ("F32", "F16", "BF16")]
    assert len(unused) >= 23
    quantized, plain = write_pair(
        tmp_path, blocks_by_type, lambda name: unused.pop() if unused else "Q4_K"
    )
    assert not unused
    expected = our_scores(LLM(plain, threads=1), TOKEN_IDS)
    assert not score_errors(expected, quantized, TOKEN_IDS, dtype="float32", threads=1).any()
    assert "widened" not in caplog.text
    errors = score_errors(expected, quantized, TOKEN_IDS, threads=1)
    as_int8 = score_errors(expected, plain, TOKEN_IDS, quantization="int8", threads=1)
    assert errors.mean() < 1.5 * as_int8.mean()
    assert re.search("IQ2_XS.* widened to int8. They take .* in place of", caplog.text)


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "Q8_0"), ("phi3", "Q4_0"), ("llama", "Q4_K"), ("mixtral", "Q4_K")]
)
def test_some_types_keep_their_values_and_size(blocks_by_type, tmp_path, name, kind):
    changes = {"rope_parameters": None, "num_key_value_heads": 4}
    make_tiny(name, **WIDE, **changes).save_pretrained(tmp_path)
    quantized, plain = write_pair(tmp_path, blocks_by_type, lambda name: kind)
    expected = our_scores(LLM(plain, threads=1), TOKEN_IDS)
    assert np.median(score_errors(expected, quantized, TOKEN_IDS, threads=1)) < 0.02
    loaded = load_engine(ModelConfig(model=str(quantized), threads=1))
    loaded.model.close()
    assert loaded.backend.weight_format == kind.lower()
    # A router's five rows are padded to 64 in float32, which shows at this size.
    assert (
        loaded.backend.weight_bytes < (1.15 + 0.1 * (name == "mixtral")) * quantized.stat().st_size
    )


def test_smollm_chats_and_scores_within_its_formats_own_error(tmp_path):
    folder, rounded = real_folder(SMOLLM), {}

    def store(name, weight):
        if re.search("attn_[qk]|token_embd", name):  # exact, so the oracle needs no reordering
            return "BF16"
        kind = gguf.GGMLQuantizationType["Q4_0" if "ffn" in name else "Q8_0"]
        raw = gguf.quantize(weight, kind)
        rounded[name] = torch.from_numpy(gguf.dequantize(raw, kind))
        return kind.name, raw

    path = write_gguf(folder, tmp_path / "a.gguf", store, describe_byte_level(folder, "smollm"))
    text = (
        "The mill stood by the river, where the water turned its wheel all year. Farmers brought "
        "their grain in the autumn, and the miller kept one sack in sixteen as his pay."
    )
    with LLM(path, threads=1) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=9))
        assert "Paris" in result.outputs[0].text
        (ended,) = llm.chat(question, SamplingParams(logit_bias={2: 100}))
        assert ended.outputs[0].finish_reason == "stop"
        token_ids = llm.generate(text, SamplingParams(max_tokens=1))[0].prompt_token_ids
        ours = our_scores(llm, token_ids)

    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    original = model_scores(oracle, token_ids)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, oracle.config.num_hidden_layers)
    for key, weight in oracle.named_parameters():
        weight.data = rounded.pop(names.get_name(key, [".weight"]), weight.data)
    assert not rounded
    as_rounded = model_scores(oracle, token_ids)
    own_error = np.abs(as_rounded - original).mean()
    assert np.abs(ours - original).mean() < 1.15 * own_error
    assert np.abs(ours - as_rounded).mean() < 0.2 * own_error
