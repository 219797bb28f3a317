"""Serves the page at / to browsers, and its files under /playground/."""

from importlib import resources
from pathlib import PurePosixPath

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.openai.routes import DIALECT as OPENAI
from tokenmill.server.playground.markdown import MarkdownBody, render_markdown

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Even if a model's output did become markup, it could run nothing and reach nobody.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _serve(name: str) -> Response:
    for file in (resources.files(__package__) / "static").iterdir():
        if file.name == name:
            media_type = _MEDIA_TYPES[PurePosixPath(name).suffix]
            return Response(file.read_bytes(), media_type=media_type, headers=_HEADERS)
    raise HTTPException(404, "The playground has no such file.")


def show_playground(http: HttpRequest) -> Response:
    return _serve("index.html")


def send_playground_file(http: HttpRequest) -> Response:
    return _serve(http.path_params["name"])


def _is_browser(http: HttpRequest, fields: object) -> bool:
    return "text/html" in http.headers.get("accept", "")


PLAYGROUND = Dialect(
    "Playground",
    [
        Endpoint("GET", "/", show_playground, when=_is_browser),
        Endpoint("POST", "/playground/markdown", render_markdown, MarkdownBody),
        Endpoint("GET", "/playground/{name}", send_playground_file),
    ],
    OPENAI.error_response,
)
