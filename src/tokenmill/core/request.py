"""What a caller asks for, in the one form that every dialect and the Python API translate to."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from tokenmill.core.adapters import Adapter
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    import PIL.Image

MAX_TOOLS = 1024
MAX_TOOL_NAME_CHARACTERS = 256
INSTRUCTION_ROLES = ("system", "developer")
TOOL_NAME_CHARACTER = r"[-\w.:/]"
CUSTOM_TOOL_PARAMETER = "input"


@dataclass(frozen=True)
class Image:
    """A picture as it was sent. Nothing is fetched or decoded until a model is to read it."""

    source: "str | bytes | PIL.Image.Image" = field(repr=False)  # a URL, or a file's content
    place: str = "messages"  # in the request, such as messages[0].content[1]
    is_optional: bool = False  # a model that reads only text gets a notice, and does not refuse

    @property
    def field(self) -> str:
        """The parameter that holds it."""
        return re.split(r"[.\[]", self.place)[0]


Part = str | Image


@dataclass(frozen=True)
class Text:
    """A prompt that is used as it stands."""

    text: str
    add_special_tokens: bool = True
    images: Sequence[Image] = ()  # the text has the model's marker for each


@dataclass(frozen=True)
class TokenIds:
    ids: Sequence[int]
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class Infill:
    """A text with a gap, which the reply fills."""

    prefix: str
    suffix: str
    suffix_first: bool = False


@dataclass(frozen=True)
class ToolGrammar:
    """What the input of a custom tool must match."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema; None takes no arguments
    # Whether a keyword that cannot be enforced refuses the request. If not, the rest is enforced.
    strict: bool = False
    grammar: ToolGrammar | None = None  # of a custom tool
    is_listed: bool = True  # False: the messages define it, so the prompt's list leaves it out

    def __post_init__(self) -> None:
        if not re.fullmatch(f"{TOOL_NAME_CHARACTER}{{1,{MAX_TOOL_NAME_CHARACTERS}}}", self.name):
            raise InvalidRequestError(
                f"A tool cannot be named {reprlib.repr(self.name)}. Use 1 to "
                f"{MAX_TOOL_NAME_CHARACTERS} letters, digits and any of _-.:/",
                "tools",
            )

    @classmethod
    def custom(
        cls, name: str, description: str | None = None, grammar: ToolGrammar | None = None
    ) -> Self:
        """A tool that takes free text. The model sees a function with one string parameter."""
        text = {"type": "string"}
        if grammar:
            text["description"] = f"Must match this {grammar.syntax} grammar:\n{grammar.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_TOOL_PARAMETER: text},
            "required": [CUSTOM_TOOL_PARAMETER],
            "additionalProperties": False,
        }
        return cls(name, description, parameters, grammar=grammar)


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Message:
    role: str
    content: str | Sequence[Part]
    # Other keys that a template may read, such as `name`.
    extras: Mapping[str, Any] = field(default_factory=dict)
    # Of the role "assistant".
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    # Of the role "tool": the call that this answers.
    tool_call_id: str | None = None

    @property
    def texts(self) -> list[str]:
        if isinstance(self.content, str):
            return [self.content]
        return [part for part in self.content if isinstance(part, str)] or [""]

    @property
    def images(self) -> list[Image]:
        parts = () if isinstance(self.content, str) else self.content
        return [part for part in parts if isinstance(part, Image)]


@dataclass(frozen=True)
class Chat:
    """A prompt that goes through the chat template."""

    messages: Sequence[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    # The names that may be called; None allows all. The prompt lists every tool all the same.
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    # None leaves these to the template.
    thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget_tokens: int | None = None  # 0 or more; after that many, thinking is closed

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if not len(names) == len(self.tools) <= MAX_TOOLS:
            raise InvalidRequestError(
                f"tools takes up to {MAX_TOOLS} tools, each with a name of its own.", "tools"
            )
        if self.allowed_tools is not None:
            if unknown := set(self.allowed_tools) - names:
                raise InvalidRequestError(
                    f"allowed_tools names {reprlib.repr(min(unknown))}, which is not in tools.",
                    "tool_choice",
                )
            names = set(self.allowed_tools)
        if self.tool_choice == "required" and not names:
            raise InvalidRequestError("tool_choice needs at least one of tools.", "tool_choice")
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.name not in names:
            raise InvalidRequestError(
                f"tool_choice names {reprlib.repr(self.tool_choice.name)}, which is not in tools.",
                "tool_choice",
            )
        if (self.thinking_budget_tokens or 0) < 0:
            raise InvalidRequestError(
                "thinking_token_budget must be 0 or more.", "thinking_token_budget"
            )

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]

    @property
    def listed_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if tool.is_listed]

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"


Prompt = Text | TokenIds | Chat | Infill


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    params: SamplingParams
    echo: bool = False  # report the prompt's text and tokens before the reply
    priority: int = 0  # as in vLLM, a lower value is scheduled earlier
    adapter: Adapter | None = None  # in the place of the model's own
    truncate: bool | None = None  # in place of the model's setting

    def __post_init__(self) -> None:
        if self.echo and isinstance(self.prompt, Infill):
            raise InvalidRequestError("echo cannot be combined with a suffix.", "echo")
