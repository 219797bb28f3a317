"""GLM-4.5 and 4.6; and 4.7, which drops the line breaks."""

from dataclasses import replace

from tokenmill.pipeline.tool_calls.arguments.tagged import TaggedArguments
from tokenmill.pipeline.tool_calls.format import ToolFormat

GLM45 = ToolFormat(
    name="glm45",
    signs=["<arg_key>"],
    triggers=["<tool_call>"],
    heads=["<tool_call>$name\n"],
    arguments=TaggedArguments("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>", after="\n"),
    tails=["</tool_call>"],
    separator="\n",
    end_tokens=["<|observation|>"],
)

GLM47 = replace(
    GLM45,
    name="glm47",
    signs=["</arg_key><arg_value>"],
    heads=["<tool_call>$name"],
    arguments=TaggedArguments("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
    separator="",
)
