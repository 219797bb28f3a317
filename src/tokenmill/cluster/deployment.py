"""Describes a model's replicas to Ray Serve."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig

from tokenmill.cluster.hooks import DirectRouter, scale_by_jobs
from tokenmill.cluster.replica import EngineReplica, ReplicaConfig
from tokenmill.cluster.resources import ReplicaResources
from tokenmill.core.config import ModelConfig

_DRAIN_S = 600  # after that the replica is killed, and what is left of its jobs moves
_SCALE_UP_DELAY_S = 3
_LOAD_WINDOW_S = 5
_MAX_CALLS = 10_000  # two for each front end; the engine has the queue
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # nothing of ours blocks the loop
}


def bind_replicas(
    name: str,
    replica: ReplicaConfig,
    resources: ReplicaResources,
    environment: Mapping[str, str] = {},
) -> Any:
    config = replica.config
    deployment = serve.deployment(
        EngineReplica,
        name=name,
        ray_actor_options={
            "num_cpus": resources.num_cpus,
            "num_gpus": resources.num_gpus,
            "memory": resources.memory_bytes,
            "runtime_env": {"env_vars": {**_ENVIRONMENT, **environment}},
        },
        request_router_config=RequestRouterConfig(
            request_router_class=DirectRouter, request_router_kwargs={"deployment": name}
        ),
        max_ongoing_requests=_MAX_CALLS,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=_DRAIN_S,
        logging_config={"enable_access_log": False},
        **_scaling(config),
    )
    single = replace(config, replicas=None, max_replicas=None, ray_address=None)
    # Files that only the front end needs.
    single = replace(single, chat_template=None, generation_config="auto")
    return deployment.bind(replace(replica, config=replace(single, threads=resources.num_threads)))


def _scaling(config: ModelConfig) -> dict[str, Any]:
    least, most = config.replica_range
    if least == most:
        return {"num_replicas": least}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        scaling = AutoscalingConfig(
            min_replicas=least,
            max_replicas=most,
            target_ongoing_requests=config.requests_per_replica,
            policy=AutoscalingPolicy(policy_function=scale_by_jobs),
            upscale_delay_s=_SCALE_UP_DELAY_S,
            downscale_delay_s=config.scale_down_delay,
            look_back_period_s=_LOAD_WINDOW_S,
            metrics_interval_s=1,  # its successor is not read yet
        )
    return {"autoscaling_config": scaling}
