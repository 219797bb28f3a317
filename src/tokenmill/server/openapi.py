"""The OpenAPI schema. It is built when it is asked for, since that builds every body's model."""

import functools
from collections.abc import Sequence
from importlib.metadata import version

from pydantic.json_schema import models_json_schema
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route, compile_path

from tokenmill.server.api.http import json_response
from tokenmill.server.api.wire import Json
from tokenmill.server.routing import Offer, Router

_RESPONSES = {
    "200": {"description": "The reply, whole or streamed."},
    "default": {"description": "An error, in the dialect's own shape."},
}


def schema_route(router: Router) -> Route:
    build_once = functools.cache(lambda: _schema(router))

    def show_schema(http: HttpRequest) -> Response:
        servers = [{"url": http.scope.get("root_path") or "/"}]  # where the app is mounted
        return json_response(build_once() | {"servers": servers})

    return Route("/openapi.json", show_schema)


def _schema(router: Router) -> Json:
    bodies = {o.endpoint.body: None for offers in router.offers.values() for o in offers}
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies if body],
        ref_template="#/components/schemas/{model}",
    )
    reference_of: dict[type, Json] = {body: schema for (body, _), schema in references.items()}
    paths: dict[str, Json] = {}
    for (path, method), offers in router.offers.items():
        _, template, parameters = compile_path(path)
        operation = _operation(offers, list(parameters), reference_of)
        paths.setdefault(template, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenmill", "version": version("tokenmill")},
        "paths": paths,
        "components": {"schemas": definitions.get("$defs", {})},
    }


def _operation(
    offers: Sequence[Offer], path_parameters: Sequence[str], reference_of: dict[type, Json]
) -> Json:
    operation: Json = {
        "tags": [offer.dialect.name for offer in offers],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in path_parameters
        ],
        "responses": _RESPONSES,
    }
    if forms := [reference_of[offer.endpoint.body] for offer in offers if offer.endpoint.body]:
        schema = forms[0] if len(forms) == 1 else {"anyOf": forms}
        content = {"application/json": {"schema": schema}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation
