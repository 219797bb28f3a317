"""The description of a way of writing tool calls."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenmill.core.request import Chat, ToolCall
from tokenmill.pipeline.lark import Lark
from tokenmill.pipeline.reader import Emit, Reader, Reading
from tokenmill.pipeline.reasoning import ReasoningFormat
from tokenmill.pipeline.tool_calls.arguments.json import JsonArguments
from tokenmill.pipeline.tool_calls.arguments.shapes import Shapes
from tokenmill.pipeline.tool_calls.parameters import Parameters

NUM_ID_CHARACTERS = 9  # of an id that a model reads or writes
_NAME_FIRST = '"name": "$name", '
NAME_LAST = ', "name": "$name"'  # between the arguments and the tail


class ArgumentSyntax(Protocol):
    @property
    def markers(self) -> Sequence[str]: ...

    def grammar(self, shapes: Shapes, lark: Lark) -> str:
        """All that it allows fits the schema, once read. Raises SchemaError."""

    def read(self, parameters: Parameters, reader: Reader, emit: Emit) -> Reading[None]:
        """Emits the arguments as JSON, piece by piece."""

    def write(self, arguments: Mapping[str, Any]) -> str: ...


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are `opening call (separator call)* closing`, and a call is `head arguments tail`.

    Heads and tails can hold `$name` and `$id`. Where there are several, the first is the usual one.
    A model may space them otherwise.
    """

    name: str
    aliases: Sequence[str] = ()  # other values of --tool-call-parser, as vLLM has them
    signs: Sequence[str] = ()  # a chat template that holds all of these uses this format

    opening: str = ""
    other_openings: Sequence[str] = ()  # which some models of the family write instead
    heads: Sequence[str]
    arguments: ArgumentSyntax = field(default_factory=JsonArguments)
    tails: Sequence[str] = ("",)
    separator: str | None = None  # None allows one call a turn
    closing: str = ""
    end_tokens: Sequence[str] = ()  # which end a turn of calls, besides the end of text

    # Starts of `opening head` that commit the model to a call: anywhere, or before any other text.
    triggers: Sequence[str] = ()
    leads: Sequence[str] = ()
    preamble: tuple[str, str] | None = None  # the markers around any text that precedes a call
    reasoning: ReasoningFormat | None = None  # if calls bring a format of their own
    pads_reply: bool = False  # every answer starts with blanks that are no part of it

    # What the family's templates need of the history.
    has_short_ids: bool = False
    needs_reply_to_results: bool = False  # before the user speaks again
    empty_content: str | None = ""  # beside calls

    # For a template that leaves tools or calls out. None takes the generic text of `prompting`.
    instruct: Callable[[Chat], Chat] | None = None
    retell: Callable[[Chat], Chat] | None = None

    @property
    def openings(self) -> list[str]:
        return [self.opening, *self.other_openings]

    @property
    def markers(self) -> list[str]:
        own = [*self.openings, *self.heads, *self.tails, self.separator or "", self.closing]
        return [*own, *self.triggers, *(self.preamble or ()), *self.arguments.markers]

    @property
    def nameless_heads(self) -> list[str]:
        """Where a call is a JSON object, its name may also follow its arguments."""
        return [head.replace(_NAME_FIRST, "") for head in self.heads if _NAME_FIRST in head]

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            self.heads[0].replace("$id", call.id).replace("$name", call.name)
            + self.arguments.write(json.loads(call.arguments))
            + self.tails[0].replace("$id", call.id)
            for call in calls
        )
        return self.opening + (self.separator or "").join(written) + self.closing
