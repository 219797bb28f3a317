"""Llama 3.1 and later: the whole reply is one JSON object."""

from tokenmill.pipeline.tool_calls.format import ToolFormat

LLAMA3 = ToolFormat(
    name="llama3_json",
    aliases=["llama3", "llama4_json"],
    signs=["<|start_header_id|>", "ipython"],
    triggers=["<|python_tag|>"],
    leads=['{"name": "', '{"type": "function"'],
    heads=[
        f'{tag}{{{kind}"name": "$name", "parameters": '
        for tag in ("", "<|python_tag|>")
        for kind in ("", '"type": "function", ')
    ],
    tails=["}"],
    end_tokens=["<|eom_id|>"],
)
