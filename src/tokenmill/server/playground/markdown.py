"""Turns a reply's Markdown into HTML that is safe to put in the page."""

import functools
import re
from collections.abc import Callable

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.budget import scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.api.http import off_loop
from tokenmill.server.api.wire import Json, WireModel

_MAX_CHARACTERS = 100_000  # the page shows a longer reply as plain text
_MAX_CELLS = 20_000
_MAX_NESTING = 20  # each open bracket takes time by this depth
_BYTES_PER_PIECE = 2000  # a character or a cell. For time: the worst take about 20 µs each.
_TAGS = {
    *("a", "blockquote", "br", "code", "em", "hr", "p", "pre", "s", "strong"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "li", "ol", "ul"),
    *("table", "tbody", "td", "th", "thead", "tr"),
}


class MarkdownBody(WireModel):
    text: str = Field(max_length=_MAX_CHARACTERS)


async def render_markdown(body: MarkdownBody, http: HttpRequest) -> Response:
    def render() -> Json:
        if (num_cells := _most_cells(body.text)) > _MAX_CELLS:
            raise InvalidRequestError(
                f"Its tables have over {_MAX_CELLS} cells. Send less.", "text"
            )
        num_bytes = _BYTES_PER_PIECE * (len(body.text) + num_cells)
        with scratch(num_bytes, "rendering Markdown", "text"):
            return {"html": _renderer()(body.text)}

    return await off_loop(render)


def _most_cells(text: str) -> int:
    """A short row is padded to its table's width, so a few characters can make many cells."""
    num_cells = num_columns = 0
    for line in re.split(r"\r\n?|\n", text):
        if not line.strip(" \t"):
            num_columns = 0
        elif "|" in line and not line.strip("|-: \t>"):  # the rule under a table's head
            num_columns = max(num_columns, line.count("|") + 1)
        num_cells += num_columns
    return num_cells


@functools.cache
def _renderer() -> Callable[[str], str]:
    import nh3
    from markdown_it import MarkdownIt

    # Markup stays text. An image becomes a link, or a reply could make the browser call a host.
    # A link's definition stays text too, since each use of it would repeat its whole address.
    options = {"html": False, "breaks": True, "maxNesting": _MAX_NESTING}
    parser = MarkdownIt("js-default", options).disable(["image", "reference"])
    sanitizer = nh3.Cleaner(
        tags=_TAGS,
        attributes={"a": {"href", "title"}, "ol": {"start"}},
        set_tag_attribute_values={"a": {"target": "_blank"}},
        url_schemes={"http", "https", "mailto"},
    )
    return lambda text: sanitizer.clean(parser.render(text))
