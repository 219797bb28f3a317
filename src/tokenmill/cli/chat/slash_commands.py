"""The commands of an interactive chat. They also take Ollama's spellings."""

import contextlib
import re
from collections.abc import Callable

from tokenmill.cli.chat.conversation import Conversation
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.core.settings import SWITCH_WORDS, suggest

_SAMPLING = (
    "temperature", "top_p", "top_k", "min_p", "max_tokens", "seed", "repetition_penalty",
    "presence_penalty", "frequency_penalty",
)  # fmt: skip
SETTINGS = (*_SAMPLING, "think", "format")
_OLLAMA_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_OLLAMA_PHRASES = {"think": "think on", "nothink": "think off", "noformat": "format"}
_COMMAND = re.compile(r"(/(?:[a-z]+|\?))(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)  # not a path
_HELP = f'''\
/bye               Quit. So does Ctrl-D.
/clear             Forget the conversation.
/system TEXT       Set the system prompt. Without TEXT, remove it.
/set NAME VALUE    Change a setting. Without VALUE, restore its default.
/set               Show the settings.
/help              Show this.

Settings: {", ".join(_SAMPLING[:6])},
{", ".join(_SAMPLING[6:])}, think (on or off)
and format (json).

For several lines, enclose them in """, press Alt-Enter, or paste them.
For an image, put its path in the message.
Up and Ctrl-R recall earlier messages. Ctrl-C stops a reply.
'''


def run_command(conversation: Conversation, line: str) -> bool:
    """False if the line is no command. /bye raises EOFError, as Ctrl-D does."""
    if not (match := _COMMAND.fullmatch(line)):
        return False
    if (run := COMMANDS.get(match[1].lower())) is None:
        raise InvalidRequestError(f"There is no command {match[1]}. {suggest(match[1], COMMANDS)}")
    conversation.note(run(conversation, match[2] or ""))
    return True


def unquote(text: str) -> str:
    is_quoted = len(text) >= 6 and text.startswith('"""') and text.endswith('"""')
    return text[3:-3].strip("\n") if is_quoted else text


def _quit(conversation: Conversation, argument: str) -> str:
    raise EOFError


def _clear(conversation: Conversation, argument: str) -> str:
    conversation.turns.clear()
    return "The conversation is forgotten."


def _set_system(conversation: Conversation, argument: str) -> str:
    conversation.system_prompt = unquote(argument)
    return f"The system prompt is {'set' if conversation.system_prompt else 'removed'}."


def _set(conversation: Conversation, argument: str) -> str:
    if not argument:
        shown = conversation.options | {"system": conversation.system_prompt or None}
        lines = [f"{name}: {value}" for name, value in shown.items() if value is not None]
        return "\n".join(lines) or "Every setting has its default."
    argument = _OLLAMA_PHRASES.get(argument, argument).removeprefix("parameter ")
    name, text = [*argument.split(maxsplit=1), ""][:2]
    if (name := name.lower().replace("-", "_")) == "system":
        return _set_system(conversation, text)
    if (name := _OLLAMA_NAMES.get(name, name)) not in SETTINGS:
        raise InvalidRequestError(f"There is no setting {name}. {suggest(name, SETTINGS)}")
    if not text:
        conversation.options.pop(name, None)
        return f"{name} has its default."
    conversation.options[name] = _parse(name, text)
    return f"{name} is {text}."


def _parse(name: str, text: str) -> object:
    if name == "think" and text.lower() in SWITCH_WORDS:
        return SWITCH_WORDS[text.lower()]
    if name == "format" and text.lower() == "json":
        return "json"
    if name not in _SAMPLING:
        raise InvalidRequestError(f"{name} takes {'on or off' if name == 'think' else 'json'}.")
    value: object = text
    for kind in (float, int):
        with contextlib.suppress(ValueError):
            value = kind(text)
    SamplingParams(**{name: value})  # type: ignore[arg-type]  # refuses one that is out of range
    return value


COMMANDS: dict[str, Callable[[Conversation, str], str]] = {
    "/bye": _quit,
    "/clear": _clear,
    "/exit": _quit,
    "/help": lambda conversation, argument: _HELP,
    "/?": lambda conversation, argument: _HELP,
    "/set": _set,
    "/system": _set_system,
}
