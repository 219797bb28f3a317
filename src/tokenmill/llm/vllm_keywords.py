"""vLLM's keywords that are not ours: those that cannot change a result are dropped."""

from collections.abc import Mapping
from typing import Any

from tokenmill.core.errors import InvalidRequestError, LoadError

_WITHOUT_EFFECT = frozenset(
    {
        "async_scheduling",
        "block_size",
        "compilation_config",
        "cpu_offload_gb",
        "disable_async_output_proc",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_prefix_caching",
        "enforce_eager",
        "limit_mm_per_prompt",
        "max_logprobs",
        "max_seq_len_to_capture",
        "speculative_config",
        "swap_space",
        "use_tqdm_on_load",
    }
)
_ONE_SPLIT = ((1,), "A model is split over GPUs only by tensor_parallel_size.")
_ONLY_GENERATES = (("auto", "generate"), "Tokenmill only generates and scores text.")
_NO_LORA = ((False,), "Merge the adapter into the model.")
# The values that mean what we do anyway, besides None, and what to say of any other.
_Fixed = Mapping[str, tuple[tuple[object, ...], str]]
_FIXED_SETTINGS: _Fixed = {
    "pipeline_parallel_size": _ONE_SPLIT,
    "data_parallel_size": _ONE_SPLIT,
    "task": _ONLY_GENERATES,
    "runner": _ONLY_GENERATES,
    "enable_lora": _NO_LORA,
    "tokenizer_mode": (
        ("auto", "hf"),
        "There is one tokenizer, which encodes as transformers does.",
    ),
    "tokenizer_revision": ((), "Download that revision, and give its folder as tokenizer."),
    "skip_tokenizer_init": ((False,), "Leave it out; prompts can still be token ids."),
    "kv_cache_dtype": (("auto",), "The cache's precision follows dtype."),
    "generation_config": (("auto",), "Set each sampling parameter that should differ."),
    "hf_overrides": (({},), "Change config.json in a copy of the model's folder."),
    "hf_token": ((True,), "Set HF_TOKEN in the environment."),
}
_FIXED_ARGUMENTS: _Fixed = {
    "lora_request": _NO_LORA,
    "priority": ((), "Prompts start in the order that they are given in."),
    "tokenization_kwargs": (({},), "Use truncate_prompt_tokens, or give token ids."),
    "chat_template": ((), "Give it when loading: LLM(model, chat_template=...)."),
    "chat_template_content_format": (("auto",), "The format is recognised from the template."),
}


def to_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `ModelConfig`, which deals with any unknown one."""
    if refusal := _find_refusal(keywords, _FIXED_SETTINGS):
        raise LoadError(refusal[0])
    dropped = _WITHOUT_EFFECT | _FIXED_SETTINGS.keys()
    settings = {k: v for k, v in keywords.items() if k not in dropped and v is not None}
    if "kv_cache_memory_bytes" in settings:
        settings["kv_cache_memory"] = settings.pop("kv_cache_memory_bytes")
    if "dtype" in settings:
        settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
    if settings.get("max_model_len") == -1:  # as long as fits
        del settings["max_model_len"]
    return settings


def check_arguments(arguments: Mapping[str, Any], own_names: frozenset[str] = frozenset()) -> None:
    """For the keywords of a method."""
    for name in arguments.keys() - own_names - _FIXED_ARGUMENTS.keys():
        raise InvalidRequestError(f"There is no argument {name!r}. See docs/python.md.", name)
    if refusal := _find_refusal(arguments, _FIXED_ARGUMENTS):
        raise InvalidRequestError(*refusal)


def _find_refusal(keywords: Mapping[str, Any], fixed: _Fixed) -> tuple[str, str] | None:
    """A message, and the keyword at fault. The value is left out, since it may be a secret."""
    for name, (accepted, cure) in fixed.items():
        if keywords.get(name) not in (None, *accepted):
            return f"This value of {name} is not supported. {cure}", name
    return None
