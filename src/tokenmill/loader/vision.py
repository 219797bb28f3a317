"""Joins a checkpoint's vision tower, if it has one, to its language model."""

from tokenmill.checkpoints.tensors import RandomTensors, Tensors
from tokenmill.models.graph import Model, ModelSpec
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.vision.tower import Tower


def bind_with_tower(
    spec: ModelSpec, tower: Tower | None, tensors: Tensors
) -> tuple[Model, Tower | None]:
    """Also returns the tower if it is used. A checkpoint may have been saved without it."""
    is_dummy = isinstance(tensors, RandomTensors)
    if tower and isinstance(spec, Decoder) and (is_dummy or tower.is_stored_in(tensors)):
        return tower.bind(spec, tensors), tower
    return spec.bind(tensors), None
