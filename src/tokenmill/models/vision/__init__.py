"""One file per kind of vision tower, each saying how a picture becomes tokens and their rows."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.core.errors import UnsupportedModelError
from tokenmill.models.options import Options
from tokenmill.models.vision import gemma4, pixtral, qwen, siglip
from tokenmill.models.vision.tower import Tower

# By `model_type`. Each takes config.json, and the settings of the image processor.
TOWERS: Mapping[str, Callable[[Options, Options], Tower]] = {
    "gemma3": siglip.Gemma3Tower,
    "gemma4": gemma4.Gemma4Tower,
    "idefics3": siglip.Idefics3Tower,
    "mistral3": pixtral.PixtralTower,
    "qwen3_5": qwen.Qwen35Tower,
    "qwen3_5_moe": qwen.Qwen35Tower,
    "qwen3_vl": qwen.QwenTower,
    "qwen3_vl_moe": qwen.QwenTower,
    "smolvlm": siglip.Idefics3Tower,
}


def describe_tower(config: Mapping[str, Any], processor: Mapping[str, Any]) -> Tower | None:
    options = Options(config)
    if "vision_config" not in options or config.get("model_type") not in TOWERS:
        return None
    if not processor:
        raise UnsupportedModelError("It lacks preprocessor_config.json. Save that beside it.")
    return TOWERS[config["model_type"]](
        options, Options(processor, origin="preprocessor_config.json")
    )
