"""Pixtral, with the projector of Mistral 3."""

import math
from collections.abc import Mapping

import numpy as np

from tokenmill.checkpoints.tensors import Tensor
from tokenmill.models.layers.base import Linear, Residual, Scope
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.self_attention import SelfAttention
from tokenmill.models.ops import ACTIVATIONS, Matmul, Op
from tokenmill.models.options import Options
from tokenmill.models.packed_ops import InputRows
from tokenmill.models.vision.stages import Encoding, run_by_rows
from tokenmill.models.vision.tower import (
    BICUBIC,
    CLIP_MEAN,
    CLIP_STD,
    Layout,
    Size,
    Tower,
    rope_base,
)
from tokenmill.models.weights import Norm


class PixtralTower(Tower):
    marker = placeholder = "[IMG]"
    module = "vision_tower."
    first_matrix = "patch_conv"
    block_prefix = "transformer.layers.{}."

    def __init__(self, config: Options, processor: Options) -> None:
        config.refuse_unless(vision_feature_layer=-1)
        vision = config.section("vision_config").with_defaults(
            hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, patch_size=16
        )
        super().__init__(
            vision,
            processor.with_defaults(resample=BICUBIC, image_mean=CLIP_MEAN, image_std=CLIP_STD),
        )
        self.merge_size = config.count("spatial_merge_size", 2)
        self._longest_edge = processor.section("size").count("longest_edge", 1024)
        self._rope_base = rope_base(vision, 10_000)
        self._projector_epsilon = config.section("text_config").number("rms_norm_eps", 1e-5)
        self._projector_activation = config.choice("projector_hidden_act", ACTIVATIONS, "gelu")
        self._has_projector_bias = config.flag("multimodal_projector_bias", False)

        self._head_size = head_size = self.hidden_size // self.num_heads
        attention = SelfAttention(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
            output="attention.o_proj",
            angles=InputRows(1, head_size),
        )
        mlp = Mlp(
            hidden_size=self.hidden_size,
            size=vision.count("intermediate_size", 4096),
            up=("feed_forward.gate_proj", "feed_forward.up_proj"),
            down="feed_forward.down_proj",
            activation=vision.choice("hidden_act", ACTIVATIONS, "gelu"),
            is_gated=True,
        )
        self.block = (
            Residual(attention, self._norm("attention_norm")),
            Residual(mlp, self._norm("ffn_norm")),
        )

    def lay_out(self, size: Size) -> Layout:
        side, shrink = self.token_pixels, max(max(size) / self._longest_edge, 1)
        num_columns, num_rows = (max(math.ceil(int(edge / shrink) / side), 1) for edge in size)
        text = "[IMG_BREAK]".join([self.placeholder] * num_rows) + "[IMG_END]"
        return Layout((Size(num_columns * side, num_rows * side),), text, num_columns)

    def trace_ends(self, scope: Scope) -> Mapping[str, Op]:
        size, text_size, width = self.hidden_size, self.text_size, 3 * self.patch_size**2
        embedded = Linear(self.first_matrix, width, size).forward(InputRows(0, width), scope)
        own, has_bias = Scope(scope.tensors, "multi_modal_projector."), self._has_projector_bias
        merger = Linear("patch_merger.merging_layer", self.merge_size**2 * size, size)
        merged = merger.forward(InputRows(0, merger.input_size), own)
        first = own.matrix(("linear_1",), (text_size,), size, has_bias=has_bias)
        second = own.matrix(("linear_2",), (text_size,), text_size, has_bias=has_bias)
        norm = self._norm("norm", self._projector_epsilon)
        return {
            "vision.embed": scope.normalize(embedded, self._norm("ln_pre")),
            "vision.norm": own.normalize(InputRows(0, size), norm),
            "vision.project": Matmul(Matmul(merged, first, self._projector_activation), second),
        }

    def embedding_inputs(self, patches: Tensor, cells: Tensor) -> list[Tensor]:
        return [patches.reshape(len(patches), -1)]

    def angles(self, cells: Tensor) -> Tensor:
        """Rows take the even frequencies, and columns the odd."""
        frequencies = self._rope_base ** -(np.arange(0, self._head_size, 2) / self._head_size)
        angles = [np.outer(cells[:, axis], frequencies[axis::2]) for axis in (0, 1)]
        return np.hstack(angles).astype(np.float32)

    def project(self, x: Tensor) -> Encoding:
        x = yield from run_by_rows("vision.norm", x)
        by_channel = x.reshape(-1, self.merge_size**2, self.hidden_size).swapaxes(1, 2)
        return (yield from run_by_rows("vision.project", by_channel.reshape(len(by_channel), -1)))

    def _norm(self, module: str, epsilon: float = 1e-5) -> Norm:
        return Norm(module, self.hidden_size, "rms", epsilon)
