"""Gemma 4: keys are bare, and a token of its own quotes strings."""

from tokenmill.pipeline.tool_calls.arguments.literal import LiteralArguments
from tokenmill.pipeline.tool_calls.arguments.strings import Quoting
from tokenmill.pipeline.tool_calls.arguments.values import Notation, Pairs
from tokenmill.pipeline.tool_calls.format import ToolFormat

_BRACES = Pairs("{", ":", "}")

GEMMA4 = ToolFormat(
    name="gemma4",
    signs=["<|tool_call>"],
    triggers=["<|tool_call>"],
    heads=["<|tool_call>call:$name"],
    arguments=LiteralArguments(
        arguments=_BRACES,
        notation=Notation(objects=_BRACES, quotings=[Quoting('<|"|>')]),
        comma=",",
        sorts_keys=True,
    ),
    tails=["<tool_call|>"],
    separator="",
    end_tokens=["<|tool_response>"],
)
