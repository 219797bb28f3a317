"""SmolLM2: one tag around an array of calls. Its template ignores tools."""

from tokenmill.core.request import Chat
from tokenmill.pipeline.tool_calls.arguments.json import to_json
from tokenmill.pipeline.tool_calls.format import ToolFormat
from tokenmill.pipeline.tool_calls.prompting import add_to_system, describe


def _instruct(chat: Chat) -> Chat:
    return add_to_system(
        chat,
        "You can call functions to answer a question. These are the tools that you have:\n"
        f"<tools>{to_json(list(map(describe, chat.listed_tools)))}</tools>\n\n"
        "To call them, write this and nothing else:\n"
        '<tool_call>[{"name": "function_name", "arguments": {"argument": "value"}}]</tool_call>\n'
        "If no function fits, or you already have its result, answer in plain words.",
    )


SMOLLM2 = ToolFormat(
    name="smollm2",
    signs=["named SmolLM", "Hugging Face<|im_end|>"],
    triggers=["<tool_call>"],
    opening="<tool_call>[",
    heads=['{"name": "$name", "arguments": '],
    tails=["}"],
    separator=", ",
    closing="]</tool_call>",
    instruct=_instruct,
)
