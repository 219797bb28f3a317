"""All of the dialect's routes."""

from starlette.requests import Request as HttpRequest

from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.openai import models, tokens
from tokenmill.server.api.openai.chat import ChatBody, create_chat_completion
from tokenmill.server.api.openai.completions import CompletionBody, create_completion
from tokenmill.server.api.openai.errors import error_response
from tokenmill.server.api.openai.responses import handlers as responses
from tokenmill.server.api.openai.responses.body import ResponseBody
from tokenmill.server.api.pooling.openai import EmbeddingsBody, create_embeddings
from tokenmill.server.api.wire import Json


def _is_chat(http: HttpRequest, fields: Json) -> bool:
    return "messages" in fields


DIALECT = Dialect(
    name="OpenAI",
    endpoints=[
        Endpoint("POST", "/v1/chat/completions", create_chat_completion, ChatBody),
        Endpoint("POST", "/v1/completions", create_completion, CompletionBody),
        Endpoint("POST", "/v1/responses", responses.create_response, ResponseBody),
        Endpoint("GET", "/v1/responses/{id}", responses.retrieve_response),
        Endpoint("DELETE", "/v1/responses/{id}", responses.delete_response),
        Endpoint("POST", "/v1/embeddings", create_embeddings, EmbeddingsBody),
        Endpoint("GET", "/v1/models", models.list_models),
        Endpoint("GET", "/v1/models/{name:path}", models.retrieve_model),
        Endpoint("POST", "/tokenize", tokens.tokenize, tokens.TokenizeBody),
        Endpoint("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeBody),
        Endpoint("GET", "/tokenizer_info", tokens.describe_tokenizer),
        # Some clients post a chat to whichever URL they were given.
        Endpoint("POST", "/", create_chat_completion, ChatBody, when=_is_chat),
        Endpoint("POST", "/generate", create_chat_completion, ChatBody, when=_is_chat),
    ],
    error_response=error_response,
    prefixes=("",),
)
