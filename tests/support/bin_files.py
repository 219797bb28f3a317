"""Rewrites a checkpoint in torch's format, which transformers no longer saves."""

import shutil

import safetensors.torch
import torch

from tests.support.vocabularies import write_files


def save_as_bin(source, folder, num_shards=1, **options):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = safetensors.torch.load((source / "model.safetensors").read_bytes())
    if num_shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", **options)
        return folder
    shard_of = {key: f"pytorch_model-{i % num_shards}.bin" for i, key in enumerate(tensors)}
    for shard in set(shard_of.values()):
        torch.save({k: t for k, t in tensors.items() if shard_of[k] == shard}, folder / shard)
    return write_files(folder, {"pytorch_model.bin.index.json": {"weight_map": shard_of}})
