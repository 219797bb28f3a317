"""vLLM's routes that load and unload LoRA adapters."""

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from tokenmill.server.api.dialect import Endpoint
from tokenmill.server.api.http import catalog_of, server_config
from tokenmill.server.api.wire import WireModel


class LoadAdapterBody(WireModel):
    lora_name: str
    lora_path: str
    load_inplace: bool = False
    base_model_name: str | None = None  # by default, the first model


class UnloadAdapterBody(WireModel):
    lora_name: str
    lora_int_id: int | None = None  # has no effect


async def load_adapter(body: LoadAdapterBody, http: HttpRequest) -> Response:
    _check_allowed(http)
    await catalog_of(http).load_adapter(
        body.lora_name, body.lora_path, body.base_model_name, body.load_inplace
    )
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def unload_adapter(body: UnloadAdapterBody, http: HttpRequest) -> Response:
    _check_allowed(http)
    catalog_of(http).unload_adapter(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _check_allowed(http: HttpRequest) -> None:
    if not server_config(http).allowed_lora_paths:
        raise HTTPException(
            403, "This server's adapters are fixed. To change them, give it --allowed-lora-paths."
        )


ENDPOINTS = [
    Endpoint("POST", "/v1/load_lora_adapter", load_adapter, LoadAdapterBody),
    Endpoint("POST", "/v1/unload_lora_adapter", unload_adapter, UnloadAdapterBody),
]
