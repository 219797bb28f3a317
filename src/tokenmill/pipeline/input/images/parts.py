"""Puts text in the place of a chat's images."""

from collections.abc import Callable
from dataclasses import replace

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log_once import warn_once
from tokenmill.core.request import Chat, Image, Message


def replace_images(chat: Chat, to_text: Callable[[Image, Message], str]) -> Chat:
    def convert(message: Message) -> Message:
        if not message.images:
            return message
        parts = [p if isinstance(p, str) else to_text(p, message) for p in message.content]
        return replace(message, content=parts)

    return replace(chat, messages=list(map(convert, chat.messages)))


def leave_out(image: Image, message: Message | None = None) -> str:
    """For a model that reads only text."""
    if not image.is_optional:
        raise InvalidRequestError(
            f"{image.place}.type: this model reads only text. Leave the image out, or choose a "
            "model that reads images.",
            image.field,
        )
    warn_once("images are left out, since the model reads only text.")
    return "[The image here was left out, because this model reads only text.]"
