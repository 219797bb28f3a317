"""The spans that a reply can have, and the markers between them.

The reply's parser and its grammar both walk this, so they agree on where each span ends.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import MAX_TOOLS, Chat, NamedTool
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.pipeline.reasoning import ReasoningFormat, declines_thinking
from tokenmill.pipeline.tool_calls.format import ToolFormat
from tokenmill.pipeline.tool_calls.parameters import Parameters, callable_tools

_MAX_BUDGET_TOKENS = 2**30  # llguidance counts in 32 bits


@dataclass(eq=False)
class Span:
    # A "junction" has no text of its own. "structured" and "calls" run to the end of the reply.
    kind: Literal["reasoning", "text", "structured", "calls", "junction"]
    # Markers, and the spans that they open. A lead counts only before any text but blanks.
    leads: dict[str, "Span"] = field(default_factory=dict)
    exits: dict[str, "Span"] = field(default_factory=dict)
    keeps_leading_blanks: bool = False


@dataclass(frozen=True)
class ReplyStructure:
    start: Span
    tool_format: ToolFormat
    tools: Mapping[str, Parameters]  # those that may be called, with their parameters
    is_parallel: bool
    must_call: bool
    forbids_thinking: bool  # the request does, and the prompt leaves it to the model
    thinking_budget_tokens: int | None  # None unless the model can think
    markers: frozenset[str]  # all that the parser must see


def plan_reply_structure(
    chat: Chat,
    structured: StructuredOutputsParams | None,
    tool_format: ToolFormat,
    reasoning: ReasoningFormat | None,
    prompt_ending: str,
) -> ReplyStructure | None:
    """None if the whole reply is the answer."""
    tools = callable_tools(chat)
    must_call = chat.tool_choice == "required" or isinstance(chat.tool_choice, NamedTool)
    reasoning = tool_format.reasoning if tools and tool_format.reasoning else reasoning
    if not (reasoning or chat.tools or tool_format.pads_reply):
        return None

    content = Span("structured" if structured else "text")
    content.keeps_leading_blanks = bool(structured and not structured.is_json)
    openings = reasoning.answer_openings if reasoning else ()
    if must_call:
        answer = Span("junction")
    elif openings:
        answer = Span("junction", leads=dict.fromkeys(openings, content))
    else:
        answer = replace(content, leads={}, exits={})
    calls = Span("calls")
    if chat.tools:
        _offer_calls(answer, calls, tool_format, tools)
    if tools and tool_format.preamble and not (must_call or structured):
        opening, closing = tool_format.preamble
        answer.leads[opening] = Span("text", exits={closing: answer})

    start, may_think = answer, False
    if reasoning:
        thinking = Span("reasoning", exits={reasoning.closing: _in_tags(answer, reasoning)})
        if reasoning.ends_at_call:
            thinking.exits = dict.fromkeys(tool_format.triggers, calls)
            thinking.exits |= {} if must_call else {reasoning.closing: content}
        if _is_thinking(chat, reasoning, prompt_ending):
            start = thinking
        elif _is_continued(chat):
            start = content if openings and not must_call else answer
        elif may_think := not reasoning.is_closed_after(prompt_ending):
            start = replace(answer, leads=answer.leads | {reasoning.opening: thinking})
    if _is_continued(chat):
        start = replace(start, keeps_leading_blanks=True)

    budget = chat.thinking_budget_tokens and min(chat.thinking_budget_tokens, _MAX_BUDGET_TOKENS)
    return ReplyStructure(
        start,
        tool_format,
        tools,
        is_parallel=chat.parallel_tool_calls
        and tool_format.separator is not None
        and not isinstance(chat.tool_choice, NamedTool),
        must_call=must_call,
        forbids_thinking=may_think and declines_thinking(chat),
        thinking_budget_tokens=budget if may_think or start.kind == "reasoning" else None,
        markers=frozenset(
            [
                *((reasoning.opening, reasoning.closing, *openings) if reasoning else ()),
                *((reasoning and reasoning.answer_tags) or ()),
                *(tool_format.markers if chat.tools else ()),
            ]
        ),
    )


def _in_tags(answer: Span, reasoning: ReasoningFormat) -> Span:
    """The answer, bare or in the format's tags. A structured answer ends without the closing."""
    if not reasoning.answer_tags:
        return answer
    opening, closing = reasoning.answer_tags
    exits = answer.exits | ({closing: answer} if answer.kind == "text" else {})
    return replace(answer, leads=answer.leads | {opening: replace(answer, exits=exits)})


def _offer_calls(
    answer: Span, calls: Span, format: ToolFormat, tools: Mapping[str, Parameters]
) -> None:
    """With no tools to call, the triggers lead nowhere, so that the grammar shuts them out."""
    leads = list({lead.replace("$name", name): None for lead in format.leads for name in tools})
    del leads[MAX_TOOLS:]  # each is a lexeme; with very many tools, only the usual spacing is left
    if answer.kind == "structured" and any(lead.startswith("{") for lead in leads):
        raise InvalidRequestError(
            "This model writes tool calls as bare JSON, which cannot be told from a structured "
            "answer. Force a call with tool_choice, or leave out the tools or the format.",
            "tools",
        )
    if answer.kind == "text":
        answer.exits |= dict.fromkeys(format.triggers, calls)
    else:  # within a structured answer, a trigger is only text
        leads += [trigger.lstrip() for trigger in format.triggers]
    answer.leads |= dict.fromkeys(leads, calls)


def _is_continued(chat: Chat) -> bool:
    return chat.continue_final_message and any(chat.messages[-1].texts)


def _is_thinking(chat: Chat, reasoning: ReasoningFormat, prompt_ending: str) -> bool:
    begun = "".join(chat.messages[-1].texts).lstrip() if _is_continued(chat) else ""
    return reasoning.is_open_after(prompt_ending) or (
        begun.startswith(reasoning.opening) and reasoning.closing not in begun
    )
