"""One file per family, each turning a config.json into a `DecoderSpec`."""

from collections.abc import Mapping
from typing import Any

from tokenmill.errors import LoadError
from tokenmill.models.families import gpt2, llama
from tokenmill.models.options import Options
from tokenmill.models.spec import DecoderSpec

# By `model_type`.
_FAMILIES = {
    "gpt2": gpt2.describe,
    "llama": llama.describe,
}


def describe(config: Mapping[str, Any]) -> DecoderSpec:
    options = Options(config)
    describe_family = options.choice("model_type", _FAMILIES)
    if "quantization_config" in options:
        raise LoadError(
            "This checkpoint is already quantized (config.json has quantization_config). "
            "Use the original one, with --quantization int8 or int4."
        )
    return describe_family(options)
