"""The first Qwen's ReAct: thoughts, calls and their results all stand in one open turn."""

from dataclasses import replace
from itertools import groupby, takewhile

from tokenmill.core.request import INSTRUCTION_ROLES, Chat, Message
from tokenmill.pipeline.reasoning import ReasoningFormat
from tokenmill.pipeline.tool_calls.arguments.json import to_json
from tokenmill.pipeline.tool_calls.format import ToolFormat
from tokenmill.pipeline.tool_calls.prompting import describe, text_of


def _instruct(chat: Chat) -> Chat:
    functions = "\n".join(to_json(describe(tool)["function"]) for tool in chat.listed_tools)
    instructions = (
        f"Answer the question. You can use these tools:\n\n{functions}\n\n"
        "Write your reply in this format:\n\n"
        "Thought: what to do next\n"
        f"Action: one of [{', '.join(tool.name for tool in chat.listed_tools)}]\n"
        "Action Input: its arguments, as a JSON object\n"
        "Observation: its result\n"
        "(Repeat these four lines as often as needed, or leave them out.)\n"
        "Thought: why you now know the answer\n"
        "Final Answer: the answer\n\n"
        "Question: "
    )
    messages = list(chat.messages)
    if users := [i for i, message in enumerate(messages) if message.role == "user"]:
        last = messages[users[-1]]
        messages[users[-1]] = replace(last, content=instructions + text_of(last))
    else:
        leading = takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages)
        messages.insert(len(list(leading)), Message("user", instructions))
    return replace(chat, messages=messages)


def _retell(chat: Chat) -> Chat:
    messages = []
    for _, group in groupby(chat.messages, key=lambda m: m.role in ("assistant", "tool")):
        turn = list(group)
        if any(message.tool_calls or message.role == "tool" for message in turn):
            turn = [Message("assistant", "Thought:" + "".join(map(_write_step, turn)))]
        messages += turn
    if chat.messages[-1].role == "tool" and chat.add_generation_prompt:
        chat = replace(chat, add_generation_prompt=False, continue_final_message=True)
    return replace(chat, messages=messages)


def _write_step(message: Message) -> str:
    if message.role == "tool":
        return f"\nObservation: {text_of(message)}\nThought:"
    if message.tool_calls:
        thought = " ".join(filter(None, [message.reasoning, text_of(message)])) or "I need a tool."
        return f" {thought}{REACT.write(message.tool_calls)}"
    return f" {message.reasoning or 'I know the answer.'}\nFinal Answer: {text_of(message)}"


REACT = ToolFormat(
    name="react",
    aliases=["qwen"],
    triggers=["\nAction:"],
    leads=["Action:"],
    heads=["\nAction: $name\nAction Input: "],
    reasoning=ReasoningFormat("Thought:", "Final Answer:", ends_at_call=True),
    instruct=_instruct,
    retell=_retell,
)
