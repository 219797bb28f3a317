"""Where each recurrent layer's values are, in the state of a sequence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from tokenmill.models.graph import Model
from tokenmill.models.recurrence import ConvWeights, RecurrentOp, ScanWeights


@dataclass(frozen=True)
class StateLayout:
    """A state is one run of float32 values, laid across pages of the KV cache."""

    offsets: Mapping[ConvWeights | ScanWeights, int]  # a layer is known by its weights
    num_values: int

    @classmethod
    def plan(
        cls, model: Model, size_of: Callable[[RecurrentOp], int] = lambda op: op.config.state_values
    ) -> Self:
        layers = {op.weights: op for op in model.ops if isinstance(op, RecurrentOp)}
        offsets, num_values = {}, 0
        for weights, op in layers.items():
            offsets[weights] = num_values
            num_values += size_of(op)
        return cls(offsets, num_values)

    def num_pages(self, page_bytes: int) -> int:
        return self.num_values and -(-self.num_values // (page_bytes // 4))
