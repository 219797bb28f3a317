"""Multi-head latent attention (MLA), which caches one short vector for each token.

A head's key and value are both products of that latent vector. The key's matrix is therefore
applied to the query instead, and the value's to the result. All heads then attend to one KV head,
whose key is the latent and a rotated part, and whose value is the latent. Prompts take this form
too: expanding their keys would be less arithmetic, but would round differently from decoding.
"""

from dataclasses import dataclass, replace

from tokenmill.models.cache import KvCache
from tokenmill.models.layers.base import Scope
from tokenmill.models.ops import (
    Attend,
    AttentionConfig,
    CacheWrite,
    Concat,
    Matmul,
    MatmulHeads,
    Op,
    Rotate,
    Slice,
)
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Matrix, Norm, RowRange, Split

_EPSILON = 1e-6  # of the inner norms, whatever the config says of the others


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    hidden_size: int
    num_heads: int
    query_latent_size: int | None  # or else the queries come straight from the input
    latent_size: int
    unrotated_size: int  # of a head's query and key; the rotated part follows
    value_size: int
    rope: Rope
    scale: float
    has_bias: bool = False  # on the way into a latent, and on the output

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        scope = scope.nested("self_attn.")
        config = AttentionConfig(
            num_heads=self.num_heads,
            num_kv_heads=1,
            head_size=self.latent_size + self._rotated_size,
            latent_size=self.latent_size,
            scale=self.scale,
        )
        key_matrices, value_matrices = zip(
            *(self._head_matrices(scope, head) for head in range(self.num_heads)), strict=True
        )
        queries, keys = self._project(x, scope)
        queries = MatmulHeads(queries, key_matrices, num_passed=self._rotated_size)
        rope = replace(self.rope, offset=self.latent_size)
        queries, keys = (Rotate(heads, rope, config.head_size) for heads in (queries, keys))
        cache = KvCache(f"{scope.prefix}kv_a_proj_with_mqa", config.cache_spec)
        values = MatmulHeads(Attend(queries, CacheWrite(keys, None, cache), config), value_matrices)
        size = self.num_heads * self.value_size
        split = Split("columns", (size,), self.value_size)
        output = scope.matrix(
            ("o_proj",), (self.hidden_size,), size, split=split, has_bias=self.has_bias
        )
        return Matmul(values, output, residual=residual)

    @property
    def _rotated_size(self) -> int:
        return 2 * len(self.rope.frequencies)

    def _project(self, x: Op, scope: Scope) -> tuple[Op, Op]:
        """The queries and the one key, before rope."""
        start, sizes = self.query_latent_size or 0, {}
        if start:
            sizes["q_a_proj"] = start
        sizes["kv_a_proj_with_mqa"] = self.latent_size + self._rotated_size
        down = scope.matrix((*sizes,), (*sizes.values(),), self.hidden_size, has_bias=self.has_bias)
        latents, end = Matmul(x, down), start + self.latent_size

        def normalized(module: str, start: int, stop: int) -> Op:
            norm = Norm(module, stop - start, "rms", _EPSILON)
            return scope.normalize(Slice(latents, start, stop), norm)

        head_size = self.unrotated_size + self._rotated_size
        parts = (self.num_heads * head_size,)
        up = scope.matrix(
            ("q_b_proj" if start else "q_proj",),
            parts,
            start or self.hidden_size,
            split=Split("rows", parts, head_size),
        )
        queries = Matmul(normalized("q_a_layernorm", 0, start) if start else x, up)
        rotated = Slice(latents, end, end + self._rotated_size)
        return queries, Concat(normalized("kv_a_layernorm", start, end), rotated)

    def _head_matrices(self, scope: Scope, head: int) -> tuple[Matrix, Matrix]:
        """From a query to the latent's space, and from there to a value."""
        keys = scope.matrix((f"k_b_proj.{head}",), (self.latent_size,), self.unrotated_size)
        values = scope.matrix((f"v_b_proj.{head}",), (self.value_size,), self.latent_size)
        if f"{keys.modules[0]}.weight" in scope.tensors:  # a GGUF file holds them apart
            return keys, values
        modules, size = (f"{scope.prefix}kv_b_proj",), self.unrotated_size + self.value_size
        start, total = head * size, self.num_heads * size
        middle = start + self.unrotated_size
        key_rows, value_rows = RowRange(start, middle, total), RowRange(middle, start + size, total)
        return (
            replace(keys, modules=modules, stored_rows=key_rows, is_transposed=True),
            replace(values, modules=modules, stored_rows=value_rows),
        )
