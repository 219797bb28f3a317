"""Random matrices of each type that runs as stored, and what a backend makes of them."""

from pathlib import Path

import numpy as np

from tests.support.scoring import backend_config
from tokenmill.backends.base import PackedBatch
from tokenmill.checkpoints.blocks import find_block_type, gguf_types
from tokenmill.checkpoints.tensors import (
    Columns,
    Entry,
    StoredTensors,
    block_dtype,
    columns_of,
    dtype_name_of,
    to_float32,
)
from tokenmill.models.graph import Graph, Model
from tokenmill.models.ops import Embed, Input, Matmul
from tokenmill.models.packed_ops import InputRows
from tokenmill.models.weights import Matrix

GGUF_TYPES = list(gguf_types.DESCRIPTIONS)
GROUPED_TYPES = [
    *("int4-g128-float16", "int4-g32-bfloat16-zeros", "int4-g64-float16-zeros-reordered"),
    *("int8-row-float32", "int8-g128-bfloat16-zeros", "fp8-row-bfloat16", "fp8-g128-float32"),
    *("fp8-g32-e8m0", "mxfp4-g32-e8m0", "nvfp4-g16-e4m3"),
]
# The bits of numbers of a usual size. Some of the float16 ones are subnormal, as in real files.
_USUAL_BITS = {
    "float32": (0x3B000000, 0x3C000000),
    "float16": (0x0200, 0x1400),
    "bfloat16": (0x3B00, 0x3C00),
    "e8m0": (118, 122),
    "e4m3": (0, 127),
}


def random_blocks(name, num_rows, num_columns, seed=0):
    """[row, block]. The first two rows have the lowest and the highest level throughout."""
    kind, generator = find_block_type(name), np.random.default_rng(seed)
    shape = num_rows, -(-num_columns // kind.num_columns)
    bits = generator.integers(0, 2, (*shape, 8 * kind.num_bytes), np.uint8)

    def write(field, values):
        own = (values ^ field.flip)[..., None] >> np.arange(field.num_bits) & 1
        bits[..., np.array(field.positions)] = own

    for field in (*kind.scale, *(kind.minimum or ())):
        if field and field.number != "integer":
            count = len(field.positions)
            write(field, generator.integers(*_USUAL_BITS[field.number], (*shape, count)))
    codes = generator.choice(np.flatnonzero(np.isfinite(kind.levels)), (*shape, kind.num_columns))
    codes[0], codes[1] = np.nanargmin(kind.levels), np.nanargmax(kind.levels)
    write(kind.codes, codes)
    order = generator.permutation(num_columns).astype(np.int32).tobytes() * ("reordered" in name)
    columns = Columns(num_columns, order) if order or num_columns % kind.num_columns else None
    blocks = np.packbits(bits, -1, bitorder="little")
    return blocks.view(block_dtype(name, kind.num_bytes, columns))[..., 0]


class StoredMatrix:
    """The stacked `parts`, loaded by a backend."""

    def __init__(self, backend_class, parts, is_gated=False, is_table=False, **settings):
        self.values = np.concatenate([to_float32(part) for part in parts])
        width, names = self.values.shape[1], tuple(map(str, range(len(parts))))
        entries = {
            f"{name}.weight": Entry((len(part), width), dtype_name_of(part), part.view)
            for name, part in zip(names, parts, strict=True)
        }
        matrix = Matrix(names, tuple(map(len, parts)), width, is_gated=is_gated)
        product = Matmul(InputRows(0, width), matrix, "relu" if is_gated else "none")
        graphs = {"products": Graph.trace(rows=product)}
        if is_table:
            graphs["rows"] = Graph.trace(rows=Embed(Input("token_ids"), matrix))
        tensors = StoredTensors(Path(), entries, "")
        self.config = backend_config(Model(graphs, len(self.values)), tensors, 256, **settings)
        self.backend = backend_class(self.config)

    def read_rows(self):
        return self._run("rows", len(self.values), [])

    def multiply(self, inputs):
        return self._run("products", len(inputs), [inputs])

    def _run(self, graph, count, rows):
        ids, starts = np.arange(count, dtype=np.int32), np.array([0, count], np.int32)
        batch = PackedBatch(
            row_starts=starts, positions=ids, token_ids=ids, token_types=0 * ids, rows=rows
        )
        return self.backend.encode(graph, batch)


def whole_inputs(blocks, num_rows):
    """No kernel rounds them, so only its own errors show. The first gives the largest sums."""
    columns = columns_of(blocks, find_block_type(dtype_name_of(blocks)).num_columns)
    inputs = np.random.default_rng(1).integers(-63, 64, (num_rows, columns.count))
    inputs[0], inputs[:, ::16], inputs[:, 1::16] = 63, 127, 0
    return (inputs[:, np.argsort(columns.order)] if columns.order_bytes else inputs).astype("f4")
