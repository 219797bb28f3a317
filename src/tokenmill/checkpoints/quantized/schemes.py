"""What a checkpoint's configuration says of its quantization, and what of that is refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tokenmill.checkpoints.blocks.grouped_types import Codes, GroupedType
from tokenmill.core.errors import LoadError

# Older checkpoints have one of these files in place of config.json's quantization_config.
MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"

_GROUP_SIZES = range(32, 2**20, 32)
_FP8_BY_ROW = GroupedType("fp8", None, "float32")
_MXFP4, _NVFP4 = GroupedType("mxfp4", 32, "e8m0"), GroupedType("nvfp4", 16, "e4m3")
_MODELOPT_TYPES = {
    "nvfp4": _NVFP4,
    "w4a16_nvfp4": _NVFP4,
    "fp8": _FP8_BY_ROW,
    "fp8_per_channel_per_token": _FP8_BY_ROW,
    "fp8_pb_wo": replace(_FP8_BY_ROW, group_size=128),
}
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)


@dataclass(frozen=True)
class Scheme:
    method: str
    # A module's tensors have the last word. These two tell what to expect where they are absent.
    usual_type: GroupedType
    skipped: tuple[str, ...] = ()  # shell patterns of modules' names
    block_shape: tuple[int, int] | None = None  # of the weights that share a scale
    has_lowered_zeros: bool = False  # GPTQ's first format stores each zero point less one

    @property
    def group_size(self) -> int | None:
        return self.usual_type.group_size


@dataclass(frozen=True)
class _Settings:
    values: Mapping[str, Any]
    method: str

    def choose(self, key: str, allowed: Any, default: Any = None) -> Any:
        """`allowed` has its text in lower case."""
        value = default if self.values.get(key) is None else self.values[key]
        value = value.lower() if isinstance(value, str) else value
        if isinstance(value, list | dict) or value not in allowed:
            self.refuse(key, ", ".join(map(str, allowed)))
        return value

    def group_size(self, default: int | None) -> int | None:
        value = self.values.get("group_size", default)
        if value not in (None, -1) and not (type(value) is int and value in _GROUP_SIZES):
            self.refuse("group_size", "a multiple of 32, or -1")
        return None if value == -1 else value

    def block_shape(self, key: str) -> tuple[int, int] | None:
        match self.values.get(key):
            case None:
                return None
            case [int(height), int(width)] if height > 0 and width in _GROUP_SIZES:
                return height, width
        return self.refuse(key, "a height, and a width that is a multiple of 32")

    def section(self, key: str) -> "_Settings":
        if not isinstance(value := self.values.get(key) or {}, dict):
            self.refuse(key, "an object")
        return replace(self, values=value)

    def sections(self, key: str) -> list["_Settings"]:
        return [self.section(key).section(name) for name in self.section(key).values]

    def names(self, *keys: str) -> list[str]:
        lists = (self.values.get(key) for key in keys)
        return [str(name) for names in lists if isinstance(names, list) for name in names]

    def refuse_any(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key):
                self.refuse(key, "none")

    def refuse(self, key: str, supported: str) -> NoReturn:
        raise LoadError(
            f"This checkpoint is quantized{self.method and f' by {self.method}'} with {key} = "
            f"{self.values.get(key)!r:.80}. Tokenmill supports: {supported}. Use another "
            "quantization of the model, or the original with --quantization int8 or int4."
        )


def read_scheme(
    config: Mapping[str, Any], read_json: Callable[[str], Mapping[str, Any]]
) -> Scheme | None:
    """Needs no weights. Raises LoadError for a quantization that cannot be run."""
    whole = _Settings(config, "")
    whole.refuse_any("quantization_bit")
    settings = whole.section("quantization_config")
    if not settings.values:
        settings = whole.section("text_config").section("quantization_config")
    if not settings.values and (older := read_json(MODELOPT_FILE)):
        return _read_modelopt(_Settings(older, "modelopt").section("quantization"))
    if not settings.values and (older := read_json(GPTQ_FILE)):
        settings = _Settings({"quant_method": "gptq", **older}, "")
    if not settings.values:
        return None
    implied = "modelopt" if "quant_algo" in settings.values else None
    method = settings.choose("quant_method", _READERS, implied)
    return _READERS[method](replace(settings, method=method))


def _read_fp8(settings: _Settings) -> Scheme:
    settings.choose("fmt", ("e4m3",), "e4m3")
    block = settings.block_shape("weight_block_size")
    skipped = _containing(settings.names("ignored_layers", "modules_to_not_convert"))
    return Scheme(
        "fp8", replace(_FP8_BY_ROW, group_size=block[1] if block else None), skipped, block
    )


def _read_mxfp4(settings: _Settings) -> Scheme:
    return Scheme("mxfp4", _MXFP4)


def _read_awq(settings: _Settings) -> Scheme:
    settings.choose("bits", (4,), 4)
    for key in ("version", "format", "checkpoint_format"):
        settings.choose(key, ("gemm",), "gemm")
    settings.choose("zero_point", (True,), True)
    kind = GroupedType("int4", settings.group_size(128), "float16", has_zeros=True)
    return Scheme("awq", kind, _containing(settings.names("modules_to_not_convert")))


def _read_gptq(settings: _Settings) -> Scheme:
    def read_type(own: _Settings) -> GroupedType:
        codes: Codes = "int4" if own.choose("bits", (4, 8)) == 4 else "int8"
        flags = not own.values.get("sym", True), bool(own.values.get("desc_act"))
        return GroupedType(codes, own.group_size(128), "float16", *flags)

    settings.refuse_any("is_marlin_format", "adapter")
    settings.choose("pack_dtype", ("int32",), "int32")
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    is_first_format = settings.choose(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    for overrides in settings.sections("dynamic"):
        read_type(replace(settings, values={**settings.values, **overrides.values}))
    patterns = settings.section("dynamic").values
    skipped = tuple(
        _as_shell_pattern(pattern[2:]) for pattern in patterns if pattern.startswith("-:")
    )
    return Scheme("gptq", read_type(settings), skipped, has_lowered_zeros=is_first_format)


def _read_modelopt(settings: _Settings) -> Scheme:
    algorithms = [settings.choose("quant_algo", (*_MODELOPT_TYPES, "mixed_precision"))]
    if algorithms == ["mixed_precision"]:
        layers = settings.sections("quantized_layers") or [settings]
        algorithms = [layer.choose("quant_algo", _MODELOPT_TYPES) for layer in layers]
    kind = _MODELOPT_TYPES[max(dict.fromkeys(algorithms), key=algorithms.count)]
    if kind is _NVFP4:
        settings.choose("group_size", (16,), 16)
    skipped = tuple(settings.names("exclude_modules", "ignore"))
    return Scheme("modelopt", kind, skipped, (128, 128) if "fp8_pb_wo" in algorithms else None)


def _read_compressed(settings: _Settings) -> Scheme:
    settings.refuse_any("transform_config", "sparsity_config")
    groups = [group for group in settings.sections("config_groups") if group.values.get("weights")]
    if not groups:  # only activations or the KV cache are quantized, and here they stay wide
        return Scheme("compressed-tensors", _FP8_BY_ROW, skipped=("*",))
    for own in (settings, *groups):
        own.choose("format", _COMPRESSED_FORMATS, "mixed-precision")
    weights = [group.section("weights") for group in groups]
    blocks = {own.block_shape("block_structure") for own in weights} - {None}
    if len(blocks) > 1:
        settings.refuse("config_groups", "one block_structure")
    kinds = [_read_compressed_type(own) for own in weights]
    names = settings.names("ignore")
    skipped = tuple(_as_shell_pattern(n[3:]) if n.startswith("re:") else n for n in names)
    return Scheme("compressed-tensors", kinds[0], skipped, next(iter(blocks), None))


def _read_compressed_type(weights: _Settings) -> GroupedType:
    strategies = ("tensor", "channel", "group", "tensor_group", "block")
    weights.choose("strategy", strategies, "channel")
    num_bits = weights.choose("num_bits", (4, 8), 8)
    is_float = weights.choose("type", ("int", "float"), "int") == "float"
    if is_float and num_bits == 4:
        return _NVFP4 if weights.choose("group_size", (16, 32)) == 16 else _MXFP4
    block = weights.block_shape("block_structure")
    return GroupedType(
        "fp8" if is_float else "int4" if num_bits == 4 else "int8",
        block[1] if block else weights.group_size(None),
        "bfloat16",
        has_zeros=not weights.values.get("symmetric", True),
        is_reordered=weights.values.get("actorder") in ("group", True),
    )


def _containing(names: list[str]) -> tuple[str, ...]:
    return tuple(f"*{name}*" for name in names)


def _as_shell_pattern(regex: str) -> str:
    """Near enough for an estimate, and unlike a stranger's regex it cannot take long to match."""
    pattern = regex.removeprefix("^").replace(".*", "*").replace("\\.", ".")
    return pattern[:-1] if pattern.endswith("$") else f"{pattern}*"


_READERS: Mapping[str, Callable[[_Settings], Scheme]] = {
    "fp8": _read_fp8,
    "mxfp4": _read_mxfp4,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "modelopt": _read_modelopt,
    "compressed-tensors": _read_compressed,
}
