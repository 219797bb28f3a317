"""Our router and our scaling policy, for Ray Serve. It copies this module, globals and all."""

from typing import Any

from ray.serve.config import AutoscalingContext
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class DirectRouter(RequestRouter):  # type: ignore[misc]
    """Tells the front end of Serve's replicas, and sends each call to the one that it names."""

    def initialize_state(self, **kwargs: Any) -> None:
        from tokenmill.cluster.remote import CLUSTERS  # the real one, and not a copy

        self._cluster = CLUSTERS[self.app_name, kwargs["deployment"]]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        listed = {replica.replica_id.unique_id for replica in replicas}
        # These must still hear when a client hangs up.
        draining = [
            replica
            for id, replica in self.curr_replicas.items()
            if id.unique_id not in listed and self._cluster.is_linked(id.unique_id)
        ]
        super().update_replicas(replicas + draining)
        self._cluster.follow(listed)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """A call for a replica that is gone goes to any other, which refuses it."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        wanted = pending_request.args[0]
        named = [
            replica for replica in candidate_replicas if replica.replica_id.unique_id == wanted
        ]
        return [named or candidate_replicas[:1]]


def scale_by_jobs(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Serve's own policy would count links. It still applies its delays and bounds to ours."""
    jobs_by_replica = (context.aggregated_metrics or {}).get("jobs")
    if not jobs_by_replica:
        return context.target_num_replicas, {}
    return sum(jobs_by_replica.values()) / context.config.target_ongoing_requests, {}
