"""GET /v1/models."""

from fastapi import APIRouter
from fastapi import Request as HttpRequest

from tokenmill.dialects.http import Json, find_model, served_models
from tokenmill.text.model import Model

router = APIRouter()


@router.get("/v1/models")
async def list_models(http: HttpRequest) -> Json:
    return {"object": "list", "data": [_card(model) for model in served_models(http)]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, http: HttpRequest) -> Json:
    return _card(find_model(http, name))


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
