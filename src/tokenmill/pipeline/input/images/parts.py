"""Puts something else in the place of a prompt's images."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, cast

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log_once import warn_once
from tokenmill.core.request import Chat, Image, Message, Part, Text, TokenIds

WithImages = TypeVar("WithImages", bound=Text | TokenIds | Chat)


def secret_digits() -> str:
    """They pass through any template as they are, and nobody can guess them."""
    return str(10**38 + secrets.randbits(126))


IMAGE_PART = secret_digits()  # in a message's text: here the template is to get an image's part


def replace_images(prompt: WithImages, convert_image: Callable[[Image, str], Part]) -> WithImages:
    """`convert_image` also takes the role. Outside a chat, it must give an image."""

    def convert(message: Message) -> Message:
        if not message.images:
            return message
        parts = [
            p if isinstance(p, str) else convert_image(p, message.role) for p in message.content
        ]
        return replace(message, content=parts)

    if isinstance(prompt, Chat):
        return replace(prompt, messages=list(map(convert, prompt.messages)))
    images = [cast(Image, convert_image(image, "user")) for image in prompt.images]
    return replace(prompt, images=images)


def without_images(prompt: WithImages) -> WithImages:
    """For a model that reads only text."""
    return replace_images(prompt, _leave_out)


def _leave_out(image: Image, role: str) -> str:
    if not image.is_optional:
        raise InvalidRequestError(
            f"{image.place}: this model reads only text. Leave the image out, or choose a "
            "model that reads images.",
            image.field,
        )
    warn_once("images are left out, since the model reads only text.")
    return "[The image here was left out, because this model reads only text.]"
