"""One file per line of models, each with its configuration and its tensors' original names."""

from collections.abc import Mapping

from tokenmill.checkpoints.gguf.architectures import gemma, llama
from tokenmill.checkpoints.gguf.architectures.base import Architecture

# By `general.architecture`.
ARCHITECTURES: Mapping[str, Architecture] = {
    "llama": llama.LLAMA,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3moe": llama.QWEN3_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "phi3": llama.PHI3,
}
