"""Works out which tensors a decoder needs, and checks that a checkpoint holds just those."""

from dataclasses import dataclass, replace

import numpy as np

from tokenmill.checkpoints.tensors import Tensors
from tokenmill.models.spec import DecoderSpec, MlpNames, MoeConfig
from tokenmill.models.weights import (
    DecoderWeights,
    Experts,
    LayerWeights,
    Matrix,
    Mlp,
    Norm,
    Vector,
)

# The names of every family's experts, if a checkpoint had them stacked.
_UNSTACKED_EXPERTS = MlpNames(("mlp.experts.{}.gate_up_proj",), "mlp.experts.{}.down_proj")


def plan_weights(spec: DecoderSpec, tensors: Tensors) -> DecoderWeights:
    """Raises LoadError, before any weight is read, unless `tensors` fit `spec`."""
    names, hidden = spec.names, spec.hidden_size
    root = next(
        (root for root in names.roots if f"{root}{names.embeddings}.weight" in tensors),
        names.roots[0],
    )
    if spec.mixture and _had_stacked_experts(spec, root, tensors):
        mixture = replace(spec.mixture, router_name="mlp.gate", expert_names=_UNSTACKED_EXPERTS)
        spec = replace(spec, mixture=mixture)
    top, width = _Planner(spec, root), spec.embedding_size or hidden
    embeddings = Matrix((root + names.embeddings,), (spec.vocab_size,), width, "vocabulary")
    positions = None
    if names.position_embeddings:
        num_rows = spec.position_offset + spec.max_positions
        positions = Matrix((root + names.position_embeddings,), (num_rows,), hidden, "positions")
    final_norm = top.optional_norm(names.final_norm)
    head = replace(
        embeddings,
        modules=(names.head,),
        has_unit_rows=spec.is_head_normalized,
        input_norm=None if names.embeddings_output else final_norm,
    )
    ignored = names.ignored
    if spec.is_head_tied and _is_stored(head, tensors) and not _is_stored(embeddings, tensors):
        embeddings = head  # of two names for one tensor, safetensors keeps either
    elif spec.is_head_tied and _has_no_own_values(head, embeddings, tensors):
        head = embeddings = replace(head, modules=embeddings.modules)
        ignored += (f"{names.head}.weight",)
    weights = DecoderWeights(
        embeddings=embeddings,
        embeddings_input=top.optional_matrix(names.embeddings_input, hidden, width),
        position_embeddings=positions,
        layers=tuple(
            _Planner(spec, root + names.layer.format(layer)).layer(layer)
            for layer in range(spec.num_layers)
        ),
        final_norm=final_norm,
        embeddings_output=top.optional_matrix(names.embeddings_output, width, hidden),
        head=head,
    )
    tensors.check(dict(item for weight in weights.all() for item in weight.shapes()), ignored)
    return weights


def _had_stacked_experts(spec: DecoderSpec, root: str, tensors: Tensors) -> bool:
    first = _UNSTACKED_EXPERTS.input[0].format(0)
    layers = map(spec.names.layer.format, range(spec.num_layers))
    return any(f"{root}{layer}{first}.weight" in tensors for layer in layers)


def _is_stored(matrix: Matrix, tensors: Tensors) -> bool:
    return all(name in tensors for name, _ in matrix.shapes())


def _has_no_own_values(head: Matrix, embeddings: Matrix, tensors: Tensors) -> bool:
    """Like transformers, keep a stored head that differs, even if the config ties it."""
    if not _is_stored(head, tensors):
        return True
    shapes = dict([*head.shapes(), *embeddings.shapes()])
    tensors.check(shapes, ignored=["*"])
    first, second = (tensors.read(*item).view(np.uint16) for item in shapes.items())
    return np.array_equal(first, second)


@dataclass(frozen=True)
class _Planner:
    """Plans the weights whose names start with `prefix`."""

    spec: DecoderSpec
    prefix: str

    def layer(self, layer: int) -> LayerWeights:
        spec, names, attention = self.spec, self.spec.names, self.spec.attention[layer]
        hidden, head_size = spec.hidden_size, attention.head_size
        query_size, key_size = attention.num_heads * head_size, attention.num_kv_heads * head_size
        head_norms = None
        if names.head_norms:
            query_norm, key_norm = (self.norm(name, head_size) for name in names.head_norms)
            head_norms = query_norm, key_norm
        mlp: Mlp | None = self.mlp(names.mlp, spec.mlp_size)
        experts = None
        if (mixture := spec.mixture) and layer in mixture.layers:
            shared = mixture.shared_names
            mlp = self.mlp(shared, mixture.shared_size) if shared else None
            experts = self.experts(mixture)
        return LayerWeights(
            attention_norm=self.norm(names.attention_norm, hidden),
            qkv=self.matrix(names.qkv, (query_size, key_size, key_size), hidden, spec.has_qkv_bias),
            head_norms=head_norms,
            attention_output=self.matrix(
                (names.attention_output,), (hidden,), query_size, spec.has_attention_output_bias
            ),
            attention_output_norm=self.optional_norm(names.attention_output_norm),
            mlp_norm=self.norm(names.mlp_norm, hidden),
            mlp=mlp,
            mlp_output_norm=self.optional_norm(names.mlp_output_norm),
            experts=experts,
        )

    def experts(self, mixture: MoeConfig) -> Experts:
        num_experts, bias = mixture.routing.num_experts, mixture.selection_bias_name
        router = self.matrix((mixture.router_name,), (num_experts,), self.spec.hidden_size)
        return Experts(
            routing=mixture.routing,
            router=replace(router, role="router"),
            selection_bias=Vector(self.prefix + bias, num_experts) if bias else None,
            mlps=tuple(
                self.mlp(mixture.expert_names, mixture.expert_size, expert)
                for expert in range(num_experts)
            ),
        )

    def mlp(self, names: MlpNames, size: int, expert: int = 0) -> Mlp:
        spec, hidden = self.spec, self.spec.hidden_size
        inputs = tuple(name.format(expert) for name in names.input)
        num_rows = (size, size) if spec.is_mlp_gated else (size,)
        first = self.matrix(inputs, num_rows, hidden, spec.has_mlp_bias)
        second = self.matrix((names.output.format(expert),), (hidden,), size, spec.has_mlp_bias)
        return Mlp(replace(first, is_gated=spec.is_mlp_gated), second)

    def matrix(
        self,
        names: tuple[str, ...],
        num_rows: tuple[int, ...],
        num_columns: int,
        has_bias: bool = False,
    ) -> Matrix:
        return Matrix(
            modules=tuple(self.prefix + name for name in names),
            num_rows=num_rows if len(names) > 1 else (sum(num_rows),),
            num_columns=num_columns,
            has_bias=has_bias,
            is_transposed=self.spec.names.is_transposed,
        )

    def norm(self, name: str, width: int) -> Norm:
        spec = self.spec
        return Norm(
            self.prefix + name, width, spec.norm, spec.norm_epsilon, spec.norm_weight_offset
        )

    def optional_matrix(self, name: str | None, num_rows: int, num_columns: int) -> Matrix | None:
        return self.matrix((name,), (num_rows,), num_columns) if name else None

    def optional_norm(self, name: str | None) -> Norm | None:
        return self.norm(name, self.spec.hidden_size) if name else None
