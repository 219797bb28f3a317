"""LFM2: a Python list of calls between two markers."""

from dataclasses import replace

from tokenmill.pipeline.tool_calls.formats.pythonic import PYTHONIC

LFM2 = replace(
    PYTHONIC,
    name="lfm2",
    signs=["List of tools: ", "<|im_start|>"],  # the earlier templates never write a call
    triggers=["<|tool_call_start|>"],
    leads=[],
    opening="<|tool_call_start|>[",
    closing="]<|tool_call_end|>",
    end_tokens=[],
)
