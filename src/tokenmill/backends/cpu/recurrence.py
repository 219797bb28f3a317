"""The recurrent layers, as the native program takes them."""

import numpy as np

from tokenmill.backends.cpu import _native
from tokenmill.checkpoints.tensors import Tensors
from tokenmill.models.recurrence import ConvConfig, ConvWeights, ScanConfig, ScanWeights


def conv_layer(
    config: ConvConfig, weights: ConvWeights, tensors: Tensors, state_offset: int
) -> _native.ConvLayer:
    return _native.ConvLayer(
        num_channels=config.num_channels,
        taps=weights.taps.read(tensors).T.ravel().tolist(),
        bias=weights.bias.read(tensors).tolist() if weights.bias else [],
        state_offset=state_offset,
    )


def scan_layer(
    config: ScanConfig, weights: ScanWeights, tensors: Tensors, state_offset: int
) -> _native.ScanLayer:
    query_start, key_start, value_start = config.channel_starts
    return _native.ScanLayer(
        conv=conv_layer(config.conv, weights.conv, tensors, state_offset),
        is_delta=config.rule == "delta",
        key_size=config.key_size,
        value_size=config.value_size,
        query_start=query_start,
        key_start=key_start,
        value_start=value_start,
        key_heads=config.key_heads,
        rates=np.exp(weights.log_rates.read(tensors)).tolist(),
        step_bias=weights.step_bias.read(tensors).tolist(),
        skip=weights.skip.read(tensors).tolist() if weights.skip else [0] * config.num_heads,
        min_step=config.step_limits[0],
        max_step=config.step_limits[1],
        norm=np.resize(weights.norm.read(tensors), config.value_width).tolist(),
        norm_width=config.norm_width,
        epsilon=config.epsilon,
        state_offset=state_offset + config.conv.state_values,
    )
