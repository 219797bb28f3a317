"""What one replica asks of Ray."""

from dataclasses import dataclass
from typing import Self

from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import format_bytes, usable_cores


@dataclass(frozen=True)
class ReplicaResources:
    num_threads: int
    num_cpus: int
    num_gpus: int
    memory_bytes: int | None

    @classmethod
    def on_cluster(cls, config: ModelConfig) -> Self:
        """Nothing is known here of the nodes' cores, so the default is one."""
        num_threads = config.threads or 1
        return cls(num_threads, num_threads, _num_gpus(config), config.min_memory_bytes)

    @classmethod
    def on_this_machine(cls, config: ModelConfig) -> Self:
        """Ray counts no cores here: several models share them, as they do without replicas."""
        num_cores, (_, num_replicas) = usable_cores(), config.replica_range
        num_threads = config.threads or max(num_cores // num_replicas, 1)
        if num_replicas * num_threads > num_cores:
            raise LoadError(
                f"{num_replicas} replicas need {num_replicas * num_threads} cores, and this "
                f"machine has {num_cores}. Ask for fewer replicas or --threads, or join a larger "
                "cluster with --ray-address."
            )
        return cls(num_threads, 0, _num_gpus(config), config.min_memory_bytes)

    @property
    def bundle(self) -> dict[str, float]:
        """In Ray's terms. It is never empty, which Ray would refuse."""
        return {"CPU": self.num_cpus, "GPU": self.num_gpus, "memory": self.memory_bytes or 1}

    def __str__(self) -> str:
        memory = f", memory: {format_bytes(self.memory_bytes)}" if self.memory_bytes else ""
        return f"cores: {self.num_threads}, GPUs: {self.num_gpus}{memory}"


def _num_gpus(config: ModelConfig) -> int:
    return max(config.min_gpus, config.tensor_parallel_size if config.device == "cuda" else 0)
