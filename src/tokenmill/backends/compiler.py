"""Prepares a model's graphs for a backend: fuses ops, and refuses those that it lacks."""

import functools

from tokenmill.core.errors import LoadError
from tokenmill.models.cache import KvCache
from tokenmill.models.graph import Graph, Model
from tokenmill.models.ops import (
    Attend,
    AttentionConfig,
    Concat,
    Input,
    Matmul,
    Normalize,
    Op,
    RopeAngles,
    Rotate,
    Select,
    Slice,
)
from tokenmill.models.packed_ops import Pool, SelfAttend
from tokenmill.models.recurrence import RecurrentOp
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Norm

_UNFUSED = "It runs attention only as one fused op, whose queries and keys have the same rope."


class PagedAttention(Op):
    """Normalizes and rotates queries and keys, writes the cache and attends. Overwrites `qkv`."""

    qkv: Op
    angles: RopeAngles | None
    config: AttentionConfig
    rope: Rope | None
    head_norms: tuple[Norm, Norm] | None  # of the queries and of the keys
    cache: KvCache


class SampledRows(Op):
    """The rows whose logits the step samples or scores."""

    rows: Op


def compile_graphs(model: Model, backend_ops: type, device: str) -> dict[str, Graph]:
    """`backend_ops` has a method for each op that the device can compute."""
    graphs = {
        name: _fuse(_drop_unsampled_rows(_pool_early(graph)))
        for name, graph in model.graphs.items()
    }
    names = {op.name for graph in graphs.values() for op in graph.ops if not isinstance(op, Input)}
    if lacking := sorted(name for name in names if not hasattr(backend_ops, name)):
        cure = _UNFUSED if Attend.name in lacking else "Use another device or another model."
        raise LoadError(
            f"This model needs ops that --device {device} lacks: {', '.join(lacking)}. {cure}"
        )
    return graphs


def _drop_unsampled_rows(graph: Graph) -> Graph:
    """After the last layer that reads other tokens, the other rows contribute nothing more."""
    if "logits" not in graph.outputs:
        return graph
    attends = {str(i): op for i, op in enumerate(graph.ops) if isinstance(op, Attend | RecurrentOp)}
    for_all_rows, sampled = set(Graph.trace(**attends).ops), functools.cache(SampledRows)
    rewritten: dict[Op, Op] = {}
    for op in graph.ops:
        if op not in for_all_rows:
            rewritten[op] = op.with_inputs(lambda read: rewritten.get(read) or sampled(read))
    return Graph.trace(**{name: rewritten[op] for name, op in graph.outputs.items()})


def _pool_early(graph: Graph) -> Graph:
    """Likewise where pooling only picks one row of each sequence."""
    pool = next((op for op in graph.ops if isinstance(op, Pool)), None)
    attends = {str(i): op for i, op in enumerate(graph.ops) if isinstance(op, SelfAttend)}
    if not (pool and attends and pool.modes in (("first",), ("last",))):
        return graph
    for_all_rows = set(Graph.trace(**attends).ops)
    picked = functools.cache(lambda rows: Pool(rows, pool.modes))
    rewritten: dict[Op, Op] = {}
    for op in graph.ops:
        if op not in for_all_rows:
            changed = op.with_inputs(lambda read: rewritten.get(read) or picked(read))
            rewritten[op] = changed.inputs[0] if op is pool else changed
    return Graph.trace(**{name: rewritten[op] for name, op in graph.outputs.items()})


def _fuse(graph: Graph) -> Graph:
    """Replaces each chain from a qkv product to `Attend` by one op. Layers share their angles."""
    angles_of = functools.cache(RopeAngles)

    def fuse(op: Op) -> Op:
        if not isinstance(op, Attend):
            return op
        queries, keys, values = op.queries, op.cache.keys, op.cache.values
        rope, norms = None, None
        if isinstance(queries, Rotate) and isinstance(keys, Rotate) and queries.rope == keys.rope:
            rope, queries, keys = queries.rope, queries.rows, keys.rows
        if isinstance(queries, Rotate) or isinstance(keys, Rotate):
            return op
        if (
            isinstance(queries, Normalize)
            and isinstance(keys, Normalize)
            and _are_head_norms((queries.norm, keys.norm), op.config.head_size)
        ):
            norms, queries, keys = (queries.norm, keys.norm), queries.rows, keys.rows
        qkv = functools.reduce(_concat, (queries, keys, values))
        angles = angles_of(rope) if rope else None
        return PagedAttention(qkv, angles, op.config, rope, norms, op.cache.cache)

    return graph.rewrite(fuse)


def _concat(left: Op, right: Op) -> Op:
    """Neighbouring slices need no copy to join them, and none at all if they make up a product."""
    if not (
        isinstance(left, Slice)
        and isinstance(right, Slice)
        and (left.rows, left.stop) == (right.rows, right.start)
    ):
        return Concat(left, right)
    whole = left.rows
    if isinstance(whole, Matmul) and (left.start, right.stop) == (0, sum(whole.matrix.num_rows)):
        return whole
    if isinstance(whole, Select) and (left.start, right.stop) == (0, sum(map(len, whole.columns))):
        return whole
    return Slice(whole, left.start, right.stop)


def _are_head_norms(norms: tuple[Norm, ...], head_size: int) -> bool:
    return all((n.kind, n.width, n.epsilon) == ("rms", head_size, norms[0].epsilon) for n in norms)
