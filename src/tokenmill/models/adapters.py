"""Binds a LoRA adapter's tensors to the matrices of a model. A matrix W acts as W + scale * B A."""

import fnmatch
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tokenmill.checkpoints.adapter import AdapterCheckpoint
from tokenmill.checkpoints.tensors import DTYPES, Entry, Tensor, Tensors, to_float32
from tokenmill.core.errors import LoadError
from tokenmill.models.graph import Graph, Model, ModelSpec
from tokenmill.models.ops import Embed, Experts, Logits, Matmul, MixExperts
from tokenmill.models.tiled_heads import Order, list_reordered_modules
from tokenmill.models.weights import Matrix

_FACTOR = re.compile(r"(.+)\.(?:lora_([AB])\.weight|lora_embedding_([AB]))")
_BASE_COPY = ".base_layer.weight"  # PEFT saves the embeddings and the head, if it adapts them
_STACK = re.compile(r"(.+\.experts)(?:\.base_layer)*")  # one wrapper for each stacked tensor
# An expert's modules, by what they are called in one family or another.
_GATES, _VALUES, _OUTPUTS = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")


class Target(NamedTuple):
    """Rows of a matrix that an adapter knows as one module."""

    matrix: Matrix
    rows: range
    is_table: bool = False  # tokens look its rows up; an input is then a token, and not a row

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        sizes = len(self.rows), self.matrix.num_columns
        return sizes[::-1] if self.is_table else sizes


@dataclass(frozen=True)
class LowRank:
    module: str  # as the adapter names it
    target: Target
    down: Tensor  # A: [rank, input], in float32
    up: Tensor  # B, times the scale: [output, rank]


def list_targets(graph: Graph) -> dict[str, Target]:
    """What adapters can change, in the order of the pass, by the names of `canonical`."""
    targets: dict[str, Target] = {}
    for op in graph.ops:
        if isinstance(op, Matmul):
            targets.update(_modules_of(op.matrix))
        elif isinstance(op, MixExperts):
            targets.update(_modules_of_experts(op.experts))
        elif isinstance(op, Embed) and op.table.role == "vocabulary":
            targets.update((n, own._replace(is_table=True)) for n, own in _modules_of(op.table))
        elif isinstance(op, Logits):  # if it is tied, its matrix has the table's name
            targets.update(("lm_head", own) for _, own in _modules_of(op.head))
            targets.update({n: own for n, own in _modules_of(op.head) if n not in targets})
    return {_rename(name): target for name, target in targets.items()}


def digest_of(changes: Sequence[LowRank]) -> bytes:
    digest = hashlib.sha256()
    for change in sorted(changes, key=lambda own: own.module):
        digest.update(f"{change.module} {change.down.shape} {change.up.shape}".encode())
        digest.update(np.ascontiguousarray(change.down).data)
        digest.update(np.ascontiguousarray(change.up).data)
    return digest.digest()


class AdapterBinder:
    def __init__(self, spec: ModelSpec, model: Model, tensors: Tensors) -> None:
        self._spec, self._tensors = spec, tensors
        self._targets = list_targets(model.graphs["decode"])
        self._orders = list_reordered_modules(model.graphs["decode"])
        self._places = {own.matrix: place for place, own in enumerate(self._targets.values())}
        self._used_modules = {module for matrix in model.matrices for module in matrix.modules}

    def bind(self, adapter: AdapterCheckpoint) -> list[LowRank]:
        """In the order of the pass. No tensor is read before its shape has been checked."""
        pairs: dict[str, dict[str, Entry]] = {}
        try:
            for name, entry in adapter.list_tensors().items():
                if self._is_unused(name):
                    continue
                if factor := _FACTOR.fullmatch(name):
                    pairs.setdefault(factor[1], {})[factor[2] or factor[3]] = entry
                else:
                    self._check_base_copy(name, entry)
            if not pairs:
                raise _MisfitError("has no LoRA tensors for this model's layers")
            changes = [own for item in pairs.items() for own in self._bind_pair(adapter, *item)]
            _check_overlaps(changes)
        except _MisfitError as error:
            raise LoadError(
                f"The adapter {adapter.origin} {error}. Check that it was trained on this model, "
                "or download or save it again."
            ) from None
        return sorted(changes, key=lambda c: (self._places[c.target.matrix], c.target.rows.start))

    def _bind_pair(
        self, adapter: AdapterCheckpoint, module: str, pair: dict[str, Entry]
    ) -> Iterator[LowRank]:
        if len(pair) < 2:
            raise _MisfitError(f"has only lora_{min(pair)} for {module:.200}")
        shapes = pair["A"].shape, pair["B"].shape
        # Each candidate is what the adapter's config calls it, and one name for each expert.
        candidates = {module: [module]}
        if stack := _STACK.fullmatch(module):
            candidates = self._stacks_of(stack[1], is_inner=stack[1] != module)
        for name, modules in candidates.items():
            targets = [self._find(own) for own in modules]
            (rank, scale), count = adapter.rank_and_scale(name), len(targets)
            num_outputs, num_inputs = targets[0].shape
            expected = (count * rank, num_inputs), (num_outputs, count * rank)
            if shapes == expected:
                downs = _read(pair["A"], module).reshape(count, rank, num_inputs)
                ups = _read(pair["B"], module, scale).reshape(num_outputs, rank, count)
                order = self._orders.get(self._canonical(module), Order())
                downs, ups = downs[..., order.inputs], ups[order.outputs]
                return map(LowRank, modules, targets, downs, ups.transpose(2, 0, 1))
        raise _MisfitError(f"gives {module} the shapes {shapes} instead of {expected}")

    def _stacks_of(self, experts: str, is_inner: bool) -> dict[str, list[str]]:
        """The stacked tensors that a wrapper may be for. The first one is wrapped innermost."""
        stacks = {}
        for name in ("gate_up_proj", "down_proj")[:: 1 if is_inner else -1]:
            stacks[f"{experts}.{name}"] = modules = [f"{experts}.0.{name}"]
            while self._canonical(following := f"{experts}.{len(modules)}.{name}") in self._targets:
                modules.append(following)
        return stacks

    def _find(self, module: str) -> Target:
        if (target := self._targets.get(self._canonical(module))) is None:
            raise _MisfitError(
                f"changes {module:.200}, which is no matrix that can be adapted here"
            )
        return target

    def _check_base_copy(self, name: str, entry: Entry) -> None:
        module = name.removesuffix(_BASE_COPY).removesuffix(".weight")
        target = self._targets.get(self._canonical(module))
        if target is None or target.matrix.role != "vocabulary":
            raise _MisfitError(f"has a tensor {name:.200} that is no part of LoRA")
        ((stored_name, shape),) = replace(target.matrix, has_bias=False).shapes()
        if entry.shape != shape:
            raise _MisfitError(f"gives {name} the shape {entry.shape} instead of {shape}")
        if stored_name in self._tensors and self._tensors.dtype_name_of(stored_name) in DTYPES:
            stored = to_float32(self._tensors.read(stored_name, shape))
            # It may have been rounded to another type for training.
            if not np.allclose(_read(entry, name), stored, rtol=2**-7, atol=1e-6):
                raise _MisfitError(f"replaces the weights of {module}, which LoRA cannot")

    def _is_unused(self, name: str) -> bool:
        """Whether it belongs to a part that is not run, such as a vision tower."""
        module = self._canonical(re.split(r"\.(?:lora_|base_layer)", name)[0])
        is_ignored = any(fnmatch.fnmatchcase(f"{module}.", glob) for glob in self._spec.ignored)
        return is_ignored and module not in self._used_modules

    def _canonical(self, module: str) -> str:
        for part in self._spec.optional_prefix.split(".")[:-1]:
            module = module.removeprefix(f"{part}.")
        return _rename(module)


class _MisfitError(Exception):
    """Its message continues a sentence that starts with the adapter."""


def _check_overlaps(changes: Sequence[LowRank]) -> None:
    taken: dict[tuple[Matrix, bool], list[range]] = {}
    for change in changes:
        matrix, rows, is_table = change.target
        others = taken.setdefault((matrix, is_table), [])
        if any(rows.start < other.stop and other.start < rows.stop for other in others):
            raise _MisfitError(f"changes {change.module} under two names")
        others.append(rows)


def _read(entry: Entry, module: str, scale: float = 1) -> Tensor:
    if entry.read is None or entry.dtype_name not in DTYPES:
        raise _MisfitError(f"stores {module} as {entry.dtype_name}, and not as floats")
    with np.errstate(over="ignore", invalid="ignore"):
        values = to_float32(entry.read()) * np.float32(scale)
    if not np.isfinite(values).all():
        raise _MisfitError(f"has values in {module} that are not finite numbers")
    return values


def _rename(module: str) -> str:
    """transformers has renamed Mixtral's layers, so adapters have either name."""
    return module.replace(".block_sparse_moe.", ".mlp.")


def _modules_of(matrix: Matrix) -> Iterator[tuple[str, Target]]:
    first = 0
    for module, num_rows in zip(matrix.modules, matrix.num_rows, strict=True):
        if not matrix.has_unit_rows:  # a change would come before they are brought to that length
            yield module, Target(matrix, range(first, first + num_rows))
        first += num_rows


def _modules_of_experts(experts: Experts) -> Iterator[tuple[str, Target]]:
    """An adapter may have an expert's first matrix fused or not, however the checkpoint has it."""
    if experts.activation == "clamped_swiglu":  # trained transposed, which a square matrix hides
        return
    for first, second in zip(experts.inputs, experts.outputs, strict=True):
        expert, rows = first.modules[0].rpartition(".")[0], range(sum(first.num_rows))
        num_gates = len(rows) // 2 if first.is_gated else 0
        for names, target in (
            (("gate_up_proj",), Target(first, rows)),
            (_GATES, Target(first, rows[:num_gates])),
            (_VALUES, Target(first, rows[num_gates:])),
            (_OUTPUTS, Target(second, range(sum(second.num_rows)))),
        ):
            yield from ((f"{expert}.{name}", target) for name in names if target.rows)
