"""How models mark their thinking."""

from dataclasses import dataclass
from typing import Any

from tokenmill.core.request import Chat

_SWITCHES = ("enable_thinking", "thinking")
_KNOWN_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # templates know three


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer_openings: tuple[str, ...] = ()  # if the answer has a marker of its own
    answer_tags: tuple[str, str] | None = None  # which may enclose an answer after thinking
    ends_at_call: bool = False  # a tool call takes the place of the closing
    is_content_part: bool = False  # how the template takes earlier thinking

    def is_open_after(self, prompt_ending: str) -> bool:
        return prompt_ending.rstrip().endswith(self.opening)

    def is_closed_after(self, prompt_ending: str) -> bool:
        # Where the answer has an opening, the closing only starts a message, as any prompt does.
        return prompt_ending.rstrip().endswith(self.closing) and not self.answer_openings


# By what shows in the chat template.
_FORMATS = {
    "<|channel|>": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_openings=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
        ),
    ),
    "<|channel>": ReasoningFormat("<|channel>thought", "<channel|>"),
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]", is_content_part=True),
    "<response></response>": ReasoningFormat(
        "<think>", "</think>", answer_tags=("<response>", "</response>")
    ),
    "</think>": ReasoningFormat("<think>", "</think>"),
    "<think>": ReasoningFormat("<think>", "</think>"),
}


def find_reasoning_format(template_source: str) -> ReasoningFormat | None:
    return next((format for sign, format in _FORMATS.items() if sign in template_source), None)


def thinking_variables(chat: Chat) -> dict[str, Any]:
    """Under every name that templates use. Each reads its own."""
    is_on = _wish(chat)
    variables: dict[str, Any] = {} if is_on is None else dict.fromkeys(_SWITCHES, is_on)
    if effort := "low" if is_on is False else chat.reasoning_effort:
        variables["reasoning_effort"] = _KNOWN_EFFORTS.get(effort, effort)
    return variables


def declines_thinking(chat: Chat) -> bool:
    return _wish(chat) is False


def _wish(chat: Chat) -> bool | None:
    """A caller who sets a template's own switch leaves the matter to the template."""
    return chat.thinking if chat.template_kwargs.keys().isdisjoint(_SWITCHES) else None
