"""The operations that a backend provides for the decoder."""

from typing import Protocol, TypeVar

from tokenmill.models.spec import Activation, Attention, Rope
from tokenmill.models.weights import Experts, Matrix, Norm

# A backend's handle on a [rows, width] activation, with one row per token of the step.
Rows = TypeVar("Rows")


class Ops(Protocol[Rows]):
    """No op may let one row's result depend on how many rows there are, or on their order."""

    def embed_tokens(self, table: Matrix) -> Rows: ...

    def add_positions(self, rows: Rows, table: Matrix, offset: int) -> Rows:
        """Adds the table's row at each token's position plus `offset`."""

    def rope_angles(self, rope: Rope) -> Rows:
        """The cosines, then the sines, of each token's position times the frequencies."""

    def scale(self, rows: Rows, factor: float, residual: Rows | None = None) -> Rows:
        """rows * factor + residual."""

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
        attention: Attention,
        head_norms: tuple[Norm, Norm] | None,
    ) -> Rows:
        """Normalizes and rotates queries and keys, caches keys and values, and attends causally.

        Consumes `qkv`. Each call in a pass has its own layer of the cache.
        """

    def mix_experts(
        self, rows: Rows, logits: Rows, experts: Experts, activation: Activation, residual: Rows
    ) -> Rows:
        """Adds to `residual` each row's chosen experts, weighted, in the order of their choice.

        `logits` are the router's.
        """

    def picked_rows(self, rows: Rows) -> Rows:
        """One row for each of the step's picks."""

    def sample(self, rows: Rows, head: Matrix, soft_cap: float | None) -> None:
        """Computes the picked rows' logits and makes the picks. Ends the pass."""
