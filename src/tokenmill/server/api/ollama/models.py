"""Finding a model, and GET /api/tags, GET /api/ps and POST /api/show."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from typing import ClassVar, Literal

from starlette.requests import Request as HttpRequest

from tokenmill.checkpoints.summary import ModelSummary
from tokenmill.core.errors import InvalidRequestError, UnknownModelError
from tokenmill.core.pooling import WRONG_TASK, Task
from tokenmill.pipeline.features import Features
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.api.http import catalog_of, find_model
from tokenmill.server.api.ollama.options import ModelBody
from tokenmill.server.api.ollama.rendering import Stopwatch, timestamp
from tokenmill.server.api.wire import Json, WireModel

_NEVER_S = 200 * 365 * 86_400  # clients show a time so far off as "Forever"
_INFILL_MARK = "{# Fills in the middle, given a .Suffix #}"  # Continue looks for that word


class NamedBody(WireModel):
    ignored_fields: ClassVar = frozenset({"verbose", "system", "template", "options"})

    model: str = ""
    name: str = ""  # the older spelling

    @property
    def model_name(self) -> str:
        return self.model or self.name


@contextlib.contextmanager
def naming(name: str, task: Task | None = None) -> Iterator[None]:
    """Clients match the first words of these errors."""
    try:
        yield
    except UnknownModelError as error:
        message = f"model '{name:.200}' not found. {error}"
        raise UnknownModelError(message, error.field, error.code) from None
    except InvalidRequestError as error:
        if error.code != WRONG_TASK:
            raise
        message = f'"{name}" does not support {"embeddings" if task == "embed" else task}. {error}'
        raise InvalidRequestError(message, error.field, error.code) from None


async def lease(
    http: HttpRequest, body: ModelBody, stopwatch: Stopwatch, task: Task | None
) -> Pipeline:
    with naming(body.model, task):
        model = await find_model(http, body.model, task)
    stopwatch.loaded = time.monotonic_ns()
    if (seconds := body.keep_alive_s) is not None:
        catalog_of(http).keep_alive(model.name, seconds if math.isfinite(seconds) else None)
    return model


async def load_or_unload(http: HttpRequest, body: ModelBody) -> Literal["load", "unload"]:
    """All that a request without any input asks for."""
    if body.keep_alive_s != 0:
        await lease(http, body, Stopwatch(), None)
        return "load"
    with naming(body.model):
        await catalog_of(http).describe(body.model)
    catalog_of(http).keep_alive(body.model, 0)
    return "unload"


async def list_models(http: HttpRequest) -> Json:
    """An alias is listed as a model, as a copy is in Ollama."""
    return {
        "models": [
            _listed(name, summary)
            | {"modified_at": _modified_at(info, summary), "size": summary.size_bytes}
            for info, summary in await catalog_of(http).list_summaries()
            for name in (info.name, *(a for a in info.aliases if not info.name.startswith(f"{a}:")))
        ]
    }


async def list_loaded_models(http: HttpRequest) -> Json:
    return {
        "models": [
            _listed(info.name, summary) | _residence(info, summary)
            for info, summary in await catalog_of(http).list_summaries()
            if info.is_loaded
        ]
    }


async def show_model(body: NamedBody, http: HttpRequest) -> Json:
    with naming(body.model_name):
        info = await catalog_of(http).describe(body.model_name)
        summary, features = await catalog_of(http).examine(body.model_name)
    architecture = summary.family or "unknown"
    return {
        "details": _details(summary),
        "model_info": {
            "general.architecture": architecture,
            "general.basename": info.name.removesuffix(":latest").rpartition("/")[2],
            "general.parameter_count": summary.num_parameters,
            f"{architecture}.context_length": features.max_model_len,
            f"{architecture}.embedding_length": summary.hidden_size,
        },
        "capabilities": features.capabilities,
        "template": _INFILL_MARK * ("insert" in features.capabilities) + features.template,
        "system": features.system_prompt,
        "parameters": _parameters(features),
        "modelfile": f"FROM {info.name}\n",
        "modified_at": _modified_at(info, summary),
    }


def _listed(name: str, summary: ModelSummary) -> Json:
    """Clients add the default tag to a name that has none before they look it up."""
    name += "" if ":" in name else ":latest"
    return {"name": name, "model": name, "digest": summary.digest, "details": _details(summary)}


def _modified_at(info: ModelInfo, summary: ModelSummary) -> str:
    return timestamp(summary.modified_at or info.created_at)


def _residence(info: ModelInfo, summary: ModelSummary) -> Json:
    size_bytes = info.memory_bytes or summary.size_bytes
    return {
        "size": size_bytes,
        "size_vram": size_bytes if info.is_on_gpu else 0,
        "expires_at": timestamp(info.unloads_at or time.time() + _NEVER_S),
        "context_length": info.max_model_len,
    }


def _details(summary: ModelSummary) -> Json:
    return {
        "parent_model": "",
        "format": summary.format,
        "family": summary.family,
        "families": [summary.family] if summary.family else [],
        "parameter_size": summary.parameter_size,
        "quantization_level": summary.quantization,
    }


def _parameters(features: Features) -> str:
    values: list[tuple[str, object]] = [("num_ctx", features.max_model_len)]
    values += [(name.replace("repetition", "repeat"), v) for name, v in features.sampling.items()]
    values += [("stop", stop) for stop in features.stop_strings]
    return "\n".join(f"{name:<30} {json.dumps(v, ensure_ascii=False)}" for name, v in values)
