"""GET /v1/models."""

from starlette.requests import Request as HttpRequest

from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.api.http import catalog_of
from tokenmill.server.api.wire import Json


async def list_models(http: HttpRequest) -> Json:
    return {"object": "list", "data": [_card(card) for card in await catalog_of(http).cards()]}


async def retrieve_model(http: HttpRequest) -> Json:
    return _card(await catalog_of(http).card(http.path_params["name"]))


def _card(card: ModelInfo) -> Json:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created_at,
        "owned_by": "tokenmill",
        "root": card.origin,
        "parent": None,
        "revision": card.commit,
        "max_model_len": card.max_model_len,
        "aliases": card.aliases,
        "loaded": card.is_loaded,
    }
