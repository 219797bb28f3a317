"""`GET /cluster`."""

from starlette.requests import Request as HttpRequest

from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.openai.routes import DIALECT as OPENAI
from tokenmill.server.api.wire import Json


async def list_replicas(http: HttpRequest) -> Json:
    """The replicas of the loaded models, and how many requests each is running."""
    replicas = [
        {
            "id": replica.identity.id,
            "model": model.name,
            "node": replica.identity.node,
            "pid": replica.identity.pid,
            "running": replica.num_running,
            "draining": replica.is_draining,
        }
        for model in http.app.state.models.loaded()
        for replica in getattr(model.source, "replicas", ())
    ]
    return {"replicas": replicas}


CLUSTER = Dialect("Cluster", [Endpoint("GET", "/cluster", list_replicas)], OPENAI.error_response)
