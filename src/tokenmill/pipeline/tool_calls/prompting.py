"""Writes tools, calls and results into a chat's texts, for a template that would leave them out."""

from dataclasses import replace
from typing import Any

from tokenmill.core.request import INSTRUCTION_ROLES, Chat, Message, Tool, ToolCall
from tokenmill.pipeline.tool_calls.arguments.json import to_json
from tokenmill.pipeline.tool_calls.format import NUM_ID_CHARACTERS, ToolFormat

_EXAMPLE = ToolCall("0" * NUM_ID_CHARACTERS, "tool_name", '{"argument": "value"}')


def describe(tool: Tool) -> dict[str, Any]:
    """As templates take it. Some of them fail on a missing key."""
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def text_of(message: Message) -> str:
    return "\n".join(message.texts)


def instruct(format: ToolFormat, chat: Chat) -> Chat:
    if format.instruct:
        return format.instruct(chat)
    functions = "\n".join(to_json(describe(tool)["function"]) for tool in chat.listed_tools)
    return add_to_system(
        chat,
        f"You can call these tools:\n{functions}\n\n"
        f"To call one, write exactly this, and then wait for its result:\n"
        f"{format.write([_EXAMPLE])}\n"
        "If no tool is needed, or you already have its result, answer in plain words.",
    )


def add_to_system(chat: Chat, text: str) -> Chat:
    first, *others = chat.messages
    if first.role not in INSTRUCTION_ROLES:
        return replace(chat, messages=[Message("system", text), first, *others])
    return replace(chat, messages=[replace(first, content=f"{text_of(first)}\n\n{text}"), *others])


def result_as_user(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{text_of(result)}\n</tool_response>")


def retell(format: ToolFormat, chat: Chat) -> Chat:
    """Results become the user's words, in one message, since some templates insist on turns."""
    if format.retell:
        return format.retell(chat)
    turns: list[list[Message]] = []
    follows_result = False
    for message in chat.messages:
        is_result = message.role == "tool"
        if is_result:
            message = result_as_user(message)
        elif message.tool_calls:
            content = f"{text_of(message)}\n{format.write(message.tool_calls)}".removeprefix("\n")
            message = replace(message, content=content, tool_calls=())
        if not (follows_result and message.role == "user"):
            turns.append([])
        turns[-1].append(message)
        follows_result = is_result
    messages = [
        replace(turn[-1], content="\n".join(map(text_of, turn))) if turn[1:] else turn[0]
        for turn in turns
    ]
    return replace(chat, messages=messages)
