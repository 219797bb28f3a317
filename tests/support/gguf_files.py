"""Writes checkpoints as GGUF, as llama.cpp's converter lays them out."""

import json
import re

import gguf
import numpy as np
import safetensors.torch

from tests.support.gguf_conversions import CONVERSIONS
from tests.support.tiny_configs import TINY

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "vocab_size": "vocab_size",
}
# Tiny models, without the options that GGUF has no place for.
_GEMMA = {"query_pre_attn_scalar": 22}
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_MAMBA = {"time_step_limit": [0.0, float("inf")]}
_GRANITE = {"mamba_d_state": 24, "head_dim": 14, "hidden_size": 84}
CONVERTIBLE = {
    "llama-biased-tied": {},
    "llama3-rope": {},
    "linear-rope": {},
    "mistral": {},
    "mixtral": {},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 6, "sliding_window_pattern": 6}
    | {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {},
    "ministral3": {},
    "gpt_oss": {},
    "gemma4_text": {"vocab_size_per_layer_input": 211},
    "gemma4-experts": {"final_logit_softcapping": 30.0},  # which llama.cpp assumes if none is given
    "deepseek_v3": {"attention_bias": False}
    | {"rope_parameters": TINY["deepseek_v3"]["rope_parameters"] | {"mscale": 0.8}},
    "glm4_moe_lite": {"rope_interleave": True, "q_lora_rank": 19},
    "qwen3_5_text": _DELTA_NET | {"attention_bias": False},
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET | {"mlp_only_layers": []},
    "granite": {},
    "granitemoehybrid": _GRANITE,
    "granitemoehybrid-dense": _GRANITE,
    "nemotron_h": _MAMBA | {"hybrid_override_pattern": "M-*-M", "use_bias": False},
    "nemotron_h-latent": _MAMBA | {"hybrid_override_pattern": "ME*EM", "use_conv_bias": True},
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
}


def write_gguf(folder, path, store=None, metadata=(), tensors=(), **writer_options):
    """`store(name, values)` gives a matrix's type, and may give its bytes too.

    `metadata` and `tensors` are added last, and None among them takes one away.
    """
    config = json.loads((folder / "config.json").read_text())
    model_type = config["model_type"]
    architecture = _ARCHITECTURES.get(model_type, model_type.removesuffix("_text"))
    architecture, convert = CONVERSIONS.get(model_type, (architecture, lambda *_: {}))
    if "moe" in config.get("layers_block_type", ()):
        architecture += "_moe"
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {name: tensor.float().numpy() for name, tensor in stored.items()}
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope_values, rope_tensors = _describe_rope(config, head_size)
    values = {new: config.get(old) for old, new in _KEYS.items() if old in config} | rope_values
    values |= {"attention.key_length": head_size, "attention.value_length": head_size}
    values |= convert(config, weights)
    values = {f"{architecture}.{key}": value for key, value in values.items()}

    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in (values | {"tokenizer.ggml.model": "none"} | dict(metadata)).items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    weights = _convert_weights(weights, config, architecture, head_size)
    for name, weight in (weights | rope_tensors | dict(tensors)).items():
        if weight is not None:
            stored = store(name, weight) if store and weight.ndim > 1 else "F32"
            kind, raw = stored if isinstance(stored, tuple) else (stored, None)
            kind = gguf.GGMLQuantizationType[kind]
            writer.add_tensor(
                name, gguf.quantize(weight, kind) if raw is None else raw, raw_dtype=kind
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def describe_byte_level(folder, splitting):
    """The metadata of a folder's tokenizer.json and chat template."""
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    ids = saved["model"]["vocab"] | {t["content"]: t["id"] for t in saved["added_tokens"]}
    kinds = {t["id"]: 3 if t["special"] else 4 for t in saved["added_tokens"]}
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    merges = saved["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitting,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [kinds.get(id, 1) for id in range(len(ids))],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.bos_token_id": ids[settings["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.chat_template": settings.get("chat_template"),
    }


def _convert_weights(originals, config, architecture, head_size):
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    weights, experts = {}, {}
    for key, weight in originals.items():
        if architecture in ("llama", "mistral3") and re.search("[qk]_proj", key):
            halves = weight.reshape(-1, 2, head_size // 2, *weight.shape[1:])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        if architecture in ("gemma2", "gemma3") and key.endswith("norm.weight"):
            weight = weight + 1
        if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", key):
            experts.setdefault(expert[1] + expert[3], {})[int(expert[2])] = weight
        else:
            weights[key] = weight
    weights |= {key: np.stack([own[i] for i in sorted(own)]) for key, own in experts.items()}
    return {
        names.get_name(key, [".weight", ".bias"]) or key: np.ascontiguousarray(weight)
        for key, weight in weights.items()
    }


def _describe_rope(config, head_size):
    rope = config.get("rope_parameters") or {"rope_theta": float(config.get("rope_theta", 1e4))}
    rope, tensors = rope.get("full_attention", rope), {}
    num_rotated = int(head_size * rope.get("partial_rotary_factor", 1))
    values = {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": num_rotated}
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        values["rope.scaling.type"], values["rope.scaling.factor"] = kind, rope["factor"]
    if kind in ("yarn", "longrope"):
        values["rope.scaling.original_context_length"] = original
    if kind == "longrope":
        stretch = config["max_position_embeddings"] / original
        values["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(stretch) / np.log(original)))
        for length in ("short", "long"):
            tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])
    if kind == "llama3":
        turns = original / (
            2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
        )
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        tensors["rope_freqs.weight"] = np.float32(1 / ((1 - kept) / rope["factor"] + kept))
    return values, tensors
