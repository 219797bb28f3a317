"""Divides a tower's work into stages, between which the engine can serve other requests."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tokenmill.checkpoints.tensors import Tensor
from tokenmill.models.graph import Graph
from tokenmill.models.layers.base import Scope
from tokenmill.models.layers.decoder import Block
from tokenmill.models.ops import Op
from tokenmill.models.packed_ops import InputRows, SelfAttend

# A block takes up to this many patches in one stage. With more, it takes them in runs of this many,
# and attends one KV head at a time. The bits are the same, as each row and head is computed alone.
MAX_STAGE_ROWS = 1024


class Stage(NamedTuple):
    graph: str
    inputs: list[Tensor]  # by `InputRows.index`


# Yields each stage, is sent its result, and returns rows.
Encoding = Generator[Stage, Tensor, Tensor]


@dataclass(frozen=True)
class StagedBlock:
    """A block's graphs. Its input rows are the stream and, if it has a rope, the angles."""

    name: str
    whole: Graph

    @classmethod
    def trace(cls, name: str, block: Block, width: int, scope: Scope) -> "StagedBlock":
        x: Op = InputRows(0, width)
        for layer in block:
            x = layer.forward(x, scope)
        return cls(name, Graph.trace(rows=x))

    @property
    def graphs(self) -> dict[str, Graph]:
        attention = self._attention
        config, size = attention.config, attention.config.head_size
        group = replace(config, num_heads=config.num_heads // config.num_kv_heads, num_kv_heads=1)
        qkv = InputRows(0, (group.num_heads + 2) * size)
        attended = InputRows(1, config.num_heads * size)
        one_head = SelfAttend(qkv, attention.angles, group, attention.head_norms)
        rest = self.whole.rewrite(lambda op: attended if isinstance(op, SelfAttend) else op)
        return {
            self.name: self.whole,
            f"{self.name}.qkv": Graph.trace(rows=attention.qkv),
            f"{self.name}.head": Graph.trace(rows=one_head),
            f"{self.name}.rest": rest,
        }

    def run(self, x: Tensor, angles: list[Tensor]) -> Encoding:
        if len(x) <= MAX_STAGE_ROWS:
            return (yield Stage(self.name, [x, *angles]))
        config = self._attention.config
        qkv = yield from run_by_rows(f"{self.name}.qkv", x)
        ends = np.cumsum([config.num_heads, config.num_kv_heads]) * config.head_size
        parts = (np.hsplit(part, config.num_kv_heads) for part in np.hsplit(qkv, ends))
        attended = []
        for own in zip(*parts, strict=True):
            attended.append((yield Stage(f"{self.name}.head", [np.hstack(own), *angles])))
        return (yield from run_by_rows(f"{self.name}.rest", x, np.hstack(attended)))

    @property
    def _attention(self) -> SelfAttend:
        return next(op for op in self.whole.ops if isinstance(op, SelfAttend))


def run_by_rows(graph: str, *inputs: Tensor) -> Encoding:
    """For a graph without attention."""
    results = []
    for first in range(0, len(inputs[0]), MAX_STAGE_ROWS):
        own = [rows[first : first + MAX_STAGE_ROWS] for rows in inputs]
        results.append((yield Stage(graph, own)))
    return np.vstack(results)
