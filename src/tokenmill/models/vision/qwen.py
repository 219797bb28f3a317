"""The tower of Qwen3-VL and Qwen3.5, which takes a picture at about its own size."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tokenmill.checkpoints.tensors import Shape, Tensor, to_float32
from tokenmill.models.layers.base import Residual, Scope
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.self_attention import SelfAttention
from tokenmill.models.ops import ACTIVATIONS, Matmul, Op, Rotate
from tokenmill.models.options import Options
from tokenmill.models.packed_ops import InputRows
from tokenmill.models.rope import rope_options
from tokenmill.models.vision.stages import Encoding, run_by_rows
from tokenmill.models.vision.tower import (
    BICUBIC,
    CLIP_MEAN,
    CLIP_STD,
    Layout,
    Size,
    Tower,
    axial_angles,
    rope_base,
)
from tokenmill.models.weights import Norm

_POSITIONS = "pos_embed.weight"


class QwenTower(Tower):
    marker = placeholder = "<|image_pad|>"
    delimiters = "<|vision_start|>", "<|vision_end|>"
    module = "visual."
    first_matrix = "patch_embed.proj"
    block_prefix = "blocks.{}."
    has_grid_positions = True
    _default_sections = 24, 20, 20

    def __init__(self, config: Options, processor: Options) -> None:
        vision = config.section("vision_config")
        vision = vision.with_defaults(
            hidden_size=1152,
            patch_size=16,
            num_hidden_layers=vision.count("depth", 27),
            num_attention_heads=vision.count("num_heads", 16),
            deepstack_visual_indexes=[8, 16, 24],
        )
        super().__init__(
            vision,
            processor.with_defaults(resample=BICUBIC, image_mean=CLIP_MEAN, image_std=CLIP_STD),
        )
        self.merge_size = vision.count("spatial_merge_size", 2)
        self.tapped_blocks = tuple(vision.integers("deepstack_visual_indexes"))
        self._num_frames = vision.count("temporal_patch_size", 2)
        self._table_side = math.isqrt(vision.count("num_position_embeddings", 2304))
        self._rope_base = rope_base(vision, 10_000)
        areas = processor.section("size")
        self._min_pixels = processor.count("min_pixels", areas.count("shortest_edge", 56**2))
        self._max_pixels = processor.count("max_pixels", areas.count("longest_edge", 1280 * 28**2))
        rope = rope_options(config.section("text_config").with_defaults(max_position_embeddings=2))
        rope = rope.with_defaults(mrope_section=list(self._default_sections))
        self._sections = rope.integers("mrope_section", 3)

        self._head_size = head_size = self.hidden_size // self.num_heads
        attention = SelfAttention(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            qkv=("attn.qkv",),
            output="attn.proj",
            has_qkv_bias=True,
            has_output_bias=True,
            angles=InputRows(1, head_size),
        )
        mlp = Mlp(
            hidden_size=self.hidden_size,
            size=vision.count("intermediate_size", 4304),
            up=("mlp.linear_fc1",),
            down="mlp.linear_fc2",
            activation=vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
            has_bias=True,
        )
        self.block = (
            Residual(attention, _norm("norm1", self.hidden_size)),
            Residual(mlp, _norm("norm2", self.hidden_size)),
        )

    def lay_out(self, size: Size) -> Layout:
        side, area = self.token_pixels, size.width * size.height
        grid = [round(edge / side) for edge in size]
        if math.prod(grid) * side**2 > self._max_pixels:
            shrink = math.sqrt(area / self._max_pixels)
            grid = [max(math.floor(edge / shrink / side), 1) for edge in size]
        elif math.prod(grid) * side**2 < self._min_pixels:
            growth = math.sqrt(self._min_pixels / area)
            grid = [math.ceil(edge * growth / side) for edge in size]
        return Layout((Size(grid[0] * side, grid[1] * side),), self.placeholder, math.prod(grid))

    def table_shapes(self) -> Mapping[str, Shape]:
        return {_POSITIONS: (self._table_side**2, self.hidden_size)}

    def trace_ends(self, scope: Scope) -> Mapping[str, Op]:
        size, width = self.hidden_size, 3 * self._num_frames * self.patch_size**2
        kernel = scope.matrix((self.first_matrix,), (size,), width, has_bias=True)
        merged = InputRows(0, self.merge_size**2 * size)
        ends = {
            "vision.embed": Matmul(InputRows(0, width), kernel, residual=InputRows(1, size)),
            "vision.norm": scope.normalize(InputRows(0, size), _norm("merger.norm", size)),
            "vision.project": self._merger(merged, scope.nested("merger.")),
        }
        for index in range(len(self.tapped_blocks)):
            own = scope.nested(f"deepstack_merger_list.{index}.")
            normalized = own.normalize(merged, _norm("norm", merged.width))
            ends[f"vision.tap.{index}"] = self._merger(normalized, own)
        return ends

    def embedding_inputs(self, patches: Tensor, cells: Tensor) -> list[Tensor]:
        """A picture is a video of equal frames. The learned positions are stretched over it."""
        table = to_float32(self._tables[_POSITIONS]).reshape(self._table_side, self._table_side, -1)
        for length in cells[-1] + 1:  # rows, and then columns
            places = np.linspace(0, self._table_side - 1, length, dtype=np.float32)
            below, weights = places.astype(int), (places % 1)[:, None, None]
            above = np.minimum(below + 1, self._table_side - 1)
            table = (table[below] * (1 - weights) + table[above] * weights).swapaxes(0, 1)
        frames = patches[:, :, None].repeat(self._num_frames, 2)
        return [frames.reshape(len(patches), -1), table[cells[:, 0], cells[:, 1]]]

    def angles(self, cells: Tensor) -> Tensor:
        return axial_angles(cells, self._head_size, self._rope_base)

    def project(self, x: Tensor) -> Encoding:
        x = yield from run_by_rows("vision.norm", x)
        return (yield from run_by_rows("vision.project", self.merge(x)))

    def adapt(self, op: Op) -> Op:
        """The pairs take turns at time, row and column, until a section is used up."""
        if not isinstance(op, Rotate):
            return op
        pairs = range(len(op.rope.frequencies))
        axes = tuple(i % 3 if i // 3 < self._sections[i % 3] else 0 for i in pairs)
        return replace(op, rope=replace(op.rope, axes=axes))

    def _merger(self, x: Op, scope: Scope) -> Op:
        width = self.merge_size**2 * self.hidden_size
        first = scope.matrix(("linear_fc1",), (width,), width, has_bias=True)
        second = scope.matrix(("linear_fc2",), (self.text_size,), width, has_bias=True)
        return Matmul(Matmul(x, first, "gelu"), second)


class Qwen35Tower(QwenTower):
    _default_sections = 11, 11, 10

    def __init__(self, config: Options, processor: Options) -> None:
        super().__init__(config, processor)
        self.tapped_blocks = ()


def _norm(module: str, width: int) -> Norm:
    return Norm(module, width, "layer", 1e-6)
