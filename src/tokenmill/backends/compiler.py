"""Prepares a model's graphs for a backend: fuses ops, and refuses those that it lacks."""

import functools

from tokenmill.core.errors import LoadError
from tokenmill.models.cache import KvCache
from tokenmill.models.graph import Graph, Model
from tokenmill.models.layers.mtp import SaveHidden
from tokenmill.models.ops import (
    Attend,
    AttentionConfig,
    CacheWrite,
    Concat,
    Embed,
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
from tokenmill.models.weights import Norm, Vector

_UNFUSED = "It runs attention only as one fused op, whose queries and keys have the same rope."


class PagedAttention(Op):
    """Normalizes and rotates queries and keys, writes the cache and attends. Overwrites `qkv`."""

    qkv: Op
    angles: RopeAngles | None
    config: AttentionConfig
    rope: Rope | None
    head_norms: tuple[Norm, Norm] | None  # of the queries and of the keys
    cache: KvCache
    sinks: Vector | None
    is_cache_shared: bool  # an earlier layer writes it, and `qkv` holds only the queries


class SampledRows(Op):
    """The rows whose logits the step samples or scores."""

    rows: Op


def compile_graphs(model: Model, backend_ops: type, device: str) -> dict[str, Graph]:
    """`backend_ops` has a method for each op that the device can compute."""
    graphs = {
        name: _drop_unsampled_rows(_fuse(_pool_early(graph)))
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
    """Once the last cache or state is written, the other rows have nothing left to contribute."""
    if "logits" not in graph.outputs:
        return graph
    needing = {str(i): op for i, op in enumerate(graph.ops) if _needs_all_rows(op)}
    for_all_rows, sampled = set(Graph.trace(**needing).ops), functools.cache(SampledRows)
    rewritten: dict[Op, Op] = {}
    for op in graph.ops:
        if op not in for_all_rows:
            rewritten[op] = op.with_inputs(lambda read: rewritten.get(read) or sampled(read))
    return Graph.trace(**{name: rewritten[op] for name, op in graph.outputs.items()})


def _needs_all_rows(op: Op) -> bool:
    if isinstance(op, PagedAttention):
        return not op.is_cache_shared
    if isinstance(op, SaveHidden):
        return not op.is_draft
    return isinstance(op, Attend | RecurrentOp | Embed)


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
    written: set[CacheWrite] = set()

    def fuse(op: Op) -> Op:
        if not isinstance(op, Attend):
            return op
        queries, keys, values = op.queries, op.cache.keys, op.cache.values
        rope, norms, is_shared = None, None, op.cache in written
        written.add(op.cache)
        if isinstance(queries, Rotate) and isinstance(keys, Rotate) and queries.rope == keys.rope:
            rope, queries, keys = queries.rope, queries.rows, keys.rows
        if isinstance(queries, Rotate) or isinstance(keys, Rotate):
            return op
        if (
            isinstance(queries, Normalize)
            and isinstance(keys, Normalize)
            and _are_head_norms((queries.norm, keys.norm), op.config.head_size)
            and not is_shared
        ):
            norms, queries, keys = (queries.norm, keys.norm), queries.rows, keys.rows
        stored = [] if is_shared else [keys, values] if values else [keys]
        qkv, angles = functools.reduce(_concat, stored, queries), angles_of(rope) if rope else None
        cache = op.cache.cache
        return PagedAttention(qkv, angles, op.config, rope, norms, cache, op.sinks, is_shared)

    return graph.rewrite(fuse).rewrite(_skip_whole_slice)


def _concat(left: Op, right: Op) -> Op:
    """Neighbouring slices need no copy to join them."""
    if (
        isinstance(left, Slice)
        and isinstance(right, Slice)
        and (left.rows, left.stop) == (right.rows, right.start)
    ):
        return Slice(left.rows, left.start, right.stop)
    return Concat(left, right)


def _skip_whole_slice(op: Op) -> Op:
    match op:
        case Slice(Matmul() as whole, 0, stop) if stop == sum(whole.matrix.num_rows):
            return whole
        case Slice(Select() as selected, 0, stop) if stop == sum(map(len, selected.columns)):
            return selected
    return op


def _are_head_norms(norms: tuple[Norm, ...], head_size: int) -> bool:
    return all((n.kind, n.width, n.epsilon) == ("rms", head_size, norms[0].epsilon) for n in norms)
