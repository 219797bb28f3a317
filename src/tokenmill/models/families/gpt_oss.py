"""gpt-oss: attention sinks, a short window on every other layer, and experts with biases."""

from dataclasses import replace

from tokenmill.checkpoints.tensors import DTYPES
from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.base import Scope
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.moe import Moe, read_routing
from tokenmill.models.options import Options

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def describe(options: Options) -> Decoder:
    options.refuse_unless(swiglu_limit=7, swiglu_alpha=1.702)
    options = options.with_defaults(
        vocab_size=201_088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=36,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        attention_bias=True,
        sliding_window=128,
        num_experts_per_tok=4,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        rope_parameters=_YARN,
    )
    llama = Llama(options.with_values(norm_topk_prob=True))
    attention = replace(llama.attention, sinks="self_attn.sinks")
    moe = _Moe(
        router="router",
        has_router_bias=True,
        routing=read_routing(llama.options, "num_experts", 128),
        expert=replace(llama.expert(llama.mlp.size), activation="clamped_swiglu", has_bias=True),
    )
    windows = llama.windows(lambda layer: layer % 2 == 0)
    return llama.decoder(llama.block(replace(attention, window=w), moe) for w in windows)


class _Moe(Moe):
    def locate(self, scope: Scope) -> tuple[Scope, Mlp]:
        """Stacked experts interleave their gates. Unless quantized, they are transposed too."""
        scope, expert = super().locate(scope)
        if len(expert.up) > 1:
            return scope, expert
        stored = scope.tensors.dtype_name_of(f"{scope.prefix}experts.0.gate_up_proj.weight")
        return scope, replace(expert, is_interleaved=True, is_transposed=stored in DTYPES)
