"""Tokenmill: an LLM inference engine that gives the same bits under any load."""

from typing import TYPE_CHECKING, Any

from tokenmill.core.errors import GenerationError, InvalidRequestError, LoadError, TokenmillError
from tokenmill.core.request import ToolCall
from tokenmill.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenmill.llm.classes import LLM, AsyncLLM
from tokenmill.llm.inputs import BeamSearchParams, LoRARequest, TextPrompt, TokensPrompt
from tokenmill.llm.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    RequestOutput,
    ScoreOutput,
)
from tokenmill.llm.pooling import ClassifyOutput

if TYPE_CHECKING:
    from tokenmill.server.app import create_app

__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassifyOutput",
    "CompletionOutput",
    "GenerationError",
    "InvalidRequestError",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "ScoreOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokenmillError",
    "TokensPrompt",
    "ToolCall",
    "create_app",
]


def __getattr__(name: str) -> Any:
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenmill.server.app import create_app  # the web stack is slow to import

    return create_app
