"""The configs of the models whose shapes are measured."""

from typing import Any

Shape = dict[str, Any]

LLAMA_8B: Shape = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
LLAMA_1B = LLAMA_8B | {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
QWEN3 = LLAMA_8B | {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "tie_word_embeddings": True,
}


def shrink(shape: Shape) -> Shape:
    """To a size that Triton's interpreter can run."""
    widths = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "head_dim"], 16)
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return shape | widths | counts
