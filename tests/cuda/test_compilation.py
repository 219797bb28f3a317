"""What the compiler makes of the kernels. It needs no GPU."""

import itertools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from benchmarks.gpu.shapes import LLAMA_1B, LLAMA_8B, QWEN3
from tests.support.compiling import (
    SHARED_BYTES,
    compile_attention,
    compile_checkpoint,
    compile_look_up,
    compile_model,
    compile_tile,
    serve_images,
    serve_texts,
    serve_tokens,
)
from tests.support.cuda import RUNS_ALL_CASES, cases
from tests.support.encoders import save_encoder
from tests.support.published_configs import GPT_OSS_20B
from tests.support.stored_types import GGUF_TYPES, GROUPED_TYPES
from tests.support.tiny_configs import FAMILIES, TINY, VOCAB_SIZE
from tests.support.vision import TINY as TINY_VLMS
from tests.support.vision import save_tiny_vlm
from tokenmill.backends.cuda.kernels.tiles import TILES

ALL_OPTIONS = "persistent,split_k,prefetch,fused_rope"
_SHALLOW = {"num_hidden_layers": 1}
_GLM = (
    LLAMA_8B
    | _SHALLOW
    | {"model_type": "glm4_moe", "first_k_dense_replace": 0, "use_qk_norm": True}
)
MODELS = {
    # It uses every kernel, and is so narrow that it needs only one tile.
    "narrow": _GLM
    | dict.fromkeys(["hidden_size", "moe_intermediate_size", "vocab_size"], 256)
    | {"num_attention_heads": 2, "num_key_value_heads": 1}
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 1},
    "experts": _GLM | {"n_routed_experts": 128, "n_group": 8, "topk_group": 4},
    "llama-8b": LLAMA_8B | _SHALLOW,
    "llama-1b": LLAMA_1B | _SHALLOW,
    "qwen3": QWEN3 | _SHALLOW,
    "gemma2": {"model_type": "gemma2", "num_hidden_layers": 2, "dtype": "bfloat16"},
    "gemma4": {"model_type": "gemma4_text", "num_hidden_layers": 4, "dtype": "bfloat16"}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "gpt_oss": _SHALLOW
    | {"model_type": "gpt_oss", "num_local_experts": 32, "dtype": "bfloat16"}
    | {"quantization_config": GPT_OSS_20B["quantization_config"]},
    "deepseek_v3": _SHALLOW | {"model_type": "deepseek_v3", "dtype": "bfloat16"},
    "qwen3.5": {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "dtype": "bfloat16"}
    | {"full_attention_interval": 2},
    "nemotron": {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "dtype": "bfloat16"},
    "lfm2": {"model_type": "lfm2", "num_hidden_layers": 2, "full_attn_idxs": [1]}
    | {"hidden_size": 2048, "dtype": "bfloat16"},
    "gpt2": {"model_type": "gpt2", "n_layer": 1},
    "awkward": TINY["qwen3_moe"] | {"vocab_size": VOCAB_SIZE, "dtype": "float16"},
}
_CACHE_SHAPES = "narrow", "gemma4", "deepseek_v3"  # heads of 128, of 256 and 512, and latent
MINI_LM = _SHALLOW | {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
MINI_LM["max_position_embeddings"] = 512


@pytest.fixture(scope="module")
def in_compiler():
    """Calls a function in a process where Triton compiles."""
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        patch.delenv("TRITON_INTERPRET", raising=False)
        yield lambda *call: pool.submit(*call).result()


def check_any(kernel, capability):
    assert kernel.shared_bytes <= SHARED_BYTES[capability], (kernel.name, kernel.options)
    assert not re.search(r"(atom|red)\S*\.add\S*\.f\d", kernel.ptx)
    if kernel.options.get("launch_pdl"):  # the kernel before it may still be running
        before, wait, _ = kernel.ptx.partition("griddepcontrol.wait")
        assert wait and not re.search(r"\b(ld|st|atom|red)\S*\.global|cp\.async|\bret;", before)


def check_depth_order(kernel):
    """A thread may hold up to 4 neighbours. With more, an instruction's 16 terms are others."""
    widths = set(re.findall(r"kWidth = (\d+)", kernel.gpu_ir))
    assert widths <= {"4" if kernel.options.get("FORMAT") in ("int8", "stored") else "2"}
    assert set(re.findall(r"mma\S*\.m\d+n\d+k(\d+)", kernel.ptx)) == {"16"}


FORMATS = [(format, torch.bfloat16) for format in ("bfloat16", "int8", "int4")]
FORMATS += [(format, torch.float16) for format in ("float16", "int8", "int4")]


@pytest.mark.parametrize(
    ("capability", "format", "dtype"),
    cases(
        [(90, *FORMATS[0]), (90, *FORMATS[1]), (80, *FORMATS[2])],
        [(capability, *own) for capability in SHARED_BYTES for own in FORMATS],
    ),
)
def test_tiles(in_compiler, capability, format, dtype):
    tiles = TILES[format]
    for tile in cases([tiles[0], tiles[-1]], tiles):
        kernel = in_compiler(compile_tile, capability, format, dtype, tile)
        check_any(kernel, capability)
        check_depth_order(kernel)
        assert "cp.async" in kernel.ptx  # loads run ahead
        assert not kernel.spilled_bytes or tile.rows > 64


@pytest.mark.parametrize(
    ("capability", "name"),
    cases([(90, "q5_k")], itertools.product(SHARED_BYTES, GGUF_TYPES + GROUPED_TYPES)),
)
def test_tiles_of_stored_types(in_compiler, capability, name):
    for tile in cases([TILES["stored"][-2]], TILES["stored"]):
        kernel = in_compiler(compile_tile, capability, name, torch.bfloat16, tile)
        check_any(kernel, capability)
        check_depth_order(kernel)
        assert "cp.async" in kernel.ptx
        assert not kernel.spilled_bytes or tile.rows > 64 or "reordered" in name


@pytest.mark.parametrize("name", cases([], GGUF_TYPES + GROUPED_TYPES))
def test_embeddings_of_stored_types(in_compiler, name):
    check_any(in_compiler(compile_look_up, 90, name), 90)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    cases([], [(89, torch.bfloat16), (89, torch.float32), (80, torch.float32)]),
)
def test_the_widest_whole_head_fits(in_compiler, capability, dtype):
    """Gemma's are that wide, and EmbeddingGemma is published in float32."""
    for kernel in in_compiler(compile_attention, capability, 256, dtype):
        check_any(kernel, capability)


def test_the_tuning_options_reach_the_ptx(in_compiler):
    largest, *_, smallest = TILES["bfloat16"]
    persistent = largest._replace(kernel="persistent", num_stages=4)
    prefill = in_compiler(compile_tile, 90, *FORMATS[0], persistent, "pdl")
    decode = in_compiler(compile_tile, 90, *FORMATS[0], smallest, ALL_OPTIONS, True)
    for kernel in (prefill, decode):
        check_any(kernel, 90)
        check_depth_order(kernel)
        assert kernel.options["launch_pdl"] and not kernel.spilled_bytes
    assert "cp.async.bulk.tensor" in prefill.ptx
    assert decode.ptx.index("prefetch.global.L2") < decode.ptx.index("griddepcontrol.wait")
    assert re.search(
        r"bar\S*\.sync.*?atom\S*\.acq_rel.*?bar\S*\.sync.*?ld\.global\.cg", decode.ptx, re.S
    )
    assert "fma.rn.f32" not in decode.ptx  # rope rounds as its own kernel does


@pytest.mark.parametrize(
    ("capability", "name", "quantization", "options"),
    cases(
        [(90, "narrow", "none", "pdl")],
        [
            *itertools.product([90], MODELS, ["none"], [""]),
            *itertools.product([80], ["narrow"], ["none"], ["", ALL_OPTIONS]),
            *itertools.product([80, 89], ["gemma4", "deepseek_v3", "lfm2"], ["none"], [""]),
            *itertools.product([89], ["llama-8b", "gemma2", "gpt2"], ["none"], [""]),
            *itertools.product([90], ["llama-8b", "awkward"], ["int8", "int4"], [""]),
            *itertools.product(SHARED_BYTES, _CACHE_SHAPES, ["int8 cache"], [""]),
            *itertools.product([90], ["llama-8b"], ["none", "int4"], [ALL_OPTIONS, "tma,wgmma"]),
        ],
    ),
)
def test_a_model_compiles_all_it_needs_while_loading(
    in_compiler, capability, name, quantization, options
):
    settings = {"quantization": quantization, "max_model_len": 600}
    if quantization == "int8 cache":
        settings |= {"quantization": "none", "kv_cache_dtype": "int8"}
    settings["max_num_batched_tokens"] = 2048 if RUNS_ALL_CASES else 33
    loaded, late = in_compiler(compile_model, capability, MODELS[name], settings, options)
    assert late == []
    for kernel in loaded:
        check_any(kernel, capability)

    if "wgmma" in options:
        assert not any("mma.sync" in kernel.ptx for kernel in loaded)

    # How a row's sum is grouped follows from its layout. Nothing in softmax may be fused.
    attending = [kernel for kernel in loaded if kernel.name == "_attend"]
    merging = [kernel for kernel in loaded if kernel.name == "_merge_spans"]
    assert merging and not any("fma.rn.f32" in kernel.ptx for kernel in merging)
    for size in {kernel.options["SIZE"] for kernel in attending}:
        prefill, decode = (kernel for kernel in attending if kernel.options["SIZE"] == size)
        assert summed_layout(prefill) == summed_layout(decode)
        if name != "gpt2":  # whose products are float32
            assert "fma.rn.f32" not in prefill.ptx + decode.ptx
    if capability == 90 and name in ("narrow", "experts", "llama-8b", "llama-1b", "qwen3"):
        assert not decode.spilled_bytes


@pytest.mark.parametrize(
    ("capability", "name"),
    cases([], [(90, "narrow"), (90, "llama-1b"), (80, "narrow"), (89, "narrow")]),
)
def test_adapters_and_a_drafting_layer_compile_while_loading(in_compiler, capability, name):
    settings = {"enable_lora": True, "max_model_len": 600, "max_num_batched_tokens": 33}
    if name == "narrow":
        settings |= {"speculation": "lookup", "speculative_config": {"method": "mtp"}}
    loaded, late = in_compiler(compile_model, capability, MODELS[name], settings, "pdl")
    assert late == []
    for kernel in loaded:
        check_any(kernel, capability)


@pytest.mark.parametrize("name", cases([], ["gemma3", "qwen3_vl"]))
def test_a_tower_compiles_all_it_needs_while_loading(in_compiler, name, tmp_path):
    folder, settings = save_tiny_vlm(name, tmp_path), {"dtype": "bfloat16"}
    settings["max_num_batched_tokens"] = 33
    loaded, late = in_compiler(compile_checkpoint, 90, folder, settings, serve_images)
    assert late == [] and "_insert_features" in [kernel.name for kernel in loaded]
    for kernel in loaded:
        check_any(kernel, 90)


@pytest.mark.parametrize(
    ("capability", "dtype", "is_dry"),
    cases([(90, "bfloat16", True)], [(90, "bfloat16", False), (89, "float32", False)]),
)
def test_an_embedder_compiles_all_it_needs_while_loading(
    in_compiler, capability, dtype, is_dry, tmp_path
):
    save_encoder("bert", tmp_path, **MINI_LM)
    call = compile_checkpoint, capability, tmp_path, {"dtype": dtype}, serve_texts, "", is_dry
    loaded, late = in_compiler(*call)
    assert late == [] and {"_self_attend", "_pool"} <= {kernel.name for kernel in loaded}
    for kernel in () if is_dry else loaded:
        check_any(kernel, capability)


@pytest.mark.parametrize("name", cases([], FAMILIES))
def test_no_family_needs_another_variant_while_serving(in_compiler, tiny, name):
    """Their sizes are awkward, and Triton has other variants for multiples of 16."""
    settings = {"dtype": "bfloat16", "max_model_len": 310, "max_num_batched_tokens": 64}
    loaded, late = in_compiler(compile_checkpoint, 90, tiny(name), settings, serve_tokens, "", True)
    assert loaded and late == []


@pytest.mark.parametrize("name", cases([], TINY_VLMS))
def test_no_tower_needs_another_variant_while_serving(in_compiler, name, tmp_path):
    folder, settings = save_tiny_vlm(name, tmp_path), {"max_num_batched_tokens": 64}
    loaded, late = in_compiler(compile_checkpoint, 90, folder, settings, serve_images, "", True)
    assert loaded and late == []


def summed_layout(kernel):
    name = re.findall(r"\}\) : \(tensor<\d+x\d+xf32, (#\w+)>\)", kernel.gpu_ir)[-1]
    return re.search(f"{name} = (.*)", kernel.gpu_ir)[1]
