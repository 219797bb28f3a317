"""The server as an application of Ray Serve, for `serve run` and KubeRay."""

import asyncio
import gc
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ray import serve

from tokenmill.cluster.connect import assemble, locate_without_weights, pin
from tokenmill.cluster.deployment import bind_replicas
from tokenmill.cluster.launch import wait_for_replicas
from tokenmill.cluster.ports import listen_only_on_node_address
from tokenmill.cluster.remote import attach
from tokenmill.cluster.replica import ReplicaConfig
from tokenmill.cluster.resources import ReplicaResources
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError, LoadError
from tokenmill.core.server_config import ListenerConfig
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.loader import load as loader
from tokenmill.loader.adapters import StartingAdapters, store_for_replicas
from tokenmill.loader.preflight import check_before_loading
from tokenmill.server.app import App, build_app
from tokenmill.server.settings import Settings, read_settings, read_untyped

_MAX_REQUESTS = 100_000  # the app has its own limit, and answers past it in the client's dialect
_SERVES_BUSINESS = {"ray_address", *(field.name for field in fields(ListenerConfig))}


def build(args: dict[str, Any]) -> Any:
    """`args` has `model` (one, or a list), `config`, and any setting of `tokenmill serve`."""
    given = dict(args)
    models, path = given.pop("model", []), given.pop("config", None)
    for name in given.keys() & _SERVES_BUSINESS:
        raise LoadError(f"{name} is no setting of this application. Give it to Ray Serve.")
    settings = read_settings(
        [models] if isinstance(models, str) else models, read_untyped(given), path
    )
    if not settings.models:
        raise LoadError("Name a model, or a config file that names one.")

    hosted, engines = [], {}
    for number, (config, hosting) in enumerate(settings.models, 1):
        if "://" not in config.model:
            config = _resolve(config)
            engines[config.served_model_name] = bind_replicas(
                f"engine-{number}",
                ReplicaConfig(loader.load, config),
                ReplicaResources.on_cluster(config),
            )
        hosted.append((config, replace(hosting, keep_loaded=True)))
    front_end = serve.deployment(
        serve.ingress()(FrontEnd),
        name="front-end",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_MAX_REQUESTS,
        logging_config={"enable_access_log": False},
    )
    return front_end.bind(replace(settings, models=hosted), engines)


def _resolve(config: ModelConfig) -> ModelConfig:
    """Once, so that front ends and replicas that start later load the same files."""
    name = config.served_model_name or config.model
    config = replace(config, served_model_name=name, replicas=config.replicas or 1)
    check_before_loading(config)
    checkpoint = locate_without_weights(config, lambda found: loader.find_spec(config, found))
    loader.find_spec(config, checkpoint)
    return pin(config, checkpoint)


class FrontEnd:
    def __init__(self, settings: Settings, engines: Mapping[str | None, Any]) -> None:
        listen_only_on_node_address()
        self._engines = engines  # their handles, by the model's name
        self._app = build_app(settings, self._load)

    async def __serve_build_asgi_app__(self) -> App:
        await asyncio.to_thread(self._app.models.start)
        gc.freeze()
        return self._app

    async def check_health(self) -> None:
        if not self._app.models.is_alive:
            raise EngineStoppedError("The front end has stopped.")

    def _load(self, config: ModelConfig, budget: MemoryBudget | None) -> loader.Loaded:
        if not config.is_replicated:
            return loader.load(config, budget)
        handle = self._engines[config.served_model_name]
        cluster = attach(handle)
        try:
            wait_for_replicas(cluster, config, handle.app_name, handle.deployment_name)
        except LoadError:
            if not cluster.replicas:  # a front end must be able to restart while some are missing
                raise
        checkpoint = locate_without_weights(config, vet=lambda found: None)
        loaded = loader.Loaded(*assemble(config, checkpoint, cluster))
        store = store_for_replicas(config, vet=lambda found: None)
        StartingAdapters.find(config).attach(loaded.model, store)
        return loaded
