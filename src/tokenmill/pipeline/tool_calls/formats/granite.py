"""Granite 3: a marker, and then an array of calls."""

from tokenmill.pipeline.tool_calls.format import ToolFormat

GRANITE = ToolFormat(
    name="granite",
    signs=["<|tool_call|>", "<|start_of_role|>"],
    triggers=["<|tool_call|>", "<tool_call>"],
    opening="<|tool_call|>[",
    other_openings=["<tool_call>["],  # Granite 3.1, whatever its template says
    heads=['{"name": "$name", "arguments": '],
    tails=["}"],
    separator=", ",
    closing="]",
)
