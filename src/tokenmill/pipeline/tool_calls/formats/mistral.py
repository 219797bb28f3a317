"""Mistral's three forms."""

from tokenmill.pipeline.tool_calls.format import ToolFormat

# Small 3.2
MISTRAL_WITH_IDS = ToolFormat(
    name="mistral_ids",
    aliases=["mistral"],
    signs=["[TOOL_CALLS]", "[CALL_ID]"],
    triggers=["[TOOL_CALLS]"],
    heads=["[TOOL_CALLS]$name[CALL_ID]$id[ARGS]", "[TOOL_CALLS]$name[ARGS]"],
    separator="",
    has_short_ids=True,
    needs_reply_to_results=True,
)

# Ministral 3 and later
MISTRAL_ARGS = ToolFormat(
    name="mistral_args",
    aliases=["mistral"],
    signs=["[TOOL_CALLS]", "[ARGS]"],
    triggers=["[TOOL_CALLS]"],
    heads=["[TOOL_CALLS]$name[ARGS]"],
    separator="",
    needs_reply_to_results=True,
)

# Nemo and earlier
MISTRAL_ARRAY = ToolFormat(
    name="mistral_array",
    aliases=["mistral"],
    signs=["[TOOL_CALLS]"],
    triggers=["[TOOL_CALLS]"],
    opening="[TOOL_CALLS][",
    heads=['{"name": "$name", "arguments": '],
    tails=[', "id": "$id"}', "}"],
    separator=", ",
    closing="]",
    has_short_ids=True,
    needs_reply_to_results=True,
)
