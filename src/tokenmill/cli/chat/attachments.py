"""Finds the paths of images in what the user typed, or dropped onto the terminal."""

import base64
import logging
import mimetypes
import os
import re
from pathlib import Path
from typing import Any

from tokenmill.cli.chat.clients import Content
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.resources import format_bytes

logger = logging.getLogger(__name__)

_SUFFIX = r"\.(?:png|jpe?g|webp|gif|bmp)"
# A terminal quotes a dropped path, or puts a backslash before its spaces.
_PATH = re.compile(
    rf"""(?<![^\s(])(?:(['"])(?P<quoted>[^'"\n]{{1,1024}}{_SUFFIX})\1"""
    rf"""|(?P<bare>(?:\\.|[^\s\\(]){{1,1024}}{_SUFFIX})(?=[,.;:?!)]*(?:\s|$)))""",
    re.IGNORECASE,
)
_MAX_IMAGE_BYTES = 20 * 2**20


def attach_images(text: str, document: str = "") -> tuple[Content, list[Path]]:
    """Each path of an image file that exists gives way to that image. `document` goes first."""
    paths: list[Path] = []

    def take(match: re.Match[str]) -> str:
        name = match["quoted"] or re.sub(r"\\(.)", r"\1", match["bare"])
        # Unlike pathlib's, these functions take any text without raising.
        if not os.path.isfile(name := os.path.expanduser(name)):  # noqa: PTH111, PTH113
            if "/" in name and "://" not in name:  # or the model would describe what it never saw
                logger.warning("There is no file %s, so its name is sent as text.", name)
            return match[0]
        paths.append(Path(name))
        return ""

    rest = "\n\n".join(filter(None, [document, _PATH.sub(take, text).strip(" ")]))
    if not paths:
        return rest, []
    return [*map(_image_part, paths), *([{"type": "text", "text": rest}] if rest else [])], paths


def _image_part(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > _MAX_IMAGE_BYTES:
        raise InvalidRequestError(f"{path} is over {format_bytes(_MAX_IMAGE_BYTES)}. Shrink it.")
    media_type = mimetypes.guess_type(path.name)[0] or f"image/{path.suffix[1:].lower()}"
    url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
