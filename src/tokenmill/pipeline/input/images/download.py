"""Fetches images from the hosts that the operator has named."""

import asyncio
from collections.abc import Sequence

import aiohttp
from yarl import URL

from tokenmill.core.budget import charge
from tokenmill.core.config import ModelConfig
from tokenmill.core.request import Image
from tokenmill.pipeline.input.images.refusals import check_file_size, refusal

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "tokenmill"}


async def download(images: Sequence[Image], config: ModelConfig) -> dict[str, bytes]:
    """By URL. All of them together have `media_timeout` seconds."""
    deadline = asyncio.get_running_loop().time() + config.media_timeout
    files: dict[str, bytes] = {}
    async with aiohttp.ClientSession(
        headers=_HEADERS, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
    ) as session:
        for url, image in {str(image.source): image for image in images}.items():
            try:
                async with asyncio.timeout_at(deadline):
                    files[url] = await _get(session, image, config)
            except TimeoutError:
                raise refusal(
                    image,
                    f"did not arrive within {config.media_timeout:g} seconds. Send it as a data "
                    "URL, or raise --media-timeout.",
                ) from None
            except aiohttp.ClientError as error:
                raise refusal(
                    image, f"could not be fetched ({type(error).__name__}). Check its URL."
                ) from None
    return files


async def _get(session: aiohttp.ClientSession, image: Image, config: ModelConfig) -> bytes:
    url, location = URL(), str(image.source).strip()
    for _ in range(1 + _MAX_REDIRECTS):
        url = _checked(image, url, location, config)
        async with session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                location = response.headers["Location"]
                continue
            if response.status != 200:
                raise refusal(
                    image, f"could not be fetched (status {response.status}). Check its URL."
                )
            check_file_size(image, response.content_length or 0, config)
            content = bytearray()
            async for piece in response.content.iter_any():
                check_file_size(image, len(content) + len(piece), config)
                charge(len(piece), "its images", image.field)
                content += piece
            return bytes(content)
    raise refusal(image, f"is behind more than {_MAX_REDIRECTS} redirects. Send its final URL.")


def _checked(image: Image, base: URL, location: str, config: ModelConfig) -> URL:
    """The client connects by this very object, so no second parser can read another host."""
    try:
        url = base.join(URL(location))
        names = {url.host, url.raw_host, f"{url.raw_host}:{url.port}"}
    except ValueError:
        raise refusal(image, "has a URL that is not valid. Correct it.") from None
    allowed = {domain.lower() for domain in config.allowed_media_domains}
    if url.scheme not in ("http", "https") or not names & allowed:
        raise refusal(
            image,
            f"{'redirects to' if base else 'is on'} the host {url.host_port_subcomponent!r:.80}, "
            "which the server may not fetch from. Send it as a data URL, or add the host to "
            "--allowed-media-domains.",
        )
    return url
