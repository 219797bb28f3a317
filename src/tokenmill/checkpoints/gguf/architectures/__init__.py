"""One file per line of models, each with its configuration and its tensors' original names."""

from collections.abc import Mapping

from tokenmill.checkpoints.gguf.architectures import (
    bert,
    deepseek,
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    nemotron_h,
    qwen3_5,
)
from tokenmill.checkpoints.gguf.architectures.base import Architecture

# By `general.architecture`.
ARCHITECTURES: Mapping[str, Architecture] = {
    "llama": llama.LLAMA,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3moe": llama.QWEN3_MOE,
    "qwen3vl": llama.QWEN3,
    "qwen3vlmoe": llama.QWEN3_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "qwen35": qwen3_5.QWEN3_5,
    "qwen35moe": qwen3_5.QWEN3_5_MOE,
    "qwen3next": qwen3_5.QWEN3_NEXT,
    "granite": granite.GRANITE,
    "granitehybrid": granite.GRANITE_HYBRID,
    "nemotron_h": nemotron_h.NEMOTRON_H,
    "nemotron_h_moe": nemotron_h.NEMOTRON_H,
    "lfm2": lfm2.LFM2,
    "lfm2moe": lfm2.LFM2_MOE,
    "phi3": llama.PHI3,
    "bert": bert.BERT,
    "nomic-bert": bert.NOMIC_BERT,
    "modern-bert": bert.MODERN_BERT,
    "gemma-embedding": gemma.GEMMA_EMBEDDING,
    "mistral3": llama.MISTRAL3,
    "gpt-oss": gpt_oss.GPT_OSS,
    "deepseek2": deepseek.DEEPSEEK2,
}
