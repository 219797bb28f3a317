"""What layers keep between steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSpec:
    """Keys and values for each token, in pages."""

    num_kv_heads: int
    head_size: int
    window: int | None = None  # a query reads only this many tokens, ending with its own
    values_are_keys: bool = False  # each is the start of its key, and takes no room

    @property
    def values_per_token(self) -> int:
        return (1 if self.values_are_keys else 2) * self.num_kv_heads * self.head_size


@dataclass(frozen=True)
class KvCache:
    """One layer's."""

    name: str
    spec: CacheSpec
