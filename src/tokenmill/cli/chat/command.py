"""`tokenmill chat`."""

from typing import Annotated, Any

import typer

from tokenmill.cli.settings import model_command


@model_command()
def chat(
    target: Annotated[str, typer.Argument(help="A hub id, a folder, or a server's URL.")],
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Of each reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: random.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="TOKENMILL_API_KEY", help="For a URL that needs one.")
    ] = None,
    **settings: Any,
) -> None:
    """Talk to a model, or to any OpenAI-compatible server."""
    from tokenmill.cli.chat.clients import local_client, remote_client
    from tokenmill.cli.chat.conversation import Conversation

    given = {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens, "seed": seed}
    sampling = {name: value for name, value in given.items() if value is not None}
    with (
        remote_client(target, api_key, settings["served_model_name"], sampling)
        if target.startswith(("http://", "https://"))
        else local_client(target, settings, sampling)
    ) as stream_reply:
        Conversation(stream_reply, system).run()
