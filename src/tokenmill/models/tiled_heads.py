"""A GGUF file reorders a delta net's value heads. An adapter has them in the original order."""

from typing import NamedTuple

import numpy as np

from tokenmill.checkpoints.tensors import Tensor
from tokenmill.models.graph import Graph
from tokenmill.models.ops import Matmul
from tokenmill.models.recurrence import Scan


class Order(NamedTuple):
    """For each output and each input of a module as it is stored, its original place."""

    outputs: Tensor | slice = slice(None)
    inputs: Tensor | slice = slice(None)


def list_reordered_modules(graph: Graph) -> dict[str, Order]:
    orders: dict[str, Order] = {}
    for op in graph.ops:
        if not (isinstance(op, Matmul) and isinstance(scan := op.inputs[0], Scan)):
            continue
        if not (config := scan.config).has_tiled_heads:
            continue
        heads = np.arange(config.num_heads).reshape(config.num_key_heads, -1).T.ravel()
        values = (heads[:, None] * config.value_size + np.arange(config.value_size)).ravel()
        _, _, first_value = config.channel_starts
        channels = np.concatenate([np.arange(first_value), first_value + values])
        assert isinstance(scan.projected, Matmul) and isinstance(scan.steps, Matmul)
        modules = *scan.projected.matrix.modules, *scan.steps.matrix.modules
        orders |= dict(zip(modules, map(Order, (values, channels, heads, heads)), strict=True))
        orders[op.matrix.modules[0]] = Order(inputs=values)
    return orders
