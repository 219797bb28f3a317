"""Brings earlier calls and their results into the shape that a family's templates insist on."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tokenmill.core.request import Message, ToolCall
from tokenmill.pipeline.tool_calls.arguments.json import to_json
from tokenmill.pipeline.tool_calls.format import NUM_ID_CHARACTERS, ToolFormat


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Templates take only an object, so any other text, as of a call that was cut off, gets one."""
    try:
        arguments = json.loads(call.arguments.strip() or "{}")
        to_json(arguments).encode()  # an escape can spell half of a surrogate pair
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"raw_arguments": call.arguments}


def fit_history(format: ToolFormat, messages: Sequence[Message]) -> list[Message]:
    fitted = _complete(messages)
    if format.separator is None:
        fitted = _one_call_a_turn(fitted)
    if format.needs_reply_to_results and any(message.tool_calls for message in fitted):
        fitted = reply_before_user(fitted, lambda last: last.role == "tool")
    return list(map(_shorten_ids, fitted)) if format.has_short_ids else fitted


def reply_before_user(
    messages: Sequence[Message], needs_reply: Callable[[Message], bool]
) -> list[Message]:
    replied: list[Message] = []
    for message in messages:
        if message.role == "user" and replied and needs_reply(replied[-1]):
            replied.append(Message("assistant", "OK."))  # an empty one is refused too
        replied.append(message)
    return replied


def _complete(messages: Sequence[Message]) -> list[Message]:
    """Arguments are written as a plain object, and each result gets its tool's name."""
    names: dict[str | None, str] = {}
    named = []
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls}
        calls = [replace(c, arguments=to_json(arguments_of(c))) for c in message.tool_calls]
        message = replace(message, tool_calls=calls)
        if name := names.get(message.tool_call_id):
            message = replace(message, extras={"name": name, **message.extras})
        named.append(message)
    return named


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each further call of a message moves to just before its result."""
    turns: list[list[Message]] = []
    turn_of: dict[str | None, list[Message]] = {}
    for message in messages:
        if message.role == "tool" and message.tool_call_id in turn_of:
            turn_of.pop(message.tool_call_id).append(message)
            continue
        turn_of = turn_of if message.role == "tool" else {}
        turns.append([replace(message, tool_calls=message.tool_calls[:1])])
        for index, call in enumerate(message.tool_calls):
            if index:
                turns.append([Message(message.role, "", tool_calls=[call])])
            turn_of[call.id] = turns[-1]
    return [message for turn in turns for message in turn]


def _shorten_ids(message: Message) -> Message:
    return replace(
        message,
        tool_calls=[replace(call, id=_shorten(call.id)) for call in message.tool_calls],
        tool_call_id=_shorten(message.tool_call_id or "") if message.role == "tool" else None,
    )


def _shorten(id: str) -> str:
    if len(id) == NUM_ID_CHARACTERS and id.isascii() and id.isalnum():
        return id
    return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:NUM_ID_CHARACTERS]
