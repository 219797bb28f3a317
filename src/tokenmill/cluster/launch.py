"""Deploys a model's replicas on the Ray that we are connected to, and waits for them."""

import contextlib
import logging
import re
import secrets
import threading
import time
from dataclasses import replace
from pathlib import Path

import ray
from ray import serve

from tokenmill.cluster.deployment import bind_replicas
from tokenmill.cluster.remote import attach
from tokenmill.cluster.replica import ReplicaConfig
from tokenmill.cluster.resources import ReplicaResources
from tokenmill.cluster.source import Cluster
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError

_LOADING_S = 1800  # a download on each node included
_PRIVATE_PLACING_S = 5  # no node will join it
_DELETING_S = 10
_LAST_CALL_S = 2
_POLL_S = 0.2
_OWN_ERROR = re.compile(r"^tokenmill\.core\.errors\.\w+: (.+)", re.MULTILINE)


def launch(
    replica: ReplicaConfig, resources: ReplicaResources, cleanup: contextlib.ExitStack
) -> Cluster:
    config = replica.config
    _check_resources(config, resources)
    name = f"tokenmill-{secrets.token_hex(4)}"
    if config.ray_address:
        lease = ray.util.placement_group([{"memory": 1}])
        cleanup.callback(ray.util.remove_placement_group, lease)
        replicas = bind_replicas("engine", replace(replica, lease=lease), resources)
    else:  # Ray's own home is a temporary folder
        replicas = bind_replicas("engine", replica, resources, {"HOME": str(Path.home())})

    logging.getLogger("ray.serve").disabled = True  # we report on replicas ourselves
    serve.start(proxy_location="Disabled")
    # Memory on this machine must be free before another model takes it.
    cleanup.callback(_delete, name, must_wait=config.ray_address is None)
    target = serve.RunTarget(replicas, name, route_prefix=None)
    (handle,) = serve.run_many([target], wait_for_applications_running=False)
    cluster = attach(handle)
    cleanup.callback(cluster.close)
    wait_for_replicas(cluster, config, name, "engine")
    return cluster


def wait_for_replicas(cluster: Cluster, config: ModelConfig, app_name: str, name: str) -> None:
    start_s, (num_wanted, _) = time.monotonic(), config.replica_range
    while len(cluster.replicas) < num_wanted:
        app = serve.status().applications[app_name]
        message = app.deployments[name].message if name in app.deployments else ""
        if "failed to start" in message or app.status == "DEPLOY_FAILED":
            trace = re.sub(r"\x1b\[\d+m", "", message or app.message).strip()
            cause = own[1] if (own := _OWN_ERROR.search(trace)) else trace.rpartition("\n")[2]
            raise LoadError(f"A replica cannot load {config.model}. {cause}")
        waited_s = time.monotonic() - start_s
        if "to be scheduled" in message and waited_s > config.cluster_timeout:
            raise LoadError(f"Ray has no room for a replica of {config.model}. {message}")
        if waited_s > _LOADING_S:
            raise LoadError(
                f"After {_LOADING_S} s, {len(cluster.replicas)} of {num_wanted} replicas of "
                f"{config.model} are up. Ray's logs have the cause. {message}"
            )
        time.sleep(_POLL_S)


def _check_resources(config: ModelConfig, resources: ReplicaResources) -> None:
    """Serve would wait for ever. Asking also makes a cluster that can grow do so."""
    num_replicas, _ = config.replica_range
    timeout_s = config.cluster_timeout if config.ray_address else _PRIVATE_PLACING_S
    trial = ray.util.placement_group([resources.bundle] * num_replicas)
    try:
        if not trial.wait(timeout_s):
            raise LoadError(
                f"In {timeout_s:g} s, Ray found no room for {num_replicas} replicas of "
                f"{config.model}, each with {resources}. Ask for less, or add nodes. If nodes are "
                "on their way, raise --cluster-timeout."
            )
    finally:
        ray.util.remove_placement_group(trial)


def _delete(name: str, must_wait: bool) -> None:
    """With a deadline, since the cluster may be gone.

    The thread stops asking in time: a call after Ray's shutdown ends the process without a word.
    """
    deadline_s = time.monotonic() + _DELETING_S

    def delete() -> None:
        with contextlib.suppress(Exception):
            serve.delete(name, _blocking=False)
            while must_wait and time.monotonic() < deadline_s:
                if name not in serve.status().applications:
                    return
                time.sleep(_POLL_S)

    deleting = threading.Thread(target=delete, daemon=True)
    deleting.start()
    deleting.join(_DELETING_S + _LAST_CALL_S)
