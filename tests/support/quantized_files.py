"""Tiny checkpoints in each quantized format. `tests/makers` checks the formats' own libraries.

A writer takes a module's weights, and returns its tensors by suffix and the values that they hold.
"""

import json
import re
from functools import partial

import safetensors.torch
import torch

from tests.support.checkpoints import make_tiny

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
SIZES |= {"intermediate_size": 192, "num_hidden_layers": 1}
_QUANTIZED = re.compile(r"_proj(_qkvz?|_z|_with_mqa)?\.weight$")
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _pack(values, num_bits):
    """Along the last axis, into int32."""
    shifted = values.long().unflatten(-1, (-1, 32 // num_bits)) << torch.arange(0, 32, num_bits)
    return shifted.sum(-1).to(torch.int32)


def _round_to_integers(weight, num_bits, groups, is_symmetric):
    """Unsigned codes, float16 scales and zeros of [row, group], and the values."""
    top, columns = 2**num_bits - 1, [weight[:, groups == g] for g in range(groups.max() + 1)]
    low, high = (torch.stack([f(own, 1) for own in columns], 1) for f in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(high, -low) if is_symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (num_bits - 1)) if is_symmetric else (-low / scales).round()
    if not is_symmetric:
        zeros[0] = 0
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def _group(weight, size, is_shuffled=False):
    return (torch.randperm if is_shuffled else torch.arange)(weight.shape[1]) // size


def _awq(weight):
    codes, scales, zeros, values = _round_to_integers(weight, 4, _group(weight, 64), False)

    def pack(own):
        return _pack(own.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, values


def _gptq(weight, num_bits, is_act_order, lowered):
    groups = _group(weight, 128, is_act_order)
    codes, scales, zeros, values = _round_to_integers(weight, num_bits, groups, not is_act_order)
    packed = {"qweight": _pack(codes, num_bits).T, "qzeros": _pack(zeros.T - lowered, num_bits)}
    others = {"scales": scales.T, "g_idx": groups.int(), "bias": torch.zeros(len(weight))}
    return packed | others, values


def _packed_integers(weight):
    groups = _group(weight, 32, is_shuffled=True)
    codes, scales, zeros, values = _round_to_integers(weight, 4, groups, False)
    packed = {"weight_packed": _pack(codes, 4), "weight_zero_point": _pack(zeros.T, 4).T}
    others = {"weight_shape": torch.tensor(weight.shape), "weight_g_idx": groups.int()}
    return packed | others | {"weight_scale": scales}, values


def _int8(weight):
    codes, scales, _, values = _round_to_integers(weight, 8, _group(weight, 1000), True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def _fp8(weight, block):
    rows, columns = (torch.arange(size) // (block or size) for size in weight.shape)
    scales = (1 + torch.rand(rows[-1] + 1, columns[-1] + 1)) / 400
    codes = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
    named = {"weight_scale_inv": scales} if block else {"weight_scale": scales.reshape(())}
    tensors = named | {"weight": codes, "input_scale": torch.ones(())}
    return tensors, codes.float() * scales[rows][:, columns]


def round_to_fp4(weight, scales):
    spread = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight / spread)[..., None] - _FP4).abs().argmin(-1)
    return _pack(codes, 4).view(torch.uint8), _FP4[codes] * spread


def _nvfp4(weight, is_modelopt):
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 * 512).to(torch.float8_e4m3fn)
    codes, values = round_to_fp4(weight, scales.float() / 512)
    own = {"weight_packed": codes, "weight_global_scale": torch.tensor([512.0])}
    if is_modelopt:
        own = {"weight": codes, "weight_scale_2": torch.tensor(1 / 512)}
    return own | {"weight_scale": scales}, values


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
# By name: the writer, the quantization_config, and the type that it runs in.
FORMATS = {
    "awq": (
        _awq,
        {"quant_method": "awq", "group_size": 64, "version": "GEMM"},
        "int4-g64-float16-zeros",
    ),
    "gptq": (partial(_gptq, num_bits=4, is_act_order=False, lowered=1), _GPTQ, "int4-g128-float16"),
    "gptq-act-order": (
        partial(_gptq, num_bits=4, is_act_order=True, lowered=1),
        _GPTQ | {"desc_act": True, "sym": False},
        "int4-g128-float16-zeros-reordered",
    ),
    "gptq-v2-8": (
        partial(_gptq, num_bits=8, is_act_order=False, lowered=0),
        _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
        "int8-g128-float16",
    ),
    "w4a16": (
        _packed_integers,
        compressed(num_bits=4, group_size=32),
        "int4-g32-float16-zeros-reordered",
    ),
    "w8a8": (_int8, compressed(num_bits=8), "int8-row-float16"),
    "fp8": (partial(_fp8, block=None), {"quant_method": "fp8"}, "fp8-row-float32"),
    "fp8-block": (
        partial(_fp8, block=128),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "fp8-g128-float32",
    ),
    "nvfp4": (
        partial(_nvfp4, is_modelopt=False),
        compressed(num_bits=4, type="float", group_size=16),
        "nvfp4-g16-e4m3",
    ),
    "modelopt": (partial(_nvfp4, is_modelopt=True), {"quant_algo": "NVFP4"}, "nvfp4-g16-e4m3"),
}


def save_quantized(folder, format, family="llama", **changes):
    """Writes the folders `quantized`, and `plain` with the same values in float32."""
    plain, quantized = folder / "plain", folder / "quantized"
    make_tiny(family, **SIZES | changes).save_pretrained(plain)
    (write, settings, _), tensors = FORMATS[format], {}
    values = safetensors.torch.load_file(plain / "model.safetensors")
    for name, weight in values.items():
        if not _QUANTIZED.search(name):
            tensors[name] = weight.bfloat16()
            continue
        own, values[name] = write(weight)
        module = name.removesuffix(".weight")
        own = {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in own.items()}
        tensors = own | tensors  # a real bias comes before its weight, and stays
    quantized.mkdir()
    safetensors.torch.save_file(
        {k: v.contiguous() for k, v in values.items()}, plain / "model.safetensors"
    )
    safetensors.torch.save_file(tensors, quantized / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": settings}
    (quantized / "config.json").write_text(json.dumps(config))
    return quantized, plain
