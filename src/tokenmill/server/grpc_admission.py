"""What every gRPC call passes before its method. Importing this takes the `triton` extra."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from urllib.parse import unquote

from starlette.exceptions import HTTPException

from tokenmill.core.budget import RequestBudget
from tokenmill.server.keys import Keys
from tokenmill.server.monitor import Monitor
from tokenmill.server.request_tracker import RequestTracker
from tokenmill.upstreams.kserve.protobuf import grpc

_OPEN_METHODS = ("ServerLive", "ServerReady")


class AdmissionInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, keys: Keys, monitor: Monitor) -> None:
        self._keys = keys
        self._monitor = monitor

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        handler, method = await continuation(details), details.method.rpartition("/")[2]
        if handler is not None and method not in _OPEN_METHODS:
            try:
                self._keys.check(details.invocation_metadata)
            except HTTPException as refusal:
                return self._refusing(method, refusal)
        return handler

    @contextlib.contextmanager
    def admit(self, method: str, context: Any) -> Iterator[RequestBudget]:
        """Around one request to a model, of which a stream can hold many."""
        with self._track(method, context) as tracker:
            tracker.client_id = self._keys.check(context.invocation_metadata())
            tracker.admit()
            yield tracker.budget
            tracker.end(200)

    def _refusing(self, method: str, refusal: HTTPException) -> Any:
        async def refuse(requests: object, context: Any) -> None:
            with self._track(method, context) as tracker:
                tracker.end(refusal.status_code)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, refusal.detail)

        # On the wire, this kind can answer any call, and it reads no message first.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _track(
        self, method: str, context: Any
    ) -> contextlib.AbstractContextManager[RequestTracker]:
        address = unquote(context.peer()).partition(":")[2].rpartition(":")[0]  # ipv6:[::1]:5
        request_id = dict(context.invocation_metadata()).get("x-request-id")
        return self._monitor.track("gRPC", method, address.strip("[]"), request_id)
