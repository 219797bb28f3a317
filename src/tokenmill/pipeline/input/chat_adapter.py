"""Merges and re-labels messages, so that a template neither drops nor refuses any of their text.

Each change is made where the message stands. Earlier turns thus keep their tokens, and the prefix
cache its hits. The strings of letters are shapes, as `chat_shapes` defines them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from tokenmill.core.request import INSTRUCTION_ROLES, Message
from tokenmill.pipeline.input.chat_shapes import shape_of
from tokenmill.pipeline.tool_calls.history import reply_before_user
from tokenmill.pipeline.tool_calls.prompting import result_as_user, text_of

# Whether the template takes a chat of some shape, and shows all of its texts.
Keeps = Callable[[str], bool]

# A longer chat is adapted by the short probes alone, since some templates take quadratic time.
_MAX_PROBED_MESSAGES = 64


def adapt(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    """A chat that loses nothing stays as it is. So does one that no change helps."""
    if len(messages) > _MAX_PROBED_MESSAGES:
        return _fit(messages, keeps)
    if keeps(shape_of(messages)):
        return messages
    # The second try is for a template with a rule that the probes miss. It makes every change.
    tries = (_fit(messages, answers) for answers in (keeps, lambda shape: False))
    return next((fitted for fitted in tries if keeps(shape_of(fitted))), messages)


def _fit(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    for step in (
        _fit_leading_instructions,
        _fit_late_instructions,
        _fit_orphaned_results,
        _fit_alternation,
        _fit_text_beside_calls,
        _fit_opening,
        _fit_system_role,
    ):
        messages = step(messages, keeps)
    return messages


def _fit_leading_instructions(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    leading, turns = _split_instructions(messages)
    if not keeps("du"):
        leading = [replace(message, role="system") for message in leading]
    if len(leading) > 1 and not (keeps("ssu") and keeps("sdu")):
        leading = [_merge(leading)]
    return [*leading, *turns]


def _fit_late_instructions(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    """They become the user's words.

    After a tool's result they join it instead. A user's turn would end the round of calls, at
    which point templates take its reasoning out and move the list of tools.
    """
    leading, turns = _split_instructions(messages)
    groups, earlier = [[message] for message in leading], "s" if leading else ""
    for message in turns:
        if message.role not in INSTRUCTION_ROLES:
            groups.append([message])
        elif keeps(f"{earlier}ua{shape_of([message])}u"):
            groups.append([message])
            earlier = "s"
        elif groups[-1][0].role == "tool":
            groups[-1].append(message)
        elif any(message.texts):
            groups.append([replace(message, role="user")])
    return list(map(_merge, groups))


def _fit_orphaned_results(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    """A result that does not follow its call becomes the user's words."""
    fitted, follows_call = [], False
    for message in messages:
        if message.role != "tool":
            follows_call = bool(message.tool_calls)
        elif not keeps(("uC{}" if follows_call else "u{0}a{0}au").format(shape_of([message]))):
            message, follows_call = result_as_user(message), False
        fitted.append(message)
    return fitted


def _fit_alternation(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    refused = {letter for letter in "AR" if not keeps(f"u{letter}u")}
    single = {role for role, shape in [("user", "uu"), ("assistant", "uaau")] if not keeps(shape)}
    groups: list[list[Message]] = []
    for message in messages:
        if shape_of([message]) in refused:
            continue
        last = groups[-1][-1] if groups else None
        if last and last.role == message.role and last.role in single and not last.tool_calls:
            groups[-1].append(message)
        else:
            groups.append([message])
    merged = list(map(_merge, groups))
    if keeps("uCtu"):
        return merged
    return reply_before_user(merged, lambda last: last.role == "tool" or bool(last.tool_calls))


def _fit_text_beside_calls(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    """It becomes a message of its own.

    Some templates drop it only once an answer follows, and some only after the first call.
    """
    shape = shape_of(messages)
    first_call, last_answer = shape.lower().find("c"), max(map(shape.rfind, "aAR"))
    fitted = []
    for index, message in enumerate(messages):
        before, after = "Ct" * (index > first_call), "au" * (index < last_answer)
        is_lost = shape[index] == "c" and not keeps(f"u{before}ct{after}")
        if is_lost:
            fitted.append(Message(message.role, message.content))
        fitted.append(replace(message, content="") if is_lost else message)
    return fitted


def _fit_opening(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    """Where the user must speak first, and does not, an empty turn stands in."""
    leading, turns = _split_instructions(messages)
    before_user = list(takewhile(lambda message: message.role != "user", turns))
    opening = [*leading[:1], *turns[: len(before_user) + 1]][:_MAX_PROBED_MESSAGES]
    if (turns and not before_user) or keeps(shape_of(opening)):
        return messages
    return [*leading, Message("user", ""), *turns]


def _fit_system_role(messages: Sequence[Message], keeps: Keeps) -> Sequence[Message]:
    """The instructions join the first user turn, if the template has no place for them.

    One that writes them into the last turn, and only if that is the user's, gets them in the user's
    last turn: there they stood in the request before.
    """
    leading, turns = _split_instructions(messages)
    users = [index for index, message in enumerate(turns) if message.role == "user"]
    if not (leading and users) or (keeps("su") and (turns[-1].role == "user" or keeps("sua"))):
        return messages
    index = users[-1] if keeps("su") else users[0]
    turns[index] = replace(turns[index], content=_merge([*leading, turns[index]]).content)
    return turns


def _split_instructions(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    leading = list(takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))
    return leading, list(messages[len(leading) :])


def _merge(messages: Sequence[Message]) -> Message:
    """The first keeps its role and its parts. Only the last may have calls."""
    first, *others = messages
    if not others:
        return first
    *parts, ending = first.texts
    ending = _paragraphs([ending, *map(text_of, others)])
    return replace(
        first,
        content=ending if isinstance(first.content, str) else [*parts, ending],
        reasoning=_paragraphs(message.reasoning for message in messages),
        tool_calls=others[-1].tool_calls,
    )


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
