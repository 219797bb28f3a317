"""Nemotron Nano 2: one tag around an array of calls. Nemotron 3 writes as Qwen3-Coder does."""

from tokenmill.pipeline.tool_calls.format import ToolFormat

NEMOTRON = ToolFormat(
    name="nemotron_json",
    signs=["<TOOLCALL>"],
    triggers=["<TOOLCALL>"],
    opening="<TOOLCALL>[",
    heads=['{"name": "$name", "arguments": '],
    tails=["}"],
    separator=", ",
    closing="]</TOOLCALL>",
)
