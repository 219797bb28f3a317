"""A chat's shape: one letter for each message, which is all that a template's rules depend on.

    s  system       u  user         c  assistant with calls    t  result of a known tool
    d  developer    a  assistant                               o  result that matches no call

A capital letter is the same with no text, and R is an assistant's message of reasoning alone.
"""

from collections.abc import Iterable

from tokenmill.core.request import Message, Tool, ToolCall

PROBE_TOOL = Tool("probe_tool", "probe-description")
_ROLES = {"s": "system", "d": "developer", "u": "user", "o": "tool", "a": "assistant"}
_LETTERS = {role: letter for letter, role in _ROLES.items()}


def shape_of(messages: Iterable[Message]) -> str:
    return "".join(map(_letter_of, messages))


def probe_chat(shape: str) -> tuple[list[Message], list[str]]:
    """Messages of that shape, and the texts in them that a template must show."""
    messages, texts, call_id = [], [], "probecall"
    for index, letter in enumerate(shape):
        text = f"probe-text-{index}-" if letter.islower() else ""
        texts.append(text)
        if letter in "cC":
            call_id, value = f"call{index:05}", f"probe-value-{index}-"
            texts.append(value)
            call = ToolCall(call_id, PROBE_TOOL.name, f'{{"key": "{value}"}}')
            messages.append(Message("assistant", text, tool_calls=[call]))
        elif letter in "tT":
            messages.append(Message("tool", text, {"name": PROBE_TOOL.name}, tool_call_id=call_id))
        elif letter in "oO":
            messages.append(Message("tool", text, tool_call_id="otherCall"))
        elif letter == "R":
            messages.append(Message("assistant", "", reasoning="probe-reasoning"))
        else:
            messages.append(Message(_ROLES[letter.lower()], text))
    return messages, texts


def _letter_of(message: Message) -> str:
    letter = "c" if message.tool_calls else _LETTERS.get(message.role, "u")
    if letter == "o" and "name" in message.extras:
        letter = "t"
    if any(message.texts):
        return letter
    return "R" if letter == "a" and message.reasoning else letter.upper()
