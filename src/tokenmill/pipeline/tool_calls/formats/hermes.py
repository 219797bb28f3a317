"""Qwen2.5, Qwen3, Granite 4 and the Hermes models."""

from dataclasses import replace

from tokenmill.pipeline.tool_calls.format import ToolFormat

HERMES = ToolFormat(
    name="hermes",
    aliases=["qwen25", "granite4"],
    signs=["<tool_call>"],
    triggers=["<tool_call>"],
    heads=['<tool_call>\n{"name": "$name", "arguments": '],
    tails=["}\n</tool_call>"],
    separator="\n",
)

# For any other model, with our own prompt and history.
GENERIC = replace(HERMES, name="generic", aliases=[], signs=[])
