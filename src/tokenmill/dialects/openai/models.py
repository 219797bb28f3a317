"""GET /v1/models."""

from starlette.requests import Request as HttpRequest

from tokenmill.dialects.http import find_model, served_models
from tokenmill.dialects.wire import Json
from tokenmill.text.model import Model


async def list_models(http: HttpRequest) -> Json:
    return {"object": "list", "data": [_card(model) for model in served_models(http)]}


async def retrieve_model(http: HttpRequest) -> Json:
    return _card(find_model(http, http.path_params["name"]))


def _card(model: Model) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": model.loaded_at,
        "owned_by": "tokenmill",
        "root": model.origin,
        "parent": None,
        "revision": model.commit,
        "max_model_len": model.source.max_model_len,
    }
