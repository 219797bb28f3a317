import enum
from collections.abc import Sequence
from typing import Any, overload

from numpy.typing import NDArray

PAGE_TOKENS: int
BLOCK: int
RANK_GROUP: int

def usable_kernel_sets() -> list[str]: ...
def measure_read_bandwidth(kernel_set: str, num_threads: int, num_bytes: int, /) -> float: ...

class Format(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    int4 = 4

class Number(enum.Enum):
    none = 0
    integer = 1
    float32 = 2
    float16 = 3
    bfloat16 = 4
    e4m3 = 5
    e8m0 = 6

class BlockField:
    def __init__(
        self, number: Number, positions: Sequence[Sequence[int]], flip: int, bias: float, /
    ) -> None: ...

class BlockType:
    def __init__(
        self,
        num_columns: int,
        num_bytes: int,
        codes: BlockField,
        levels: Sequence[float],
        scale_unit: BlockField,
        scale_multiple: BlockField,
        minimum_unit: BlockField,
        minimum_multiple: BlockField,
        /,
    ) -> None: ...

class Part:
    @overload
    def __init__(self, floats: NDArray[Any], format: Format, /) -> None: ...
    @overload
    def __init__(
        self, blocks: NDArray[Any], type: BlockType, num_columns: int, order: NDArray[Any], /
    ) -> None: ...

class CacheFormat(enum.Enum):
    float32 = 0
    int16 = 1
    int8 = 2

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    relu = 3
    gelu = 4
    tanh = 5
    relu2 = 6
    sigmoid = 7
    quick_gelu = 8
    clamped_swiglu = 9

class Input(enum.Enum):
    token_ids = 0
    positions = 1
    token_types = 2

class Pooling(enum.Enum):
    first = 0
    last = 1
    max = 2
    mean = 3
    mean_sqrt_len = 4
    weighted_mean = 5

class SelfAttentionLayer:
    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        scale: float,
        reach: int,
        is_causal: bool,
        is_segmented: bool,
        has_adjacent_pairs: bool,
        query_norm: Sequence[float],
        key_norm: Sequence[float],
        norm_epsilon: float,
        bias: Sequence[float],
    ) -> None: ...

class Value: ...

class CachePlace:
    def __init__(self, group: int, index: int, /) -> None: ...

class Matrix:
    @property
    def num_bytes(self) -> int: ...

class AttentionLayer:
    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        scale: float,
        window: int,
        soft_cap: float,
        alibi_slopes: Sequence[float],
        log_scaling_start: int,
        has_adjacent_pairs: bool,
        query_norm: Sequence[float],
        key_norm: Sequence[float],
        norm_epsilon: float,
        cache_place: CachePlace,
        value_size: int = 0,
        sinks: Sequence[float] = (),
        values_are_keys: bool = False,
        rope_offset: int = 0,
        is_cache_shared: bool = False,
        sees_ahead: bool = False,
        query_scaling_beta: float = 0,
        query_scaling_period: int = 0,
    ) -> None: ...

class RouterConfig:
    def __init__(
        self,
        num_chosen: int,
        is_sigmoid: bool,
        is_normalized: bool,
        scale: float,
        num_groups: int,
        num_chosen_groups: int,
        selection_bias: Sequence[float],
        expert_scales: Sequence[float],
    ) -> None: ...

class ExpertsLayer:
    def __init__(
        self,
        routing: RouterConfig,
        inputs: Sequence[Matrix],
        outputs: Sequence[Matrix],
        activation: Activation,
        /,
    ) -> None: ...

class Adapter:
    def __init__(self, format: Format, /) -> None: ...
    def add(
        self,
        matrix: Matrix,
        is_table: bool,
        down: NDArray[Any],
        up: NDArray[Any],
        first_output: int,
        scale: float,
        /,
    ) -> None: ...

class ConvLayer:
    def __init__(
        self, num_channels: int, taps: Sequence[float], bias: Sequence[float], state_offset: int
    ) -> None: ...

class ScanLayer:
    def __init__(
        self,
        conv: ConvLayer,
        is_delta: bool,
        key_size: int,
        value_size: int,
        query_start: int,
        key_start: int,
        value_start: int,
        key_heads: Sequence[int],
        rates: Sequence[float],
        step_bias: Sequence[float],
        skip: Sequence[float],
        min_step: float,
        max_step: float,
        norm: Sequence[float],
        norm_width: int,
        epsilon: float,
        state_offset: int,
    ) -> None: ...

class Program:
    def __init__(self, kernel_set: str, num_threads: int, cache_format: CacheFormat, /) -> None: ...
    def pack(
        self,
        parts: Sequence[Part],
        bias: NDArray[Any],
        input_sizes: NDArray[Any],
        format: Format,
        is_gated: bool,
        /,
    ) -> Matrix: ...
    def embed(self, ids: Input, table: Matrix, offset: int, residual: Value | None, /) -> Value: ...
    def embed_mapped(self, table: Part, /) -> Value: ...
    def rope_angles(
        self, frequencies: Sequence[float], magnitude: float, axes: Sequence[int], /
    ) -> Value: ...
    def scale(self, input: Value, factor: float, residual: Value | None, /) -> Value: ...
    def multiply(
        self, input: Value, factors: Value, activation: Activation, residual: Value | None, /
    ) -> Value: ...
    def slice(self, input: Value, start: int, stop: int, /) -> Value: ...
    def concat(self, left: Value, right: Value, /) -> Value: ...
    def normalize(
        self,
        input: Value,
        weight: Sequence[float],
        bias: Sequence[float],
        epsilon: float,
        subtracts_mean: bool,
        /,
    ) -> Value: ...
    def matmul(
        self, input: Value, matrix: Matrix, activation: Activation, residual: Value | None, /
    ) -> Value: ...
    def matmul_heads(
        self, input: Value, matrices: Sequence[Matrix], num_passed: int, /
    ) -> Value: ...
    def paged_attention(
        self, qkv: Value, angles: Value | None, layer: AttentionLayer, /
    ) -> Value: ...
    def mix_experts(
        self, input: Value, logits: Value, layer: ExpertsLayer, residual: Value | None, /
    ) -> Value: ...
    def select(self, input: Value, starts: Sequence[int], stops: Sequence[int], /) -> Value: ...
    def scan(self, projected: Value, steps: Value, layer: ScanLayer, /) -> Value: ...
    def gated_convolution(self, projected: Value, layer: ConvLayer, /) -> Value: ...
    def insert_features(self, input: Value, start: int, is_added: bool, /) -> Value: ...
    def clamp(self, input: Value, lowest: float, highest: float, /) -> Value: ...
    def sampled_rows(self, input: Value, /) -> Value: ...
    def logits(self, input: Value, head: Matrix, soft_cap: float, /) -> int: ...
    def input_rows(self, index: int, width: int, /) -> Value: ...
    def self_attend(
        self, qkv: Value, angles: Value | None, layer: SelfAttentionLayer, /
    ) -> Value: ...
    def attend_long(self, qkv: Value, angles: Value | None, layer: AttentionLayer, /) -> Value: ...
    def pool(self, input: Value, modes: Sequence[Pooling], /) -> Value: ...
    def output_rows(self, input: Value, /) -> int: ...
    def encode(
        self, graph: int, /, *arrays: NDArray[Any] | Sequence[NDArray[Any]]
    ) -> NDArray[Any]: ...
    @property
    def page_bytes(self) -> int: ...
    def page(self, page: int, /) -> NDArray[Any]: ...
    def allocate_cache(self, num_pages: int, num_slots: int, max_tokens: int, /) -> None: ...
    def save_hidden(self, input: Value, is_draft: bool, /) -> Value: ...
    def load_hidden(self, width: int, /) -> Value: ...
    def use_hidden_rows(self, rows: NDArray[Any], /) -> None: ...
    def use_adapters(self, adapters: Sequence[Adapter | None], /) -> None: ...
    def run(self, graph: int, /, *arguments: NDArray[Any] | BatchSampler) -> None: ...

class BatchSampler:
    def __init__(
        self, kernel_set: str, num_threads: int, vocab_size: int, num_slots: int, /
    ) -> None: ...
    def reset_slot(self, slot: int, /, *arrays: NDArray[Any]) -> None: ...
    def run(self, logits: NDArray[Any], /, *arrays: NDArray[Any]) -> None: ...
