"""Llama 3.2's small models and ToolACE: the whole reply is a Python list of calls."""

from tokenmill.pipeline.tool_calls.arguments.literal import PYTHON, LiteralArguments
from tokenmill.pipeline.tool_calls.arguments.values import Pairs
from tokenmill.pipeline.tool_calls.format import ToolFormat

PYTHONIC = ToolFormat(
    name="pythonic",
    signs=["[func_name1("],
    leads=[f"[{indent}$name(" for indent in ("", " ", "\n", "\n  ", "\n    ")],
    opening="[",
    heads=["$name("],
    arguments=LiteralArguments(arguments=Pairs("", "=", ")"), notation=PYTHON),
    separator=", ",
    closing="]",
    end_tokens=["<|eom_id|>"],
)
