"""Errors that say which image is at fault."""

from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Image
from tokenmill.core.resources import format_bytes


def refusal(image: Image, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"The image at {image.place} {fault}", image.field, "invalid_image")


def check_file_size(image: Image, num_bytes: int, config: ModelConfig) -> None:
    if num_bytes > config.max_image_bytes:
        raise refusal(
            image,
            f"is larger than {format_bytes(config.max_image_bytes)}. Shrink it, or raise "
            "--max-image-size.",
        )
