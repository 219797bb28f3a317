"""Gemma 4's tower, which gives every picture about the same number of tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.checkpoints.tensors import Shape, Tensor, Tensors, to_float32
from tokenmill.models.layers.base import Linear, Residual, Scope
from tokenmill.models.ops import ACTIVATIONS, Activation, Attend, Concat, Matmul, Multiply, Op
from tokenmill.models.options import MAX_HEAD_SIZE, Options
from tokenmill.models.packed_ops import Bounds, Clamp, InputRows, SelfAttend, SelfAttentionConfig
from tokenmill.models.vision.stages import Encoding, run_by_rows
from tokenmill.models.vision.tower import BICUBIC, Layout, Size, Tower, axial_angles, rope_base
from tokenmill.models.weights import Matrix, Norm

_POSITIONS = "patch_embedder.position_embedding_table"


class Gemma4Tower(Tower):
    marker = placeholder = "<|image|>"
    module = "vision_tower."
    first_matrix = "patch_embedder.input_proj"
    block_prefix = "encoder.layers.{}."

    def __init__(self, config: Options, processor: Options) -> None:
        processor.refuse_unless(do_normalize=False)  # the model itself goes to [-1, 1]
        text, vision = config.section("text_config"), config.section("vision_config")
        vision = vision.with_defaults(
            hidden_size=768, num_hidden_layers=16, num_attention_heads=12, patch_size=16
        )
        super().__init__(vision, processor.with_defaults(resample=BICUBIC, do_normalize=False))
        self.merge_size = vision.count("pooling_kernel_size", 3)
        self.input_id = text.count("pad_token_id", 0, least=0)
        self._max_tokens = processor.count("max_soft_tokens", 280)
        if text.values.get("use_bidirectional_attention") == "vision":
            self.max_joint_tokens = self._max_tokens
        self._num_positions = vision.count("position_embedding_size", 10_240)
        config.require(
            self._max_tokens * self.merge_size <= self._num_positions,
            "position_embedding_size must cover max_soft_tokens in one row",
        )
        self._is_standardized = vision.flag("standardize", False)
        self._epsilon = vision.number("rms_norm_eps", 1e-6)
        self._rope_base = rope_base(vision, 100)
        self._head_size = vision.count("head_dim", 64, most=MAX_HEAD_SIZE)

        is_clipped = vision.flag("use_clipped_linears", False)
        attention = _Attention(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            num_kv_heads=vision.count("num_key_value_heads", 12),
            head_size=self._head_size,
            scale=1,
            epsilon=self._epsilon,
            is_clipped=is_clipped,
        )
        activation = vision.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
        mlp = _Mlp(
            self.hidden_size, vision.count("intermediate_size", 3072), activation, is_clipped
        )
        norm = self._norm
        self.block = (
            Residual(attention, norm("input_layernorm"), norm("post_attention_layernorm")),
            Residual(mlp, norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")),
        )

    def lay_out(self, size: Size) -> Layout:
        side = self.token_pixels
        growth = math.sqrt(self._max_tokens * side**2 / (size.width * size.height))
        grid = [math.floor(growth * edge / side) for edge in size]
        if not min(grid):  # a strip, one token wide
            length = min(max(size) // min(size), self._max_tokens)
            grid = [length if count else 1 for count in grid]
        text = f"<|image>{self.placeholder}<image|>"
        return Layout((Size(grid[0] * side, grid[1] * side),), text, math.prod(grid))

    def table_shapes(self) -> Mapping[str, Shape]:
        vectors = ("std_bias", "std_scale") if self._is_standardized else ()
        shapes: dict[str, Shape] = dict.fromkeys(vectors, (self.hidden_size,))
        return shapes | {_POSITIONS: (2, self._num_positions * self.hidden_size)}

    def trace_ends(self, scope: Scope) -> Mapping[str, Op]:
        size, width = self.hidden_size, 3 * self.patch_size**2
        kernel = scope.matrix((self.first_matrix,), (size,), width)
        own = Scope(scope.tensors, "embed_vision.")
        pooled = own.normalize(InputRows(0, size), replace(self._norm(""), weight_name=None))
        return {
            "vision.embed": Matmul(InputRows(0, width), kernel, residual=InputRows(1, size)),
            "vision.project": Linear("embedding_projection", size, self.text_size).forward(
                pooled, own
            ),
        }

    def embedding_inputs(self, patches: Tensor, cells: Tensor) -> list[Tensor]:
        by_column, by_row = self._tables[_POSITIONS].reshape(2, -1, self.hidden_size)
        positions = to_float32(by_column[cells[:, 1]]) + to_float32(by_row[cells[:, 0]])
        return [patches.transpose(0, 2, 3, 1).reshape(len(patches), -1), positions]

    def angles(self, cells: Tensor) -> Tensor:
        return axial_angles(cells[:, ::-1], self._head_size, self._rope_base)

    def project(self, x: Tensor) -> Encoding:
        x = x.reshape(-1, self.merge_size**2, self.hidden_size).mean(1) * self.hidden_size**0.5
        if self._is_standardized:
            x = (x - to_float32(self._tables["std_bias"])) * to_float32(self._tables["std_scale"])
        return (yield from run_by_rows("vision.project", x))

    def adapt(self, op: Op) -> Op:
        if not (isinstance(op, Attend) and op.config.window and self.max_joint_tokens):
            return op
        return replace(op, config=replace(op.config, sees_ahead=True))

    def _norm(self, module: str) -> Norm:
        return Norm(module, self.hidden_size, "rms", self._epsilon)


@dataclass(frozen=True, kw_only=True)
class _Attention(SelfAttentionConfig):
    hidden_size: int
    epsilon: float
    is_clipped: bool

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        scope, size = scope.nested("self_attn."), self.head_size
        query_size, key_size = self.num_heads * size, self.num_kv_heads * size

        def project(name: str, num_rows: int) -> Op:
            modules = (f"{scope.prefix}{name}_proj.linear",)
            matrix = Matrix(modules, (num_rows,), self.hidden_size)
            if name != "v":
                matrix = _RotatedMatrix(modules, (num_rows,), self.hidden_size, head_size=size)
            return _multiply(x, matrix, self.is_clipped)

        queries, keys = (
            _RotatedNorm(f"{scope.prefix}{n}_norm", size, "rms", self.epsilon) for n in "qk"
        )
        value_norm = Norm("v_norm", size, "rms", self.epsilon, weight_name=None)
        values = scope.normalize(project("v", key_size), value_norm)
        qkv = Concat(Concat(project("q", query_size), project("k", key_size)), values)
        attended = SelfAttend(qkv, InputRows(1, size), self, (queries, keys))
        output = scope.matrix(("o_proj.linear",), (self.hidden_size,), query_size)
        return _multiply(attended, output, self.is_clipped)


@dataclass(frozen=True)
class _Mlp:
    hidden_size: int
    size: int
    activation: Activation
    is_clipped: bool

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        gate, up = (
            _multiply(x, scope.matrix((module,), (self.size,), self.hidden_size), self.is_clipped)
            for module in ("mlp.gate_proj.linear", "mlp.up_proj.linear")
        )
        down = scope.matrix(("mlp.down_proj.linear",), (self.hidden_size,), self.size)
        return _multiply(Multiply(up, gate, self.activation), down, self.is_clipped)


def _multiply(x: Op, matrix: Matrix, is_clipped: bool) -> Op:
    if not is_clipped:
        return Matmul(x, matrix)
    module = matrix.modules[0].removesuffix(".linear")
    return Clamp(Matmul(Clamp(x, Bounds(f"{module}.input")), matrix), Bounds(f"{module}.output"))


@dataclass(frozen=True)
class _RotatedMatrix(Matrix):
    head_size: int = 0

    def read(self, tensors: Tensors) -> tuple[list[Tensor], Tensor]:
        parts, bias = super().read(tensors)
        return [_pair_halves(part, self.head_size) for part in parts], bias


class _RotatedNorm(Norm):
    def read(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        weight, bias = super().read(tensors)
        return _pair_halves(weight, self.width), bias


def _pair_halves(rows: Tensor, head_size: int) -> Tensor:
    """Each half of a head is rotated within itself. Swapping the middle quarters, of queries and
    keys alike, makes that the usual rope and leaves the scores as they are."""
    return rows[np.arange(len(rows)).reshape(-1, 2, 2, head_size // 4).swapaxes(1, 2).ravel()]
