"""One file per line of models, each turning a config.json into a `ModelSpec`."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.models.families import (
    baichuan,
    chatglm,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    granite4,
    lfm2,
    llama,
    mistral,
    nemotron_h,
    opt,
    phi3,
    qwen,
    qwen3_5,
    qwen_v1,
    smollm3,
    with_vision,
)
from tokenmill.models.graph import ModelSpec
from tokenmill.models.options import Options

# By `model_type`.
FAMILIES: Mapping[str, Callable[[Options], ModelSpec]] = {
    "baichuan": baichuan.describe,
    "chatglm": chatglm.describe,
    "deepseek_v3": deepseek.describe_deepseek_v3,
    "gemma2": gemma.describe_gemma2,
    "gemma3": gemma.describe_gemma3,
    "gemma3_text": gemma.describe_gemma3_text,
    "gemma4": gemma4.describe,
    "gemma4_text": gemma4.describe_text,
    "gemma4_unified": gemma4.describe_unified,
    "gemma4_unified_text": gemma4.describe_unified_text,
    "glm": glm.describe_glm,
    "glm4": glm.describe_glm4,
    "glm4_moe": glm.describe_glm4_moe,
    "glm4_moe_lite": deepseek.describe_glm4_moe_lite,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoehybrid": granite4.describe,
    "idefics3": with_vision.describe_idefics3,
    "lfm2": lfm2.describe_lfm2,
    "lfm2_moe": lfm2.describe_lfm2_moe,
    "llama": llama.describe,
    "ministral3": mistral.describe_ministral3,
    "mistral": mistral.describe_mistral,
    "mistral3": mistral.describe_mistral3,
    "mixtral": mistral.describe_mixtral,
    "nemotron_h": nemotron_h.describe,
    "opt": opt.describe,
    "phi3": phi3.describe,
    "qwen": qwen_v1.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_5": qwen3_5.describe_qwen3_5,
    "qwen3_5_moe": qwen3_5.describe_qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.describe_qwen3_5_moe_text,
    "qwen3_5_text": qwen3_5.describe_qwen3_5_text,
    "qwen3_moe": qwen.describe_qwen3_moe,
    "qwen3_next": qwen3_5.describe_qwen3_next,
    "qwen3_vl": with_vision.describe_qwen3_vl,
    "qwen3_vl_moe": with_vision.describe_qwen3_vl_moe,
    "smollm3": smollm3.describe,
    "smolvlm": with_vision.describe_idefics3,
    "xverse": llama.describe_xverse,
}


def describe(config: Mapping[str, Any], context: int | None = None) -> ModelSpec:
    """`context` is the one to be served, if the user chose it. Some kinds of rope depend on it."""
    options = Options(config, context)
    describe_family = options.choice("model_type", FAMILIES)
    options.refuse_unless(is_causal=True)
    return describe_family(options)
