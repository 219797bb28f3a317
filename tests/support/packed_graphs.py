"""Small graphs over whole sequences, which between them use every option of the packed ops."""

from dataclasses import replace
from typing import get_args

import numpy as np

from tests.support.scoring import backend_config
from tokenmill.backends.base import PackedBatch
from tokenmill.checkpoints.tensors import RandomTensors
from tokenmill.models.graph import Graph, Model
from tokenmill.models.layers.base import Scope
from tokenmill.models.layers.self_attention import SelfAttention
from tokenmill.models.ops import Embed, Input, Matmul, RopeAngles
from tokenmill.models.packed_ops import InputRows, Pool, Pooling, RelativeBias
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Matrix, Norm

WIDTH, MAX_LENGTH = 40, 200


class NoisyTensors(RandomTensors):
    def read(self, name, shape):
        noise = super().read(name, (1, *shape)[-2:]).reshape(shape)
        return 1 + 10 * noise if len(shape) == 1 else 8 * noise


def packed_config(**settings):
    tensors = NoisyTensors("float32")
    x = Embed(Input("token_ids"), Matrix(("words",), (50,), WIDTH), residual=InputRows(0, WIDTH))
    x = Embed(Input("token_types"), Matrix(("types",), (2,), WIDTH), residual=x)
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": 20, "hidden_size": WIDTH}
    plain = SelfAttention(**sizes, scale=0.2, qkv=("qkv",), output="output")
    norms = Norm("q_norm", 20, "rms", 1e-6), Norm("k_norm", 20, "rms", 1e-6)
    layers = {
        "plain": plain,
        "causal": replace(
            plain, is_causal=True, head_norms=norms, angles=RopeAngles(Rope((1, 0.1, 0.01)))
        ),
        "windowed": replace(plain, reach=9, bias=RelativeBias("bias", 4, 32, 128, MAX_LENGTH)),
        "segmented": replace(
            plain, is_segmented=True, angles=InputRows(1, 20), has_adjacent_pairs=True
        ),
    }
    outputs = {name: layer.forward(x, Scope(tensors)) for name, layer in layers.items()}
    dense = Matrix(("dense",), (WIDTH,), WIDTH)
    outputs["pooled"] = Pool(Matmul(Matmul(x, dense, "gelu"), dense, "tanh"), get_args(Pooling))
    model = Model({name: Graph.trace(rows=rows) for name, rows in outputs.items()}, 50)
    return backend_config(model, tensors, MAX_LENGTH, **settings)


def packed_batch(lengths):
    """A sequence's inputs depend only on its length. Segments have up to 70 rows."""

    def joined(make, dtype=np.int32):
        parts = [make(np.random.default_rng(length), length) for length in lengths]
        return np.concatenate(parts).astype(dtype)

    positions = joined(lambda _, length: np.arange(length))
    return PackedBatch(
        row_starts=np.cumsum([0, *lengths], dtype=np.int32),
        positions=positions,
        token_ids=joined(lambda random, length: random.integers(50, size=length)),
        token_types=positions % 2,
        rows=[
            joined(lambda random, length, width=width: random.normal(size=(length, width)), "f4")
            for width in (WIDTH, 20)
        ],
        segment_starts=np.flatnonzero(np.append(positions % 70, 0) == 0).astype(np.int32),
        num_unpooled=np.array(lengths, np.int32) // 5,
    )


def check_packed_graphs(backend, reference, lengths):
    """Right, and the last sequence has the same bits alone."""
    for graph in packed_config().model.graphs:
        rows = backend.encode(graph, packed_batch(lengths))
        expected = reference.encode(graph, packed_batch(lengths))
        np.testing.assert_allclose(rows, expected, atol=2e-5 * abs(expected).max(), err_msg=graph)
        alone = backend.encode(graph, packed_batch(lengths[-1:]))
        assert np.array_equal(rows[-len(alone) :], alone), graph
