"""Reads values in vLLM's forms. A ValueError completes a sentence that starts with the flag."""

import json
import re
from collections.abc import Mapping
from typing import Any

Values = dict[str, Any]
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# They choose a reader for the checkpoint's files, and every reader gives the same weights.
# They can only describe a checkpoint, which says so itself. `fp8` may also ask for quantizing.
_STORED_METHODS = (
    *("gguf", "awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors"),
    *("modelopt", "modelopt_fp4", "mxfp4"),
)
_LOADERS = (
    "bin", "fastsafetensors", "gguf", "hf", "instanttensor", "mistral", "npcache", "pt",
    "runai_streamer",
)  # fmt: skip


def count(value: Any) -> Any:
    """8k is 8,000 and 8K is 8,192. What is no text is left for its setting to check."""
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"(-?\d{1,18})(?:\.(\d{1,18})(?=\D))?([kmgtKMGT]?)", value.strip())
    if not found:
        raise ValueError(f"takes a whole number, such as 8192, 8k or 8K, not {value!r:.80}")
    whole, decimals, unit = found.groups("")
    return int(whole + decimals) * _UNITS[unit] // 10 ** len(decimals)


def parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"takes JSON: {error}") from None


def json_object(value: Any) -> Mapping[str, Any]:
    if not isinstance(parsed := parse_json(value), Mapping):
        raise ValueError("takes a JSON object, or a dict in Python")
    return parsed


def context_length(value: Any) -> Values:
    length = -1 if value == "auto" else count(value)
    return {"max_model_len": None if length == -1 else length}


def served_names(value: Any) -> Values:
    if not isinstance(value, list | tuple) or not value:
        return {"served_model_name": value}
    first, *others = value
    return {"served_model_name": first} | ({"alias": others} if others else {})


def origins(value: Any) -> Values:
    items = value if isinstance(value, list | tuple) else [value]
    lists = [parse_json(item) if str(item).startswith("[") else [item] for item in items]
    return {"allowed_origins": [origin for listed in lists for origin in listed]}


def lora_modules(value: Any) -> Values:
    def to_text(item: Any) -> Any:
        item = parse_json(item) if str(item).lstrip().startswith("{") else item
        if isinstance(item, Mapping) and not {"name", "path"} <= item.keys():
            raise ValueError('takes NAME=PATH, or JSON with a "name" and a "path"')
        return f"{item['name']}={item['path']}" if isinstance(item, Mapping) else item

    items = value if isinstance(value, list | tuple) else [value]
    return {"lora_modules": tuple(to_text(item) for item in items if item != "")}


def image_limit(value: Any) -> Values:
    limit = json_object(value).get("image")
    limit = count(limit.get("count") if isinstance(limit, Mapping) else limit)
    if limit is None:
        return {}
    return {"language_model_only": True} if limit == 0 else {"max_images": limit}


def load_format(value: Any) -> Values:
    return {"load_format": "auto" if value in _LOADERS else value}


def quantization(value: Any) -> Values:
    if value == "None" or value in _STORED_METHODS:
        return {"quantization": "none"}
    if value not in ("none", "int8", "int4"):
        raise ValueError(
            f"must be one of none, int8, int4, not {value!r:.80}. Those quantize an original. "
            "A checkpoint that is quantized already, in FP8 for one, needs no flag"
        )
    return {"quantization": value}


def kv_cache_dtype(value: Any) -> Values:
    has_8_bits = str(value).partition("_")[0] in ("fp8", "int8")
    if not has_8_bits and value != "auto":
        raise ValueError(f"must be auto, which follows --dtype, or int8, not {value!r:.80}")
    return {"kv_cache_dtype": "int8" if has_8_bits else "auto"}


def task(value: Any) -> Values:
    converts = {"embed": "embed", "embedding": "embed", "classify": "classify", "score": "classify"}
    if value not in ("auto", "generate", "pooling", *converts):
        raise ValueError("takes auto, generate, pooling, embed, classify or score")
    return {"convert": converts[value]} if value in converts else {}


def hf_token(value: Any) -> Values:
    """True asks for the token that is stored, which is the default."""
    return {} if str(value).lower() == "true" else {"hf_token": value}


def replicas(value: Any) -> Values:
    return {} if (number := count(value)) == 1 else {"replicas": number}


def drain_timeout(value: Any) -> Values:
    """vLLM's 0 ends running replies at once. Ours must be above 0."""
    return {"drain_timeout": count(value) or 0.001}
