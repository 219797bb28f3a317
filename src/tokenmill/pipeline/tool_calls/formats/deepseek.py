"""DeepSeek V3 and R1, V3.1, and V3.2."""

# ruff: noqa: RUF001 (the markers' bars are full-width)

from dataclasses import replace

from tokenmill.pipeline.tool_calls.arguments.tagged import TaggedArguments
from tokenmill.pipeline.tool_calls.format import ToolFormat

_BEGIN = "<｜tool▁calls▁begin｜>"

DEEPSEEK_V31 = ToolFormat(
    name="deepseek_v31",
    signs=[_BEGIN],
    triggers=[_BEGIN],
    opening=_BEGIN,
    heads=["<｜tool▁call▁begin｜>$name<｜tool▁sep｜>"],
    tails=["<｜tool▁call▁end｜>"],
    separator="",
    closing="<｜tool▁calls▁end｜>",
    empty_content=None,
)

DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    signs=[_BEGIN, "```json"],
    heads=["<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n"],
    tails=["\n```<｜tool▁call▁end｜>"],
    separator="\n",
)

DEEPSEEK_V32 = ToolFormat(
    name="deepseek_v32",
    signs=["｜DSML｜"],
    triggers=["<｜DSML｜function_calls>"],
    opening="<｜DSML｜function_calls>\n",
    heads=['<｜DSML｜invoke name="$name">\n'],
    arguments=TaggedArguments(
        '<｜DSML｜parameter name="$key" string="$is_string">', "</｜DSML｜parameter>", after="\n"
    ),
    tails=["</｜DSML｜invoke>\n"],
    separator="",
    closing="</｜DSML｜function_calls>",
)
