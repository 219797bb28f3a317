"""What the files of models with recurrent layers have in common."""

import math
import re

import numpy as np

from tokenmill.checkpoints.gguf.architectures.base import Config, Names, changed, list_per_layer
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.tensors import Entry, Shape, Tensor, to_float32

_SCAN_MODULES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def scan_names(module: str, **others: str) -> dict[str, str]:
    return {stored: f"{module}.{own}" for stored, own in (_SCAN_MODULES | others).items()}


def scan_sizes(metadata: Metadata, *keys: str) -> Config:
    """`keys` name the heads, key heads, key size, value size and taps."""
    heads, groups, key_size, width, taps = (
        metadata.get(f"ssm.{key}", int)
        for key in ("time_step_rank", "group_count", "state_size", "inner_size", "conv_kernel")
    )
    return dict(zip(keys, (heads, groups, key_size, width // max(heads, 1), taps), strict=True))


def layers(metadata: Metadata, names: Names) -> range:
    """Less those that only draft tokens. A damaged count can be vast."""
    count = metadata.get("block_count", int) - metadata.get("nextn_predict_layers", int, 0)
    return range(min(count, len(names)))


def attention_layers(metadata: Metadata, names: Names, other: str) -> Config:
    """A list of counts has zeros for the layers that have no such part."""
    attends = [f"blk.{i}.attn_q.weight" in names for i in layers(metadata, names)]
    return {
        "num_hidden_layers": len(attends),
        "num_nextn_predict_layers": metadata.get("nextn_predict_layers", int, 0),
        "layer_types": ["full_attention" if own else other for own in attends],
        "num_key_value_heads": largest(metadata, "attention.head_count_kv"),
        "intermediate_size": largest(metadata, "feed_forward_length") or None,
    }


def largest(metadata: Metadata, key: str) -> int:
    return max(list_per_layer(metadata, key), default=0) if key in metadata.values else 0


def has_tensor(names: Names, ending: str) -> bool:
    return any(name.endswith(f".{ending}") for name in names)


def restore_recurrent(name: str, entry: Entry, config: Config) -> Entry:
    """The converter squeezes or widens these shapes, and stores -exp(A_log)."""
    if re.search(r"\.conv(1d)?\.weight$", name) and len(entry.shape) == 2:
        return reshaped(entry, (entry.shape[0], 1, entry.shape[1]))
    if re.search(r"\.(A_log|D|norm\.weight)$", name):
        entry = reshaped(entry, (math.prod(entry.shape),))
    return changed(entry, _log_of_negated) if name.endswith(".A_log") else entry


def reshaped(entry: Entry, shape: Shape) -> Entry:
    return changed(
        entry, lambda stored: to_float32(stored).reshape(shape), shape=shape, dtype_name="float32"
    )


def _log_of_negated(values: Tensor) -> Tensor:
    with np.errstate(all="ignore"):  # a damaged value reaches the logits, and is reported there
        return np.asarray(np.log(-values))
