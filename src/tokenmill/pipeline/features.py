"""What a model can be asked to do. Editors choose their models by it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.pooling import Task
from tokenmill.core.request import Chat, Tool
from tokenmill.pipeline.input.defaults import GenerationDefaults
from tokenmill.pipeline.input.prompts import PromptEncoder
from tokenmill.pipeline.tool_calls.formats.hermes import GENERIC

Capability = Literal["completion", "tools", "insert", "thinking", "vision", "embedding"]


@dataclass(frozen=True, kw_only=True)
class Features:
    """The defaults stand for a model that cannot be loaded."""

    tasks: tuple[Task, ...] = ()
    capabilities: Sequence[Capability] = ()
    max_model_len: int = 0
    template: str = ""  # in Jinja
    system_prompt: str = ""
    sampling: Mapping[str, float] = field(default_factory=dict)  # the defaults
    stop_strings: Sequence[str] = ()


def pooling_features(tasks: tuple[Task, ...], max_model_len: int) -> Features:
    capabilities: list[Capability] = ["embedding"] if "embed" in tasks else []
    return Features(tasks=tasks, capabilities=capabilities, max_model_len=max_model_len)


def find_features(prompts: PromptEncoder, defaults: GenerationDefaults) -> Features:
    """Any chat model takes tools, but only one with a format of its own was trained on them."""
    capabilities: list[Capability] = ["completion"]
    system_prompt = ""
    if prompts.has_chat_template:
        template = prompts.template_for(Chat([]))
        if prompts.template_for(Chat([], tools=[Tool("any")])).tool_format is not GENERIC:
            capabilities.append("tools")
        if template.reasoning:
            capabilities.append("thinking")
        system_prompt = "".join(m.texts[0] for m in template.opening if m.role == "system")
    if prompts.reads_images:
        capabilities.append("vision")
    with contextlib.suppress(InvalidRequestError):
        _ = prompts.infill
        capabilities.append("insert")
    return Features(
        tasks=("chat",),
        capabilities=capabilities,
        max_model_len=prompts.max_model_len,
        template=prompts.template_source or "",
        system_prompt=system_prompt,
        sampling=defaults.values,
        stop_strings=defaults.stop_strings,
    )
