"""Lays --hf-overrides over a config.json."""

from collections.abc import Mapping
from typing import Any

_ROPE_KEYS = frozenset({"rope_scaling", "rope_parameters", "rope_theta"})
_OUTSIDE_SCALING = ("rope_theta", "partial_rotary_factor")


def override_config(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, a nested config such as `text_config` is updated. Any other value is replaced."""
    changed = dict(config)
    if _ROPE_KEYS & overrides.keys():
        changed = _unpack_rope(changed)
    if "rope_parameters" in overrides:
        changed.pop("rope_scaling", None)  # which would win
    for key, value in overrides.items():
        old = changed.get(key)
        is_nested = key.endswith("_config") and isinstance(old, dict) and isinstance(value, Mapping)
        changed[key] = override_config(changed[key], value) if is_nested else value
    return changed


def _unpack_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Into the older spelling, in which the base and the scaling can each be replaced alone."""
    rope = config.pop("rope_parameters", None)
    if not isinstance(rope, dict):
        return config
    if isinstance(local := rope.get("sliding_attention"), dict):  # Gemma 3's two sets
        config["rope_local_base_freq"] = local.get("rope_theta")
        rope = rope.get("full_attention") or {}
    config |= {key: rope[key] for key in _OUTSIDE_SCALING if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in _OUTSIDE_SCALING}
    return config | {"rope_scaling": config.get("rope_scaling") or scaling}
