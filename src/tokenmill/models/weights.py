"""Which tensors a decoder needs, and their shapes. Nothing is read until a backend asks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tokenmill.checkpoints.tensors import Shape, Tensor, Tensors, to_float32
from tokenmill.models.spec import DecoderSpec


@dataclass(frozen=True)
class Norm:
    module: str
    width: int
    kind: Literal["rms", "layer"]  # a layer norm subtracts the mean and has a bias
    epsilon: float

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        yield f"{self.module}.weight", (self.width,)
        if self.kind == "layer":
            yield f"{self.module}.bias", (self.width,)

    def read(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """The weight and the bias, which may be empty, in float32."""
        weight, *bias = (to_float32(tensors.read(*item)) for item in self.shapes())
        return weight, _join(bias)


@dataclass(frozen=True)
class Matrix:
    """The rows of one or more modules, stacked: [outputs, inputs]."""

    modules: tuple[str, ...]
    num_rows: tuple[int, ...]
    num_columns: int
    role: Literal["layer", "vocabulary", "positions"] = "layer"
    has_bias: bool = False
    is_gated: bool = False  # the first half of the rows gates the second
    is_transposed: bool = False
    # For the head, its weights tell how large each input column runs, which guides quantization.
    # Inside the layers they are a poor guide.
    input_norm: Norm | None = None

    @property
    def size(self) -> int:
        return sum(self.num_rows) * self.num_columns

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        for module, num_rows in zip(self.modules, self.num_rows, strict=True):
            shape = (num_rows, self.num_columns)
            yield f"{module}.weight", shape[::-1] if self.is_transposed else shape
            if self.has_bias:
                yield f"{module}.bias", (num_rows,)

    def read(self, tensors: Tensors) -> tuple[list[Tensor], Tensor]:
        """Each module's rows, as stored, and the whole bias, which may be empty, in float32."""
        stored = [tensors.read(*item) for item in self.shapes()]
        parts = [part.T if self.is_transposed else part for part in stored if part.ndim == 2]
        return parts, _join([to_float32(part) for part in stored if part.ndim == 1])


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm
    qkv: Matrix
    attention_output: Matrix
    mlp_norm: Norm
    mlp_input: Matrix
    mlp_output: Matrix


@dataclass(frozen=True)
class DecoderWeights:
    embeddings: Matrix
    position_embeddings: Matrix | None
    layers: tuple[LayerWeights, ...]
    final_norm: Norm
    head: Matrix  # the embeddings themselves, if tied

    def all(self) -> list[Matrix | Norm]:
        in_layers = [weight for layer in self.layers for weight in vars(layer).values()]
        weights = [
            self.embeddings,
            self.position_embeddings,
            *in_layers,
            self.final_norm,
            self.head,
        ]
        return [weight for weight in dict.fromkeys(weights) if weight is not None]


def plan_weights(spec: DecoderSpec, tensors: Tensors) -> DecoderWeights:
    """Raises LoadError, before any weight is read, unless `tensors` fit `spec`."""
    names = spec.names
    embeddings = Matrix((names.embeddings,), (spec.vocab_size,), spec.hidden_size, "vocabulary")
    positions = None
    if names.position_embeddings:
        positions = Matrix(
            (names.position_embeddings,), (spec.max_positions,), spec.hidden_size, "positions"
        )
    final_norm = Norm(names.final_norm, spec.hidden_size, spec.norm, spec.norm_epsilon)
    head = replace(embeddings, modules=(names.head,), input_norm=final_norm)
    ignored_suffixes = names.ignored_suffixes
    if spec.is_head_tied and _has_no_own_values(head, embeddings, tensors):
        head = embeddings = replace(head, modules=embeddings.modules)
        ignored_suffixes += (f"{names.head}.weight",)
    weights = DecoderWeights(
        embeddings=embeddings,
        position_embeddings=positions,
        layers=tuple(_plan_layer(spec, layer) for layer in range(spec.num_layers)),
        final_norm=final_norm,
        head=head,
    )
    shapes = {name: shape for weight in weights.all() for name, shape in weight.shapes()}
    tensors.check(shapes, ignored_suffixes)
    return weights


def _has_no_own_values(head: Matrix, embeddings: Matrix, tensors: Tensors) -> bool:
    """Like transformers, keep a stored head that differs, even if the config ties it."""
    shapes = dict([*head.shapes(), *embeddings.shapes()])
    if not all(name in tensors for name in shapes):
        return True
    tensors.check(shapes, ["*"])
    first, second = (tensors.read(*item).view(np.uint16) for item in shapes.items())
    return np.array_equal(first, second)


def _plan_layer(spec: DecoderSpec, layer: int) -> LayerWeights:
    def norm(name: str) -> Norm:
        return Norm(name.format(layer), spec.hidden_size, spec.norm, spec.norm_epsilon)

    def matrix(
        names: tuple[str, ...], num_rows: tuple[int, ...], num_columns: int, has_bias: bool
    ) -> Matrix:
        return Matrix(
            modules=tuple(name.format(layer) for name in names),
            num_rows=num_rows if len(names) > 1 else (sum(num_rows),),
            num_columns=num_columns,
            has_bias=has_bias,
            is_transposed=spec.names.is_transposed,
        )

    names, hidden = spec.names, spec.hidden_size
    query_size, key_size = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    mlp_rows = (spec.mlp_size,) * (2 if spec.is_mlp_gated else 1)
    mlp_input = matrix(names.mlp_input, mlp_rows, hidden, spec.has_mlp_bias)
    return LayerWeights(
        attention_norm=norm(names.attention_norm),
        qkv=matrix(names.qkv, (query_size, key_size, key_size), hidden, spec.has_qkv_bias),
        attention_output=matrix(
            (names.attention_output,), (hidden,), query_size, spec.has_attention_output_bias
        ),
        mlp_norm=norm(names.mlp_norm),
        mlp_input=replace(mlp_input, is_gated=spec.is_mlp_gated),
        mlp_output=matrix((names.mlp_output,), (hidden,), spec.mlp_size, spec.has_mlp_bias),
    )


def _join(vectors: list[Tensor]) -> Tensor:
    return np.concatenate([np.empty(0, np.float32), *vectors])
