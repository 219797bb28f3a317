"""All of the dialect's routes, and the shape of their errors."""

from typing import NoReturn

from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.failures import Failure
from tokenmill.server.api.http import health, json_response
from tokenmill.server.api.ollama import embeddings, models
from tokenmill.server.api.ollama.bodies import OllamaChatBody, OllamaGenerateBody
from tokenmill.server.api.ollama.generation import generate
from tokenmill.server.api.ollama.pull import PullBody, pull
from tokenmill.server.api.wire import Json

# Of Ollama, whose API this follows. Clients refuse a server whose version is too low.
API_VERSION = "0.24.0"
_OLLAMA_PORT = 11434


async def show_version(http: HttpRequest) -> Json:
    return {"version": API_VERSION}


async def show_running(http: HttpRequest) -> Response:
    return PlainTextResponse("Ollama is running", (await health(http)).status_code)


async def refuse_change(http: HttpRequest) -> NoReturn:
    raise InvalidRequestError(
        "Tokenmill only reads the stores of models. Make this change with Ollama itself, or with "
        "`hf cache` for a model from Hugging Face."
    )


def _expects_ollama(http: HttpRequest, fields: Json) -> bool:
    """Some clients look for those words. A browser gets the playground."""
    is_browser = "text/html" in http.headers.get("accept", "")
    return http.headers.get("host", "").endswith(f":{_OLLAMA_PORT}") and not is_browser


def _error_response(failure: Failure) -> Response:
    return json_response({"error": failure.message}, failure.status)


DIALECT = Dialect(
    name="Ollama",
    endpoints=[
        Endpoint("POST", "/api/chat", generate, OllamaChatBody),
        Endpoint("POST", "/api/generate", generate, OllamaGenerateBody),
        Endpoint("POST", "/api/embed", embeddings.embed, embeddings.OllamaEmbedBody),
        Endpoint("POST", "/api/embeddings", embeddings.embed_one, embeddings.OllamaEmbeddingsBody),
        Endpoint("GET", "/api/tags", models.list_models),
        Endpoint("GET", "/api/ps", models.list_loaded_models),
        Endpoint("POST", "/api/show", models.show_model, models.NamedBody),
        Endpoint("POST", "/api/pull", pull, PullBody),
        Endpoint("GET", "/api/version", show_version),
        Endpoint("GET", "/", show_running, when=_expects_ollama),
        Endpoint("POST", "/api/create", refuse_change),
        Endpoint("POST", "/api/copy", refuse_change),
        Endpoint("POST", "/api/push", refuse_change),
        Endpoint("DELETE", "/api/delete", refuse_change),
    ],
    error_response=_error_response,
    prefixes=("/api",),
)
