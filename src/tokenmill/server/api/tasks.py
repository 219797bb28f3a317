"""Matches what a request asks for, such as a vector, with the models that can give it."""

from collections.abc import Sequence

from tokenmill.core.errors import UnknownModelError
from tokenmill.core.pooling import Task, can_do, wrong_task
from tokenmill.server.api.catalog import Catalog, ModelInfo, list_names


async def choose_model(catalog: Catalog, task: Task) -> str | None:
    """For a request that names none. None leaves it to the catalog's default."""
    if catalog.offers_downloaded:
        return _only_model(await catalog.list_models(), task)
    if task in (catalog.default_tasks or ["chat"]):
        return None
    models = await catalog.list_models()
    for info in sorted(models, key=lambda info: info.tasks is None):  # these need a download
        if task in (info.tasks or (await catalog.examine(info.name))[1].tasks):
            return info.name
    return next((info.name for info in models if can_do(info.tasks or (), task)), None)


async def check_task(catalog: Catalog, name: str, tasks: Sequence[Task], task: Task) -> None:
    if not can_do(tasks, task):
        others = _made_for(await catalog.list_models(), task)
        cure = f"Use {list_names(others)}." if others else f"Serve a model that can {task}."
        raise wrong_task(name, tasks, task, cure)


def _only_model(models: Sequence[ModelInfo], task: Task) -> str | None:
    """If the first of several were taken, a download would change an index's vectors unseen."""
    names = _made_for([info for info in models if info.parent is None], task)
    if len(names) > 1:
        raise UnknownModelError(
            f"The request names no model, and several can {task}. Use: {list_names(names)}.",
            "model",
            "model_not_found",
        )
    return names[0] if names else None


def _made_for(models: Sequence[ModelInfo], task: Task) -> list[str]:
    return [info.name for info in models if task in (info.tasks or ())]
