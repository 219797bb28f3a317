"""The calls of the Python API that embed, rerank and classify."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

from tokenmill.core.errors import InvalidRequestError
from tokenmill.llm.progress import Progress

if TYPE_CHECKING:  # numpy is slow to import
    import numpy as np
    from numpy.typing import NDArray

    from tokenmill.core.pooling import Pair, PoolingRequest, Task
    from tokenmill.pipeline.pipeline import Pipeline
    from tokenmill.pipeline.pooling.run import PoolingRun

    Floats = NDArray[np.float32]

_request_ids = itertools.count()

Output = TypeVar("Output")
Texts = str | Iterable[str]
TextsOrPairs = str | Iterable[str | tuple[str, str]]


class _TextOptions(TypedDict, total=False):
    prompt_name: str | None
    prompt: str | None
    truncate: bool | None
    truncation_side: Literal["right", "left"]
    max_tokens: int | None
    priority: int


class EmbedOptions(_TextOptions, total=False):
    dimensions: int | None
    normalize: bool | None


class ScoreOptions(_TextOptions, total=False):
    activation: Literal["none", "probability"] | None


class ClassifyOutput(NamedTuple):
    labels: list[str]  # the likeliest, for each text
    probs: "Floats"  # [text, label]
    label_names: tuple[str, ...]  # of the columns


@dataclass(frozen=True)
class PoolingCall(Generic[Output]):
    model: "Pipeline"
    request: "PoolingRequest"
    to_output: "Callable[[Floats], Output]"

    def run(self, shows_progress: bool) -> Output:
        with self._running(shows_progress) as (run, progress):
            while not run.is_submitted:
                run.submit_next(may_block=True)
                progress.show(*run.count_computed())
            for future in run.futures:
                future.result()
                progress.show(*run.count_computed())
            return self.to_output(run.finish().rows)

    async def run_async(self, shows_progress: bool) -> Output:
        with self._running(shows_progress) as (run, progress):
            while not run.is_submitted:
                await asyncio.to_thread(run.submit_next)
                progress.show(*run.count_computed())
            for future in run.futures:
                await asyncio.wrap_future(future)
                progress.show(*run.count_computed())
            return await asyncio.to_thread(lambda: self.to_output(run.finish().rows))

    @contextlib.contextmanager
    def _running(self, shows_progress: bool) -> "Iterator[tuple[PoolingRun, Progress]]":
        run = self.model.pool(self.request, request_id=str(next(_request_ids)))
        with contextlib.closing(run), Progress(run.num_sequences, shows_progress, "texts") as bar:
            yield run, bar


def embed(model: "Pipeline", texts: Texts, options: EmbedOptions) -> "PoolingCall[Floats]":
    request = _request(model, "embed", _list_texts(texts, "texts"), options, EmbedOptions)
    return PoolingCall(model, request, lambda rows: rows[0] if isinstance(texts, str) else rows)


def rerank(
    model: "Pipeline", query: Texts, documents: Texts, options: ScoreOptions
) -> "PoolingCall[Floats]":
    from tokenmill.core.pooling import pair_up

    pairs = pair_up(_list_texts(query, "query"), _list_texts(documents, "documents"))
    request = _request(model, "rerank", pairs, options, ScoreOptions)
    return PoolingCall(model, request, lambda rows: rows[:, 0])


def classify(
    model: "Pipeline", texts: TextsOrPairs, options: ScoreOptions
) -> PoolingCall[ClassifyOutput]:
    inputs = _list_texts(texts, "texts", takes_pairs=True)
    options = {"activation": "probability", **options}
    request = _request(model, "classify", inputs, options, ScoreOptions)
    names = model.labels
    return PoolingCall(
        model, request, lambda rows: ClassifyOutput([names[i] for i in rows.argmax(1)], rows, names)
    )


def _request(
    model: "Pipeline", task: "Task", inputs: "list[Pair] | list[Any]", options: Any, known: Any
) -> "PoolingRequest":
    from tokenmill.core.pooling import PoolingRequest

    model.require(task)
    for name in options.keys() - known.__optional_keys__:
        raise InvalidRequestError(f"There is no argument {name!r}. See docs/retrieval.md.", name)
    return PoolingRequest(inputs=inputs, **options)


def _list_texts(given: Any, field: str, takes_pairs: bool = False) -> list[Any]:
    from tokenmill.core.pooling import Pair

    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for index, text in enumerate(texts):
        is_pair = takes_pairs and isinstance(text, tuple | list) and len(text) == 2
        if not all(isinstance(each, str) for each in (text if is_pair else [text])):
            kinds = "a string or a pair of them" if takes_pairs else "a string"
            raise InvalidRequestError(
                f"In {field}, the item at index {index} must be {kinds}, not {text!r:.40}.", field
            )
        texts[index] = Pair(*text) if is_pair else text
    return texts
