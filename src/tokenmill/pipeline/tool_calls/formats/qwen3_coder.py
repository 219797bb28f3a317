"""Qwen3-Coder and Qwen3.5."""

from tokenmill.pipeline.tool_calls.arguments.tagged import TaggedArguments
from tokenmill.pipeline.tool_calls.format import ToolFormat

QWEN3_CODER = ToolFormat(
    name="qwen3_coder",
    aliases=["qwen3_xml", "mimo"],
    signs=["<function=", "<parameter="],
    # Should the model leave out the outer tag, its call is still a call.
    triggers=["<tool_call>", "<function="],
    heads=["<tool_call>\n<function=$name>\n", "<function=$name>\n"],
    arguments=TaggedArguments("<parameter=$key>", "</parameter>", after="\n", padding="\n"),
    tails=["</function>\n</tool_call>"],
    separator="\n",
)
