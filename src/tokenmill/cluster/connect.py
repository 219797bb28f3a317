"""Assembles a model whose tokens come from replicas."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.cluster.resources import ReplicaResources
from tokenmill.cluster.session import connected, require_ray
from tokenmill.cluster.source import Cluster
from tokenmill.core.config import ModelConfig
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.pipeline.builder import PipelineBuilder
from tokenmill.pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from tokenmill.cluster.replica import Load

Vet = Callable[[Checkpoint], object]


def connect_replicas(
    config: ModelConfig, budget: MemoryBudget | None, load: "Load", vet: Vet
) -> tuple[Pipeline, str]:
    """The model, and what runs it. Each replica calls `load`."""
    require_ray()
    is_private = config.ray_address is None
    resources = (
        ReplicaResources.on_this_machine(config)
        if is_private
        else ReplicaResources.on_cluster(config)
    )
    # Replicas on this machine share one download.
    checkpoint = locate(config, vet) if is_private else locate_without_weights(config, vet)
    vet(checkpoint)
    # The budget is of this machine's memory. It must hold the most replicas that there can be.
    budget, (_, num_replicas) = budget if is_private else None, config.replica_range
    own_budget = budget and _divide(budget, num_replicas)
    if budget and own_budget and checkpoint.can_list_tensors():  # a guess, until they have loaded
        budget.reserve(num_replicas * min(_count_file_bytes(checkpoint), own_budget.share_bytes))
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(connected(config.ray_address, config.cluster_timeout))
        from tokenmill.cluster.launch import launch  # Ray, once its environment is set
        from tokenmill.cluster.replica import ReplicaConfig

        cluster = launch(
            ReplicaConfig(load, pin(config, checkpoint), own_budget), resources, cleanup
        )
        if budget:
            budget.reserve(num_replicas * max(r.identity.memory_bytes for r in cluster.replicas))
        assembled = assemble(config, checkpoint, cluster)
        cluster.cleanup.push(cleanup.pop_all())
    return assembled


def locate_without_weights(config: ModelConfig, vet: Vet) -> Checkpoint:
    return locate(replace(config, load_format="dummy"), vet)


def pin(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Settings that mean the same files in another folder, and after a branch has moved."""
    return replace(
        config,
        model=_absolute(config.model),
        revision=checkpoint.commit,
        tokenizer=config.tokenizer and _absolute(config.tokenizer),
        mmproj=config.mmproj and _absolute(config.mmproj),
        download_dir=config.download_dir and str(Path(config.download_dir).expanduser().absolute()),
    )


def assemble(config: ModelConfig, checkpoint: Checkpoint, cluster: Cluster) -> tuple[Pipeline, str]:
    identities = [replica.identity for replica in cluster.replicas]
    text = PipelineBuilder.load(config, checkpoint, identities[0].vocab_size)
    cluster.open(identities, text.tokenizer)
    kinds = " ".join(dict.fromkeys(identity.summary for identity in identities))
    tower = text.find_tower(checkpoint) if identities[0].reads_images else None
    return text.join(cluster, tower=tower), f"Replicas: {len(identities)}. {kinds}"


def _divide(budget: MemoryBudget, num_replicas: int) -> MemoryBudget:
    """A replica cannot wait for memory, so it reserves nothing, and tells us what it took."""
    return MemoryBudget(
        budget.budget_bytes // num_replicas,
        budget.share_bytes // num_replicas,
        lambda memory_bytes, gpu_share=0.0: None,
        budget.context_share,
    )


def _count_file_bytes(checkpoint: Checkpoint) -> int:
    return sum((checkpoint.folder / name).stat().st_size for name in checkpoint.list_shards())


def _absolute(name: str) -> str:
    """Leaves a hub id as it is. A folder may be followed by the tag of a GGUF file."""
    place, colon, tag = name.rpartition(":") if ":" in name else (name, "", "")
    path = Path(place).expanduser()
    return f"{path.absolute()}{colon}{tag}" if path.exists() else name
