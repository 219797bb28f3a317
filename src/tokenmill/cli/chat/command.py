"""`tokenmill chat`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tokenmill.cli.settings import model_command
from tokenmill.core.errors import InvalidRequestError

if TYPE_CHECKING:
    from tokenmill.cli.chat.clients import Content
    from tokenmill.cli.chat.conversation import Conversation

_MAX_DOCUMENT_CHARACTERS = 2**24
_INTERRUPTED = 130  # the shell's status for Ctrl-C


@model_command()
def chat(
    target: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, a path, a name of Ollama's or a URL.")
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[QUESTION]", help="Answer this and quit. Piped text is put before it."
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Of each reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: random.")] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Default: the model's.")
    ] = None,
    format: Annotated[Literal["json"] | None, typer.Option(help="Make each reply JSON.")] = None,
    history: Annotated[
        bool, typer.Option(help="Keep what you type, in ~/.local/state/tokenmill.")
    ] = True,
    api_key: Annotated[
        str | None, typer.Option(envvar="TOKENMILL_API_KEY", help="For a URL that needs one.")
    ] = None,
    **settings: Any,
) -> None:
    """Talk to a model, or to any OpenAI-compatible server."""
    from tokenmill.cli.chat.clients import local_client, remote_client
    from tokenmill.cli.chat.conversation import Conversation

    given = {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens, "seed": seed}
    given_others = {"think": think, "format": format}
    options = {name: value for name, value in (given | given_others).items() if value is not None}
    question = _read_question(" ".join(words)) if words else None
    with (
        remote_client(target, api_key, settings["served_model_name"])
        if target.startswith(("http://", "https://"))
        else local_client(target, settings)
    ) as stream_reply:
        conversation = Conversation(stream_reply, system, options)
        if question is not None:
            if not conversation.answer(question, shows_speed=False):
                raise typer.Exit(_INTERRUPTED)
        elif sys.stdin.isatty():
            from tokenmill.cli.chat.interactive import run_interactively

            run_interactively(conversation, history)
        else:
            _answer_each_line(conversation)


def _read_question(typed: str) -> "Content":
    """Only the typed words can name an image: a piped document makes us read no file."""
    from tokenmill.cli.chat.attachments import attach_images

    document = "" if sys.stdin.isatty() else sys.stdin.read(_MAX_DOCUMENT_CHARACTERS + 1)
    if len(document) > _MAX_DOCUMENT_CHARACTERS:
        raise InvalidRequestError(
            f"The piped text is over {_MAX_DOCUMENT_CHARACTERS} characters. Send a part of it."
        )
    document = document.removeprefix("\ufeff").replace("\r\n", "\n").strip("\n")
    content, _ = attach_images(typed, document)
    if not content:
        raise InvalidRequestError("The question is empty. Give one, or leave it out to chat.")
    return content


def _answer_each_line(conversation: "Conversation") -> None:
    for raw_line in sys.stdin:
        if (line := raw_line.removeprefix("\ufeff").strip()) == "/clear":
            conversation.turns.clear()
        elif line and not conversation.answer(line):
            raise typer.Exit(_INTERRUPTED)
