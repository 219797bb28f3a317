"""A model as backends see it: named graphs of ops, over shared weights and caches."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from tokenmill.checkpoints.tensors import Tensors
from tokenmill.core.pooling import Task
from tokenmill.models.cache import KvCache
from tokenmill.models.ops import CacheWrite, Embed, Experts, Input, MixExperts, Op
from tokenmill.models.weights import Matrix, Weight


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]  # each follows its inputs
    outputs: Mapping[str, Op]

    @classmethod
    def trace(cls, **outputs: Op) -> Self:
        """Lists the ops that the outputs need, depth first. Recursion would limit the layers."""
        listed: dict[Op, None] = {}
        pending = list(outputs.values())
        while pending:
            if unlisted := [read for read in pending[-1].inputs if read not in listed]:
                pending += reversed(unlisted)
            else:
                listed[pending.pop()] = None
        return cls(tuple(listed), outputs)

    def rewrite(self, change: Callable[[Op], Op]) -> Self:
        """Replaces each op by what `change` makes of it, once its inputs have been replaced."""
        changed: dict[Op, Op] = {}
        for op in self.ops:
            changed[op] = change(op.with_inputs(changed.__getitem__))
        return self.trace(**{name: changed[op] for name, op in self.outputs.items()})

    def run(self, backend_ops: object, **inputs: Any) -> dict[str, Any]:
        """Calls a method of `backend_ops` for each op. A value is dropped after its last use."""
        last_readers = {read: op for op in self.ops for read in op.inputs}
        values: dict[Op, Any] = {}
        for op in self.ops:
            if isinstance(op, Input):
                values[op] = inputs[op.key]
                continue
            arguments = (values[a] if isinstance(a, Op) else a for a in op.arguments)
            values[op] = getattr(backend_ops, op.name)(*arguments)
            for read in op.inputs:
                if last_readers[read] is op and read not in self.outputs.values():
                    values.pop(read, None)
        return {name: values[op] for name, op in self.outputs.items()}


@dataclass(frozen=True)
class Model:
    """Names and shapes only: a backend reads the weights. It can be sent to another process."""

    # "decode" takes token_ids and positions, and gives logits. A graph that gives `rows` runs on
    # whole sequences: see packed_ops.py.
    graphs: Mapping[str, Graph]
    vocab_size: int

    @property
    def ops(self) -> list[Op]:
        return [op for graph in self.graphs.values() for op in graph.ops]

    def giving(self, output: str) -> "Model":
        """With only the graphs that have that output."""
        graphs = {name: graph for name, graph in self.graphs.items() if output in graph.outputs}
        return replace(self, graphs=graphs)

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(weight for op in self.ops for weight in _weights_of(op)))

    @property
    def matrices(self) -> list[Matrix]:
        return [weight for weight in self.weights if isinstance(weight, Matrix)]

    @functools.cached_property
    def caches(self) -> tuple[KvCache, ...]:
        """In the order of the layers."""
        return tuple(dict.fromkeys(op.cache for op in self.ops if isinstance(op, CacheWrite)))

    def shares_read_per_token(self) -> dict[Matrix, float]:
        """How much of each matrix decoding one token reads. Of a table, it reads only a row."""
        shares = dict.fromkeys(self.matrices, 0.0)
        for op in self.graphs["decode"].ops if "decode" in self.graphs else ():
            share = float(not isinstance(op, Embed))
            if isinstance(op, MixExperts):
                share = op.experts.routing.num_chosen / op.experts.routing.num_experts
            shares.update((w, share) for w in _weights_of(op) if isinstance(w, Matrix))
        return shares


@dataclass(frozen=True, kw_only=True)
class ModelSpec(abc.ABC):
    """What config.json says of a model. A checkpoint settles the rest, such as a tied head."""

    vocab_size: int
    max_positions: int
    optional_prefix: str  # a checkpoint may put any of its dotted parts before the tensors' names
    ignored: tuple[str, ...] = ()  # shell patterns of stored tensors that the model does not use

    @property
    def tasks(self) -> tuple[Task, ...]:
        return ("chat",)

    @abc.abstractmethod
    def trace(self, tensors: Tensors) -> Mapping[str, Graph]: ...

    def bind(self, tensors: Tensors) -> Model:
        """Raises LoadError unless the checkpoint holds just the model's tensors."""
        model = Model(self.trace(tensors), self.vocab_size)
        shapes = dict(item for weight in model.weights for item in weight.shapes())
        tensors.check(shapes, self.ignored)
        return model


def _weights_of(part: object) -> Iterator[Weight]:
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple | Experts | Op):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            if not isinstance(inner, Op):
                yield from _weights_of(inner)
