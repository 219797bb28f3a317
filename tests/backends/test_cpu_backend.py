"""The CPU backend's side of the step contract, and the compiling of graphs for it."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.support.scoring import (
    TOKEN_IDS,
    backend_config,
    forward_batch,
    page_writes,
    reference_scores,
)
from tests.support.tiny_configs import TINY
from tokenmill import LoadError
from tokenmill.backends.base import SAMPLE_ROW, SampleRow, SamplingBatch
from tokenmill.backends.compiler import compile_graphs
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.ops import CpuOps
from tokenmill.backends.reference.backend import ReferenceBackend
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.tensors import RandomTensors, to_float32
from tokenmill.models.families import describe
from tokenmill.models.graph import Graph
from tokenmill.models.ops import CacheWrite, Logits
from tokenmill.models.options import MAX_LAYERS

RANDOM = RandomTensors("float32")
NO_IDS = np.empty(0, np.int32)


def random_model(name, change=lambda spec: spec):
    return change(describe(TINY[name] | {"vocab_size": 50})).bind(RANDOM)


def step(backend, batch, rows):
    backend.forward(batch)
    backend.sample(SamplingBatch([], NO_IDS, np.array(rows, SAMPLE_ROW), NO_IDS), None)
    return backend.read()


@pytest.mark.parametrize("backend_class", [CpuBackend, ReferenceBackend])
def test_pages_that_have_left_a_window_do_not_matter(tiny, backend_class):
    """Their entries are pointed at a page of NaN, which a token with such an embedding fills."""
    folder, length, chunk, spoiling_id = tiny("qwen2"), 330, 30, 0
    spec = describe(json.loads((folder / "config.json").read_text()))
    tensors = Checkpoint(folder).open_tensors(spec.optional_prefix)
    read = tensors.read

    def read_spoiled(name, shape):
        values = to_float32(read(name, shape))
        if name == "embed_tokens.weight":
            values[spoiling_id] = np.nan
        return values

    tensors.read = read_spoiled
    config = backend_config(spec.bind(tensors), tensors, length, dtype="float32")
    backend, writes = backend_class(config), page_writes(config)
    backend.allocate_cache(len(writes) + 1)
    spoiled_page, windows = len(writes), config.cache.windows
    assert windows == (None, 3)
    step(backend, forward_batch([spoiling_id] * 16, 0, [(0, 1, 0, spoiled_page)]), [])

    scores = []
    for first in range(0, length, chunk):
        ids = TOKEN_IDS[first : first + chunk + 1]
        given = [SampleRow(row=row, is_given=True, given_id=id) for row, id in enumerate(ids[1:])]
        rows = [row._replace(wants_logprobs=True) for row in given]
        scores += step(backend, forward_batch(ids[:-1], first, writes), rows).logprobs.tolist()
        writes = [
            (0, group, index, spoiled_page)
            for group, window in enumerate(windows)
            for index in range((first + chunk + 1 - window) // 16 if window else 0)
        ]
    expected = reference_scores(folder, TOKEN_IDS[: length + 1])
    assert np.abs(np.array(scores) - expected).max() < 0.0005


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("token_ids", [50]),
        ("row_starts", [0, 2]),
        ("first_positions", [16]),
        ("slots", [1]),
        *(("page_writes", write) for write in np.eye(4)),
        ("page_copies", [0, -1]),
        ("token_ids", []),
    ],
)
def test_a_step_that_points_out_of_bounds_is_refused(field, values):
    backend = CpuBackend(backend_config(random_model("llama"), RANDOM, 16))
    backend.allocate_cache(1)
    batch = forward_batch([7], 0, [])
    assert np.isfinite(step(backend, batch, [SampleRow()]).logprobs).all()
    with pytest.raises(ValueError, match=r"outside|partition"):
        step(backend, replace(batch, **{field: np.array(values, np.int32)}), [SampleRow()])
    with pytest.raises(ValueError, match="outside"):
        step(backend, batch, [SampleRow(row=1)])


def test_a_layer_attends_in_one_op_and_the_last_goes_on_with_the_sampled_rows_only():
    graph = compile_graphs(random_model("qwen3"), CpuOps, "cpu")["decode"]
    assert " ".join(op.name for op in graph.ops) == (
        "input embed "
        "normalize matmul rope_angles paged_attention matmul normalize matmul matmul "
        "normalize matmul paged_attention sampled_rows sampled_rows matmul normalize matmul matmul "
        "normalize logits"
    )


def test_the_deepest_model_can_be_sent_to_another_process_and_compiled_there():
    model = describe(TINY["llama"] | {"num_hidden_layers": MAX_LAYERS}).bind(RANDOM)
    script = (
        "import pickle, sys; from tokenmill.backends import compiler; "
        "from tokenmill.backends.cpu.ops import CpuOps; "
        "graphs = compiler.compile_graphs(pickle.load(sys.stdin.buffer), CpuOps, 'cpu'); "
        "print(*(op.name for op in graphs['decode'].ops))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(model))
    graph = compile_graphs(model, CpuOps, "cpu")["decode"]
    assert printed.decode().split() == [op.name for op in graph.ops]


def test_an_op_that_the_backend_lacks_is_refused_before_any_weight_is_read():
    def leave_keys_unrotated(op):  # the fused op rotates both queries and keys, or neither
        return CacheWrite(op.keys.rows, op.values, op.cache) if isinstance(op, CacheWrite) else op

    model = random_model("llama")
    model = replace(model, graphs={"decode": model.graphs["decode"].rewrite(leave_keys_unrotated)})
    config = backend_config(model, RANDOM, 16)
    with pytest.raises(LoadError, match=r"lacks: attend, cache_write, rotate\. .* fused"):
        CpuBackend(replace(config, open_tensors=pytest.fail))


def test_graphs_share_their_weights():
    model = random_model("llama")
    decode = model.graphs["decode"]
    head = decode.outputs["logits"].head
    attended = next(op for op in decode.ops if op.name == "attend")
    first_layer = next(op for op in decode.ops if attended in op.inputs)
    draft = Graph.trace(logits=Logits(first_layer, head))
    both = replace(model, graphs={"draft": draft, "decode": decode})

    def run(model):
        backend = CpuBackend(backend_config(model, RANDOM, 16))
        backend.allocate_cache(1)
        output = step(
            backend, forward_batch([7, 8], 0, []), [SampleRow(row=1, wants_logprobs=True)]
        )
        return backend.weight_bytes, output.logprobs.tolist()

    assert run(both) == run(model) != run(replace(model, graphs={"decode": draft}))
