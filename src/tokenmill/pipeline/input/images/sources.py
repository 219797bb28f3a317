"""Gets the file that an image's URL stands for, from the places that the operator allows."""

import binascii
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from tokenmill.core.budget import charge, scratch, wait_for
from tokenmill.core.config import ModelConfig
from tokenmill.core.request import Image
from tokenmill.pipeline.input.images.refusals import check_file_size, refusal

_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_FILE_URL = re.compile(r"\s*file://(?:localhost)?(/(?!.*%00)[^\0\ud800-\udfff]*)$", re.IGNORECASE)
_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_files(images: Sequence[Image], config: ModelConfig) -> list[Image]:
    """Gives each image that has a URL its file's content instead."""
    remote = [i for i in images if isinstance(i.source, str) and _WEB_URL.match(i.source)]
    downloaded = {}
    if remote:
        from tokenmill.pipeline.input.images.download import download  # brings an HTTP client

        urls = tuple(image.source for image in remote)
        downloaded = wait_for(urls, functools.partial(download, remote, config))
    return [replace(image, source=_read(image, downloaded, config)) for image in images]  # type: ignore[arg-type]


def _read(image: Image, downloaded: dict[str, bytes], config: ModelConfig) -> object:
    source = image.source
    if isinstance(source, bytes):
        check_file_size(image, len(source), config)
    if not isinstance(source, str):
        return source
    if source in downloaded:
        return downloaded[source]
    if header := _DATA_URL.match(source):
        return _read_data(image, source, header, config)
    if local := _FILE_URL.match(source):
        return _read_local(image, unquote(local[1]), config)
    raise refusal(
        image,
        "has no URL that is known here. Send one like data:image/png;base64,iVBOR..., or for a "
        "file inside --allowed-local-media-path, one like file:///srv/pictures/a.png.",
    )


def _read_data(image: Image, url: str, header: re.Match[str], config: ModelConfig) -> bytes:
    """Takes base64 as people paste it: in lines, without padding, or in the alphabet for URLs."""
    num_characters = len(url) - header.end()
    check_file_size(image, num_characters // 3, config)  # even if every byte is an escape
    charge(num_characters * 3 // 4, "its images", image.field)
    with scratch(3 * num_characters, "its images", image.field):
        content = unquote_to_bytes(url[header.end() :].encode(errors="replace"))
        if header[1].lower().endswith("base64"):
            digits = content.translate(_FROM_URL_SAFE, b" \t\r\n=")
            try:
                content = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
            except binascii.Error:
                raise refusal(image, "is not valid base64. Encode the file again.") from None
    check_file_size(image, len(content), config)
    return content


def _read_local(image: Image, name: str, config: ModelConfig) -> bytes:
    """One answer for every path that fails, so that none tells what lies outside the folder."""
    if config.allowed_local_media_path is None:
        raise refusal(
            image,
            "is a local file. Send it as a data URL, or start the server with "
            "--allowed-local-media-path.",
        )
    try:
        path = Path(os.path.realpath(name))
        if path.is_relative_to(Path(config.allowed_local_media_path).resolve()) and path.is_file():
            check_file_size(image, num_bytes := path.stat().st_size, config)
            charge(num_bytes, "its images", image.field)
            with path.open("rb") as file:
                return file.read(num_bytes)
    except OSError:
        pass
    raise refusal(image, "is not a file that can be read inside --allowed-local-media-path.")
