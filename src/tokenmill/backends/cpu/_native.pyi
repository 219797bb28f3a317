import enum
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

PAGE_TOKENS: int

def usable_kernel_sets() -> list[str]: ...
def measure_read_bandwidth(kernel_set: str, num_threads: int, num_bytes: int, /) -> float: ...

class Format(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    int4 = 4

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    relu = 3

class Value: ...

class Matrix:
    @property
    def num_bytes(self) -> int: ...

class Program:
    def __init__(self, kernel_set: str, num_threads: int, cache_format: Format, /) -> None: ...
    def pack(
        self,
        parts: Sequence[NDArray[Any]],
        source_format: Format,
        bias: NDArray[Any],
        input_sizes: NDArray[Any],
        format: Format,
        is_gated: bool,
        /,
    ) -> Matrix: ...
    def embed_tokens(self, table: Matrix, /) -> Value: ...
    def add_positions(self, input: Value, table: Matrix, /) -> Value: ...
    def rope_angles(self, frequencies: Sequence[float], /) -> Value: ...
    def norm(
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
    def attention(
        self,
        qkv: Value,
        angles: Value | None,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        scale: float,
        /,
    ) -> Value: ...
    def picked_rows(self, input: Value, /) -> Value: ...
    def sample(self, input: Value, head: Matrix, /) -> None: ...
    @property
    def page_bytes(self) -> int: ...
    def allocate_cache(self, num_pages: int, /) -> None: ...
    def run(self, *arrays: NDArray[Any]) -> None: ...
