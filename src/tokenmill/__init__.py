"""Tokenmill: an LLM inference engine that gives the same bits under any load."""

from tokenmill.errors import InvalidRequestError, LoadError, TokenmillError
from tokenmill.llm import LLM, CompletionOutput, Logprob, RequestOutput
from tokenmill.request import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "InvalidRequestError",
    "LoadError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "TokenmillError",
]
