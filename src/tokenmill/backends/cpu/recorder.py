"""Records the decoder's ops into a native program, packing each weight as it is first used."""

from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.packing import Packer
from tokenmill.checkpoints.tensors import Tensors
from tokenmill.models.spec import Activation, Attention, Rope
from tokenmill.models.weights import Experts, Matrix, Norm

Value = _native.Value


class Recorder:
    def __init__(self, program: _native.Program, tensors: Tensors, packer: Packer) -> None:
        self._program = program
        self._tensors = tensors
        self._pack = packer.pack

    def embed_tokens(self, table: Matrix) -> Value:
        return self._program.embed_tokens(self._pack(table))

    def add_positions(self, rows: Value, table: Matrix, offset: int) -> Value:
        return self._program.add_positions(rows, self._pack(table), offset)

    def rope_angles(self, rope: Rope) -> Value:
        return self._program.rope_angles(rope.frequencies, rope.magnitude)

    def scale(self, rows: Value, factor: float, residual: Value | None = None) -> Value:
        return self._program.scale(rows, factor, residual)

    def norm(self, rows: Value, norm: Norm) -> Value:
        weight, bias = norm.read(self._tensors)
        return self._program.norm(
            rows, weight.tolist(), bias.tolist(), norm.epsilon, norm.kind == "layer"
        )

    def matmul(
        self,
        rows: Value,
        matrix: Matrix,
        activation: Activation = "none",
        residual: Value | None = None,
    ) -> Value:
        packed = self._pack(matrix)
        return self._program.matmul(rows, packed, _native.Activation[activation], residual)

    def attention(
        self,
        qkv: Value,
        angles: Value | None,
        attention: Attention,
        head_norms: tuple[Norm, Norm] | None,
    ) -> Value:
        norms = [norm.read(self._tensors)[0].tolist() for norm in head_norms or ()] or [[], []]
        layer = _native.AttentionLayer(
            num_heads=attention.num_heads,
            num_kv_heads=attention.num_kv_heads,
            head_size=attention.head_size,
            scale=attention.scale,
            window=attention.window or 0,
            soft_cap=attention.soft_cap or 0,
            alibi_slopes=attention.alibi_slopes,
            log_scaling_start=attention.log_scaling_start or 0,
            has_adjacent_pairs=bool(attention.rope and attention.rope.has_adjacent_pairs),
            query_norm=norms[0],
            key_norm=norms[1],
            norm_epsilon=head_norms[0].epsilon if head_norms else 0,
        )
        return self._program.attention(qkv, angles, layer)

    def mix_experts(
        self, rows: Value, logits: Value, experts: Experts, activation: Activation, residual: Value
    ) -> Value:
        routing, bias = experts.routing, experts.selection_bias
        layer = _native.ExpertsLayer(
            _native.Routing(
                num_chosen=routing.num_chosen,
                is_sigmoid=routing.scoring == "sigmoid",
                is_normalized=routing.is_normalized,
                scale=routing.scale,
                num_groups=routing.num_groups,
                num_chosen_groups=routing.num_chosen_groups,
                selection_bias=bias.read(self._tensors).tolist() if bias else [],
            ),
            [self._pack(mlp.input) for mlp in experts.mlps],
            [self._pack(mlp.output) for mlp in experts.mlps],
            _native.Activation[activation],
        )
        return self._program.mix_experts(rows, logits, layer, residual)

    def picked_rows(self, rows: Value) -> Value:
        return self._program.picked_rows(rows)

    def sample(self, rows: Value, head: Matrix, soft_cap: float | None) -> None:
        self._program.sample(rows, self._pack(head), soft_cap or 0)
