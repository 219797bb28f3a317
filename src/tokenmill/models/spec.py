"""The description of a model: the decoder's options, and where a checkpoint keeps each weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Activation = Literal["none", "silu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Module names, without `.weight` or `.bias`. `{}` stands for the layer's number.

    Where several are listed, their rows are stacked.
    """

    optional_prefix: str  # which some checkpoints put before the names
    embeddings: str
    position_embeddings: str | None = None
    attention_norm: str
    qkv: tuple[str, ...]  # one fused module, or queries, keys and values
    attention_output: str
    mlp_norm: str
    mlp_input: tuple[str, ...]  # if gated: one fused module, or the gate and what it multiplies
    mlp_output: str
    final_norm: str
    head: str = "lm_head"
    is_transposed: bool = False  # layers' matrices are stored as [inputs, outputs]
    ignored_suffixes: tuple[str, ...] = ()  # of stored buffers that are not weights


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    names: WeightNames
    vocab_size: int
    max_positions: int
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    attention_scales: tuple[float, ...]  # per layer
    rope_frequencies: tuple[float, ...] | None  # radians per position, for each rotated pair
    norm: Literal["rms", "layer"]
    norm_epsilon: float
    activation: Activation
    is_mlp_gated: bool
    has_qkv_bias: bool
    has_attention_output_bias: bool
    has_mlp_bias: bool
    is_head_tied: bool


ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
