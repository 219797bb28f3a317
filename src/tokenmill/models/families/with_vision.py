"""The language models of SmolVLM (Idefics3) and Qwen3-VL. Their towers are in models/vision."""

from dataclasses import dataclass, replace

from tokenmill.core.errors import LoadError
from tokenmill.models.families import llama, qwen
from tokenmill.models.families.wrapped import by_model_type, wrapped
from tokenmill.models.layers.base import Layer, Residual, Scope
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.moe import Moe
from tokenmill.models.ops import Op
from tokenmill.models.options import Options

_QWEN_DEFAULTS = {"rope_theta": 500_000, "max_position_embeddings": 128_000}
_QWEN_MOE_DEFAULTS = {"num_attention_heads": 16, "num_key_value_heads": 16, "num_local_experts": 60}
_QWEN_MOE_DEFAULTS |= {"intermediate_size": 5632, "moe_intermediate_size": 1408}
_QWEN_MOE_DEFAULTS |= {"num_experts_per_tok": 4}


def _describe_qwen(text: Options) -> Decoder:
    return qwen.describe_qwen3(text.with_defaults(**_QWEN_DEFAULTS))


def _describe_qwen_moe(text: Options) -> Decoder:
    text = text.with_defaults(**_QWEN_DEFAULTS, **_QWEN_MOE_DEFAULTS, tie_word_embeddings=True)
    text = text.with_values(norm_topk_prob=True)
    decoder = qwen.describe_qwen3_moe(text)
    blocks = tuple(tuple(map(_in_either_layout, block)) for block in decoder.blocks)
    return replace(decoder, blocks=blocks)


@dataclass(frozen=True)
class _EitherLayout:
    """The experts are published as [inputs, outputs], and transformers saves them transposed."""

    moe: Moe

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        moe, expert = self.moe, self.moe.expert
        name = f"{scope.prefix}mlp.experts.0.down_proj.weight"
        try:
            scope.tensors.check({name: (expert.hidden_size, expert.size)}, ignored=["*"])
        except LoadError:
            moe = replace(moe, expert=replace(expert, is_transposed=True))
        return moe.forward(x, scope, residual)


def _in_either_layout(layer: Layer) -> Layer:
    if isinstance(layer, Residual) and isinstance(layer.branch, Moe):
        return replace(layer, branch=_EitherLayout(layer.branch))
    return layer


def describe_idefics3(options: Options) -> Decoder:
    describe = wrapped(
        by_model_type("llama", llama=llama.describe), ("vision_model.*", "connector.*")
    )
    return describe(options.with_defaults(text_config={"rms_norm_eps": 1e-5}))


describe_qwen3_vl = wrapped(_describe_qwen, ("visual.*",))
describe_qwen3_vl_moe = wrapped(_describe_qwen_moe, ("visual.*",))
