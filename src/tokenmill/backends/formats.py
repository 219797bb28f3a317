"""Which format each matrix takes on a device, and so how much memory. Needs no backend."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.checkpoints.blocks import find_block_type, gguf_types
from tokenmill.checkpoints.blocks.block_type import BlockType
from tokenmill.checkpoints.tensors import DTYPES, Tensors
from tokenmill.core.config import ModelConfig
from tokenmill.core.resources import format_bytes
from tokenmill.models.cache import CacheSpec
from tokenmill.models.graph import Model
from tokenmill.models.ops import MixExperts
from tokenmill.models.weights import Matrix

_FLOAT_BITS = {name: 8.0 * dtype.itemsize for name, dtype in DTYPES.items()}
_BLOCK_ROWS = 64  # stacked modules can change their format after each so many


class _DeviceFormats(NamedTuple):
    own_bits: Mapping[str, float]  # for each weight in our own formats, scales included
    count_kept_bits: Callable[[BlockType], float]  # and in a type that stays as stored
    widens_to: str | None  # what the other quantized types become; by default, the model's dtype

    def bits_per_weight(self, name: str) -> float:
        block_type = find_block_type(name)
        return self.count_kept_bits(block_type) if block_type else self.own_bits[name]


def _count_cpu_bits(block_type: BlockType) -> float:
    """Each multiple takes a byte. For 256 columns, the units and the multiples fill words."""
    header_bits = 0
    for fields in zip(block_type.scale, block_type.minimum or block_type.scale, strict=True):
        block_bits = sum(len(f.positions) * max(f.num_bits, 8) for f in set(fields) if f)
        header_bits += 32 * math.ceil(block_bits * 256 / block_type.num_columns / 32)
    return max(block_type.codes.num_bits, 4) + header_bits / 256


def _count_cuda_bits(block_type: BlockType) -> float:
    """Each multiple takes a byte."""
    fields = {*block_type.scale, *(block_type.minimum or ())}
    header_bits = sum(len(f.positions) * max(f.num_bits, 8) for f in fields if f)
    return max(block_type.codes.num_bits, 4) + header_bits / block_type.num_columns


# On a CPU, some kernel sets need a quarter of a bit less for int8.
_CPU = _DeviceFormats({**_FLOAT_BITS, "int8": 8.5, "int4": 4.5}, _count_cpu_bits, "int8")
_CUDA = _DeviceFormats({**_FLOAT_BITS, "int8": 8.0, "int4": 4.5}, _count_cuda_bits, None)


class ModuleFormat(NamedTuple):
    stored: str  # in the checkpoint
    loaded: str  # in memory
    num_weights: int
    num_bytes: float  # in memory


@dataclass(frozen=True)
class FormatPlan:
    dtype_name: str  # of the matrices that are not quantized, and of a GPU's activations
    cache_dtype_name: str
    weight_format: str  # the one that was asked for, or else the commonest
    modules: Mapping[Matrix, tuple[ModuleFormat, ...]]
    mapped: frozenset[Matrix]  # these stay in the checkpoint, and have no format
    widening: str | None  # a warning, if quantized weights grow and the user did not ask for it

    @property
    def weight_bytes(self) -> int:
        return int(sum(own.num_bytes for modules in self.modules.values() for own in modules))

    def cache_bytes_per_token(self, spec: CacheSpec) -> int:
        """In one layer on a GPU. int8 has a float32 scale for each key and each value."""
        if self.cache_dtype_name == "int8":
            return spec.values_per_token + spec.num_kv_heads * 2 * 4
        return spec.values_per_token * DTYPES[self.cache_dtype_name].itemsize

    def format_of(self, matrix: Matrix) -> str:
        """The format of its modules, but for those that keep their quantized type."""
        loaded = (own.loaded for own in self.modules[matrix])
        return next((name for name in loaded if name in (*DTYPES, "int8", "int4")), self.dtype_name)

    def describe_conversions(self) -> list[str]:
        """One line for each stored type and what some of it becomes, unless floats stay."""
        stored_bytes, loaded_bytes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for own in (own for modules in self.modules.values() for own in modules):
            if own.stored != own.loaded or own.stored not in DTYPES:
                stored_bytes[own.stored, own.loaded] += round(_stored_bytes(own))
                loaded_bytes[own.stored, own.loaded] += round(own.num_bytes)
        return [
            f"{format_bytes(size)} of {stored} "
            + (
                "keeps its values, in {}" if stored == loaded else f"becomes {{}} of {loaded}"
            ).format(format_bytes(loaded_bytes[stored, loaded]))
            for (stored, loaded), size in stored_bytes.most_common()
        ]


def plan_formats(model: Model, tensors: Tensors, config: ModelConfig) -> FormatPlan:
    """For `config.device`. Reads no weights."""
    device, quantization = _CUDA if config.device == "cuda" else _CPU, config.quantization
    converts_all = quantization != "none" or config.forced_dtype is not None
    dtype_name = config.forced_dtype or tensors.dtype_name
    if device is _CUDA and dtype_name == "float32" and quantization != "none":
        dtype_name = "bfloat16"  # integers are decoded to 16 bits, for the tensor cores

    mixed_experts = _find_mixed_experts(model, tensors) if device is _CUDA else set()

    def is_kept(name: str) -> bool:
        """vLLM's users give a 16-bit dtype with every quantized checkpoint, and mean the rest."""
        is_dtype_for_rest = name not in gguf_types.DESCRIPTIONS and dtype_name != "float32"
        is_converted = quantization != "none" or (converts_all and not is_dtype_for_rest)
        return find_block_type(name) is not None and not is_converted

    def converted_format(matrix: Matrix, converted_types: list[str]) -> str:
        if matrix.role == "router":  # a small error there changes which experts run
            return "float32"
        if matrix.role == "pooled":  # it costs next to nothing
            return "float32"
        if matrix.role == "table":
            return dtype_name
        if quantization != "none":  # errors in the head go straight into the logprobs
            return "int8" if matrix.role in ("vocabulary", "mapped", "tower") else quantization
        is_widened = not converts_all and any(name not in DTYPES for name in converted_types)
        return (is_widened and device.widens_to) or dtype_name

    def plan_matrix(matrix: Matrix) -> tuple[ModuleFormat, ...]:
        stored = _list_types(matrix, tensors)
        may_keep = _can_keep_types(matrix, stored) and matrix not in mixed_experts
        kept = set(filter(is_kept, stored)) if may_keep else set()
        converted = converted_format(matrix, [name for name in stored if name not in kept])
        loaded = [name if name in kept else converted for name in stored]
        sizes = [num_rows * matrix.num_columns for num_rows in matrix.num_rows]
        return tuple(
            ModuleFormat(old, new, size, size * device.bits_per_weight(new) / 8)
            for old, new, size in zip(stored, loaded, sizes, strict=True)
        )

    mapped = frozenset(m for m in model.matrices if device is _CPU and _can_map(m, tensors))
    modules = {matrix: plan_matrix(matrix) for matrix in model.matrices if matrix not in mapped}
    counts = Counter[str]()
    for own in (own for planned in modules.values() for own in planned):
        counts[own.loaded] += own.num_weights
    usual_cache = "int16" if device is _CPU and dtype_name != "float32" else dtype_name
    return FormatPlan(
        dtype_name=dtype_name,
        cache_dtype_name=usual_cache if config.kv_cache_dtype == "auto" else config.kv_cache_dtype,
        weight_format=counts.most_common(1)[0][0] if quantization == "none" else quantization,
        modules=modules,
        mapped=mapped,
        widening=None if converts_all else _describe_widening(modules, device, dtype_name),
    )


def _find_mixed_experts(model: Model, tensors: Tensors) -> set[Matrix]:
    """On a GPU, a layer's experts share one layout. These differ from their fellows in type."""
    layers = (op.experts for op in model.ops if isinstance(op, MixExperts))
    return {
        matrix
        for stack in {stack for experts in layers for stack in (experts.inputs, experts.outputs)}
        if len({tuple(_list_types(matrix, tensors)) for matrix in stack}) > 1
        for matrix in stack
    }


def _list_types(matrix: Matrix, tensors: Tensors) -> list[str]:
    return [tensors.dtype_name_of(f"{module}.weight") for module in matrix.modules]


def _can_map(matrix: Matrix, tensors: Tensors) -> bool:
    stored = _list_types(matrix, tensors)[0]
    return matrix.role == "mapped" and (stored in DTYPES or find_block_type(stored) is not None)


def _can_keep_types(matrix: Matrix, stored: list[str]) -> bool:
    if matrix.has_unit_rows or matrix.is_transposed or matrix.role in ("router", "pooled"):
        return False
    return len(set(stored)) == 1 or can_stack_apart(matrix)


def can_stack_apart(matrix: Matrix) -> bool:
    """Whether its modules may differ in type."""
    return matrix.is_gated or not any(n % _BLOCK_ROWS for n in matrix.num_rows[:-1])


def _describe_widening(
    modules: Mapping[Matrix, tuple[ModuleFormat, ...]], device: _DeviceFormats, dtype_name: str
) -> str | None:
    everything = [own for planned in modules.values() for own in planned]
    target = device.widens_to or dtype_name
    widened = [own for own in everything if own.stored not in DTYPES and own.loaded == target]
    if not widened:
        return None
    share = sum(own.num_weights for own in widened) / sum(own.num_weights for own in everything)
    cure = "Files of the K types, IQ4 or Q8_0 keep about their size."
    if device is _CUDA:
        cure += " --quantization int8 or int4 takes less."
    return (
        f"{share:.0%} of the weights are {' or '.join(sorted({m.stored.upper() for m in widened}))}"
        f", which is widened to {target}. They take "
        f"{format_bytes(sum(own.num_bytes for own in widened))} in place of "
        f"{format_bytes(sum(map(_stored_bytes, widened)))}, and decoding reads that much more. "
        + cure
    )


def _stored_bytes(module: ModuleFormat) -> float:
    if module.stored in DTYPES:
        return module.num_weights * DTYPES[module.stored].itemsize
    if block_type := find_block_type(module.stored):
        return module.num_weights / block_type.num_columns * block_type.num_bytes
    import gguf  # only its files have other types

    kind = gguf.GGMLQuantizationType[module.stored.upper()]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return module.num_weights / block_weights * block_bytes
