"""ChatGLM3 and GLM-4. A message's first line is its metadata, which for a call is the name."""

import json
from dataclasses import replace

from tokenmill.core.request import Chat, Message
from tokenmill.pipeline.tool_calls.arguments.literal import PYTHON, LiteralArguments
from tokenmill.pipeline.tool_calls.arguments.values import Pairs
from tokenmill.pipeline.tool_calls.format import ToolFormat
from tokenmill.pipeline.tool_calls.prompting import add_to_system, describe


def _list_functions(chat: Chat) -> str:
    functions = [describe(tool)["function"] for tool in chat.listed_tools]
    return json.dumps(functions, indent=4, ensure_ascii=False)


def _instruct_chatglm3(chat: Chat) -> Chat:
    # The words that it was trained on.
    start = "Answer the following questions as best as you can. You have access to the following"
    return add_to_system(chat, f"{start} tools:\n{_list_functions(chat)}")


def _instruct_glm4(chat: Chat) -> Chat:
    return add_to_system(
        chat,
        f"You have access to the following tools:\n{_list_functions(chat)}\n"
        "To call one, write its name, and on the next line its arguments as JSON.",
    )


def _retell(format: ToolFormat, chat: Chat) -> Chat:
    messages = []
    for message in chat.messages:
        role = "observation" if message.role == "tool" else message.role
        if any(message.texts) or not message.tool_calls:
            messages.append(replace(message, role=role, tool_calls=(), tool_call_id=None))
        for call in message.tool_calls:
            name, _, content = format.write([call]).partition("\n")
            messages.append(Message(role, content, {"metadata": name}))
    return replace(chat, messages=messages)


CHATGLM3: ToolFormat = ToolFormat(
    name="chatglm3",
    signs=["[gMASK]sop"],
    triggers=["<|assistant|>"],
    leads=["$name\n"],
    heads=[f"{start}$name\n```python\ntool_call" for start in ("", "<|assistant|>")],
    arguments=LiteralArguments(arguments=Pairs("(", "=", ")"), notation=PYTHON),
    tails=["\n```"],
    end_tokens=["<|observation|>"],
    pads_reply=True,
    instruct=_instruct_chatglm3,
    retell=lambda chat: _retell(CHATGLM3, chat),
)

GLM4: ToolFormat = ToolFormat(
    name="glm4",
    aliases=["chatglm4"],
    signs=["[gMASK]<sop>", "metadata"],
    triggers=["<|assistant|>"],
    leads=["$name\n"],
    heads=["$name\n", "<|assistant|>$name\n"],
    end_tokens=["<|observation|>"],
    pads_reply=True,
    instruct=_instruct_glm4,
    retell=lambda chat: _retell(GLM4, chat),
)
