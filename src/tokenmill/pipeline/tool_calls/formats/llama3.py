"""Llama 3.1 and later: the whole reply is one JSON object."""

from tokenmill.pipeline.tool_calls.format import ToolFormat

LLAMA3 = ToolFormat(
    name="llama3_json",
    aliases=["llama3", "llama4_json"],
    signs=["<|start_header_id|>", "ipython"],
    triggers=["<|python_tag|>"],
    leads=[
        f"{{{indent}{start}"
        for start in (
            '"name": "',
            '"name":"',
            '"type": "function"',
            '"type":"function"',
            '"parameters":',
        )
        for indent in ("", " ", "\n", "\n  ", "\n    ", "\n\t")
    ],
    heads=[
        f'{tag}{{{kind}"name": "$name", "{key}": '
        for tag in ("", "<|python_tag|>")
        for kind in ("", '"type": "function", ')
        for key in ("parameters", "arguments")
    ],
    tails=["}"],
    end_tokens=["<|eom_id|>"],
)
