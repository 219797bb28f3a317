"""Turns a reply's Markdown into HTML that is safe to put in the page."""

import functools
from collections.abc import Callable

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.budget import scratch
from tokenmill.server.api.http import off_loop
from tokenmill.server.api.wire import Json, WireModel

_MAX_CHARACTERS = 100_000  # the page shows a longer reply as plain text
_BYTES_PER_CHARACTER = 2000  # for time: the worst texts take about 10 µs a character
_TAGS = {
    *("a", "blockquote", "br", "code", "em", "hr", "p", "pre", "s", "strong"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "li", "ol", "ul"),
    *("table", "tbody", "td", "th", "thead", "tr"),
}


class MarkdownBody(WireModel):
    text: str = Field(max_length=_MAX_CHARACTERS)


async def render_markdown(body: MarkdownBody, http: HttpRequest) -> Response:
    def render() -> Json:
        with scratch(_BYTES_PER_CHARACTER * len(body.text), "rendering Markdown", "text"):
            return {"html": _renderer()(body.text)}

    return await off_loop(render)


@functools.cache
def _renderer() -> Callable[[str], str]:
    import nh3
    from markdown_it import MarkdownIt

    # Markup stays text. An image becomes a link, or a reply could make the browser call a host.
    parser = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")
    sanitizer = nh3.Cleaner(
        tags=_TAGS,
        attributes={"a": {"href", "title"}, "ol": {"start"}},
        set_tag_attribute_values={"a": {"target": "_blank"}},
        url_schemes={"http", "https", "mailto"},
    )
    return lambda text: sanitizer.clean(parser.render(text))
