"""The operations that a backend provides for the decoder."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from tokenmill.models.spec import Activation
from tokenmill.models.weights import Matrix, Norm

# A backend's handle on a [rows, width] activation, with one row per token of the step.
Rows = TypeVar("Rows")


class Ops(Protocol[Rows]):
    """No op may let one row's result depend on how many rows there are, or on their order."""

    def embed_tokens(self, table: Matrix) -> Rows: ...

    def add_positions(self, rows: Rows, table: Matrix) -> Rows:
        """Adds the table's row for each token's position."""

    def rope_angles(self, frequencies: Sequence[float]) -> Rows:
        """The cosines, then the sines, of each token's position times the frequencies."""

    def norm(self, rows: Rows, norm: Norm) -> Rows: ...

    def matmul(
        self,
        rows: Rows,
        matrix: Matrix,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        """activation(rows @ matrix.T + bias) + residual. A gated matrix activates its gates."""

    def attention(
        self,
        qkv: Rows,
        angles: Rows | None,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        scale: float,
    ) -> Rows:
        """Rotates queries and keys, caches keys and values, and attends causally.

        Consumes `qkv`. Each call in a pass has its own layer of the cache.
        """

    def picked_rows(self, rows: Rows) -> Rows:
        """One row for each of the step's picks."""

    def sample(self, rows: Rows, head: Matrix) -> None:
        """Computes the picked rows' logits and makes the picks. Ends the pass."""
