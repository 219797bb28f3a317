"""Decides whether transformers can run a checkpoint, and has it load one."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.folder import missing_extra
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.settings import flag

_ENGINE_SETTINGS = (
    *("quantization", "kernels", "kv_cache_memory", "max_num_batched_tokens"),
    *("tensor_parallel_size", "gpu_memory_utilization", "hf_overrides", "pooler_config"),
    *("enable_lora", "lora_modules", "prefix_cache_dir", "kv_cache_dtype"),
)
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_sequence_length", "model_max_length"),
)


def vet(config: ModelConfig, checkpoint: Checkpoint, reason: str) -> None:
    """`reason` says why the decoder does not run it."""
    options = checkpoint.read_config()
    if checkpoint.find("config.json") is None:
        raise LoadError(f"{reason} Or use the checkpoint that this file was converted from.")
    if checkpoint.read_quantization():
        raise LoadError(f"{reason} It is also quantized already; use the original checkpoint.")
    try:
        import torch  # transformers starts without it
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    except ImportError as error:
        cure = missing_extra("Running it through transformers instead", "transformers")
        raise LoadError(f"{reason} {cure}") from error
    has_code = "AutoModelForCausalLM" in (options.get("auto_map") or {})
    classes = options.get("architectures") or _GENERATING_CLASSES
    is_known = (
        str(options.get("model_type")) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and not options.get("is_encoder_decoder")
        and any(str(name).endswith(_GENERATING_CLASSES) for name in classes)
    )
    if not is_known and not has_code:
        raise LoadError(f"{reason} Nor does transformers know it as a causal language model.")
    if not is_known and not config.trust_remote_code:
        raise LoadError(
            f"{reason} It brings its own code, which transformers can run: read that code, and "
            "then add --trust-remote-code."
        )
    refuse_settings(config)
    if config.device == "cuda" and not torch.cuda.is_available():
        raise LoadError("--device is cuda, but torch finds no GPU. Use --device cpu.")


def refuse_settings(config: ModelConfig, others: Iterable[str] = ()) -> None:
    defaults = {setting.name: setting.default for setting in fields(config)}
    for name in (*_ENGINE_SETTINGS, *others):
        if getattr(config, name) != defaults[name]:
            raise LoadError(
                f"{flag(name)} does not apply to this model, which runs through transformers. "
                "Leave it out."
            )


def outline_model(config: ModelConfig, checkpoint: Checkpoint) -> Any:
    """With shapes and types, but no values."""
    import torch

    with torch.device("meta"):
        return _make_random_model(config, checkpoint)


def load_model(config: ModelConfig, checkpoint: Checkpoint) -> Any:
    make = _make_random_model if config.load_format == "dummy" else _read_model
    model = make(config, checkpoint)
    with _as_load_error(config):
        return model.to("cuda" if config.device == "cuda" else "cpu")


def _read_model(config: ModelConfig, checkpoint: Checkpoint) -> Any:
    import transformers

    checkpoint.open_tensors("")  # for our own messages about damaged files
    with _as_load_error(config):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=config.forced_dtype or "auto",
            trust_remote_code=config.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # transformers fills these with noise, and goes on.
    if unfit := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
        raise LoadError(
            f"In the weights of {config.model}, {min(unfit)} is missing or has the wrong shape. "
            "Download or save the checkpoint again."
        )
    # It only warns of surplus ones, which are often harmless. A whole layer too many is not.
    used = {_without_numbers(name) for name, _ in model.named_parameters()}
    if surplus := [key for key in report["unexpected_keys"] if _without_numbers(key) in used]:
        raise LoadError(
            f"The weights of {config.model} hold {min(surplus)}, which its config.json has no "
            "place for. Download or save the checkpoint again."
        )
    return model


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def max_positions(model: Any) -> int | None:
    """None for a model that states no limit, such as a recurrent one."""
    options = model.config.get_text_config()
    limits = (getattr(options, key, None) for key in _CONTEXT_KEYS)
    return next((limit for limit in limits if type(limit) is int and limit > 0), None)


def _make_random_model(config: ModelConfig, checkpoint: Checkpoint) -> Any:
    import transformers

    trust = config.trust_remote_code
    with _as_load_error(config):
        options = transformers.AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=trust
        )
        return transformers.AutoModelForCausalLM.from_config(
            options, dtype=config.forced_dtype or options.dtype, trust_remote_code=trust
        )


@contextlib.contextmanager
def _as_load_error(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # any model's code can fail in any way
        raise LoadError(
            f"transformers cannot load {config.model}: {type(error).__name__}: {error}"
        ) from error
