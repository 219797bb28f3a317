"""One pooling request, from its texts to its vectors or scores."""

import bisect
import itertools
import numbers
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.budget import charge
from tokenmill.core.errors import GenerationError, InvalidRequestError
from tokenmill.core.pooling import Pair, PoolingJob, PoolingRequest, PoolingResult, PoolingSource
from tokenmill.core.request import TokenIds
from tokenmill.pipeline.pooling.inputs import Encoded, Item, Limit
from tokenmill.pipeline.pooling.pooler import Pooler

Floats = NDArray[np.float32]

# A request is tokenized a job at a time, while the engine computes the jobs before.
_JOB_CHARACTERS = 2**13
_INPUT_CHARACTERS = 16  # that an input counts for, beside its own
_BYTES_PER_TOKEN = 12
_BYTES_PER_VALUE = 12  # from the engine, joined, and finished


class PoolingRun:
    """Call `submit_next` until `is_submitted`, await the `futures`, and `finish`.

    An embedder scores a pair by the cosine of its texts' vectors.
    """

    def __init__(
        self,
        pooler: Pooler,
        source: PoolingSource,
        request: PoolingRequest,
        client_id: str,
        request_id: str,
    ) -> None:
        _check_count(request.dimensions, pooler.model.output_size, "dimensions")
        for count in (request.max_tokens, *request.max_pair_tokens):
            _check_count(count, 2**31 - 1, "max_tokens")
        if not (pooler.model.pooling or request.is_per_token):
            raise InvalidRequestError(
                "This model labels each token. Use /pooling, with the task token_classify.", "model"
            )
        self.futures: list[Future[Floats]] = []
        self._source = source
        self._totals = [(0, 0)]  # of sequences and tokens, after each job
        self._is_closed = False
        self._pooler, self._model, self._request = pooler, pooler.model, request
        self._ids = client_id, request_id
        self._limit = Limit(
            min(request.max_tokens or pooler.max_model_len, pooler.max_model_len),
            pooler.truncates if request.truncate is None else request.truncate,
            request.truncation_side == "left",
        )
        self._lengths: list[int] = []
        self._compared: list[tuple[int, int]] = []  # for each pair that a cosine scores, its items
        self._items = self._list_items()

    @property
    def num_sequences(self) -> int:
        return len(self._items)

    @property
    def num_characters(self) -> int:
        return sum(map(_size_of, self._items))

    def submit_next(self, may_block: bool = False) -> None:
        """Tokenizes some inputs. If a budget interrupts it, nothing has changed."""
        first, num_characters = len(self._lengths), 0
        end = first
        while end < len(self._items) and num_characters < _JOB_CHARACTERS:
            num_characters, end = num_characters + _size_of(self._items[end]), end + 1
        if end == first:
            return
        job = self._make_job(first, end)
        num_tokens, is_per_token = len(job.token_ids), self._request.is_per_token
        width = max(self._model.output_size, is_per_token * self._model.hidden_size)
        num_values = width * (num_tokens if is_per_token else end - first)
        charge(
            _BYTES_PER_TOKEN * num_tokens + _BYTES_PER_VALUE * num_values, "its results", "input"
        )
        self.futures.append(self._source.pool(job, may_block and end == len(self._items)))
        self._lengths += np.diff(job.row_starts).tolist()
        self._totals.append((end, self._totals[-1][1] + num_tokens))
        if self._is_closed:  # meanwhile, on another thread
            self.close()

    @property
    def is_submitted(self) -> bool:
        return len(self._lengths) == len(self._items)

    def count_computed(self) -> tuple[int, int]:
        """Sequences and tokens so far. A request's jobs end in order."""
        num_jobs = bisect.bisect(self.futures, False, key=lambda future: not future.done())
        return self._totals[num_jobs]

    def close(self) -> None:
        """Drops what has not been computed."""
        self._is_closed = True
        for future in self.futures:
            future.cancel()

    def finish(self) -> PoolingResult:
        model, request = self._model, self._request
        nothing = [np.empty((0, model.output_size), np.float32)]
        rows = np.concatenate([future.result() for future in self.futures] or nothing)
        lengths = np.array(self._lengths, np.int32)
        if not np.isfinite(rows).all():
            raise GenerationError(
                "The model gave values that are not numbers. If it runs in float16, use --dtype "
                "bfloat16. Otherwise its weights are damaged."
            )
        if model.labels and request.is_per_token == (not model.pooling):
            return PoolingResult(self._to_scores(rows), lengths)
        usual = None if request.is_per_token else self._pooler.dimensions
        rows = np.ascontiguousarray(rows[:, : request.dimensions or usual])
        if self._compared or (
            model.is_normalized if request.normalize is None else request.normalize
        ):
            rows /= np.maximum(np.sqrt((rows * rows).sum(1, keepdims=True)), 1e-12)
        if self._compared:
            firsts, seconds = np.transpose(self._compared)
            rows = (rows[firsts] * rows[seconds]).sum(1, keepdims=True)
        return PoolingResult(rows, lengths)

    def _list_items(self) -> list[Item | TokenIds]:
        request, prompt_named = self._request, self._pooler.settings.prompt_named
        prompt = prompt_named(request.prompt_name) if request.prompt is None else request.prompt
        if not self._model.labels and request.inputs and isinstance(request.inputs[0], Pair):
            return self._list_compared_texts()
        items: list[Item | TokenIds] = []
        for place, given in enumerate(request.inputs):
            if isinstance(given, Pair):
                items.append(Item(place, prompt, given, request.max_pair_tokens))
            else:
                items.append(
                    Item(place, prompt, (given,), (None,)) if isinstance(given, str) else given
                )
        return items

    def _list_compared_texts(self) -> list[Item | TokenIds]:
        """A text that several pairs share is embedded once."""
        request, prompt_named = self._request, self._pooler.settings.prompt_named
        first = (
            prompt_named(request.prompt_name or "query")
            if request.prompt is None
            else request.prompt
        )
        prompts = first, prompt_named("document")
        items: list[Item | TokenIds] = []
        indexes: dict[tuple[int, str], int] = {}
        for place, pair in enumerate(request.inputs):
            assert isinstance(pair, Pair)
            for side, text in enumerate(pair):
                if indexes.setdefault((side, text), len(items)) == len(items):
                    items.append(
                        Item(place, prompts[side], (text,), (request.max_pair_tokens[side],))
                    )
            self._compared.append((indexes[0, pair.first], indexes[1, pair.second]))
        return items

    def _encode(self, first: int, end: int) -> list[Encoded]:
        pooler, is_framed = self._pooler, self._request.add_special_tokens
        items = self._items[first:end]
        texts = [item for item in items if isinstance(item, Item)]
        encoder = pooler.templated or pooler.plain
        encoded = iter(encoder.encode(texts, self._limit, is_framed is not False))
        return [
            next(encoded)
            if isinstance(item, Item)
            else pooler.plain.frame(item.ids, place, self._limit, is_framed is True)
            for place, item in enumerate(items, first)
        ]

    def _make_job(self, first: int, end: int) -> PoolingJob:
        model, encoded = self._model, self._encode(first, end)
        for index, (ids, _) in enumerate(encoded, first):
            if not ids or not 0 <= min(ids) <= max(ids) < model.vocab_size:
                item = self._items[index]
                raise InvalidRequestError(
                    f"The input at index {item.place if isinstance(item, Item) else index} needs "
                    f"at least one token, with ids from 0 to {model.vocab_size - 1}.",
                    "input",
                )
        lengths = np.array([len(each.token_ids) for each in encoded], np.int32)
        starts = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        all_ids = itertools.chain.from_iterable(each.token_ids for each in encoded)
        token_ids = np.fromiter(all_ids, np.int32, starts[-1])
        token_types = np.zeros_like(token_ids)
        for stop, each in zip(starts[1:].tolist(), encoded, strict=True):
            if each.num_second and model.num_token_types > 1:
                token_types[stop - each.num_second : stop] = 1
        return PoolingJob(
            row_starts=starts,
            token_ids=token_ids,
            token_types=token_types,
            positions=_positions_of(token_ids, starts, lengths, model.padding_id),
            num_unpooled=np.minimum(self._count_unpooled(first, end), lengths - 1, dtype=np.int32),
            is_per_token=self._request.is_per_token,
            priority=self._request.priority,
            client_id=self._ids[0],
            request_id=self._ids[1],
        )

    def _count_unpooled(self, first: int, end: int) -> Sequence[int] | int:
        if self._pooler.settings.is_prompt_pooled:
            return 0
        is_framed = self._request.add_special_tokens is not False
        prompts = [item.prompt if isinstance(item, Item) else "" for item in self._items[first:end]]
        counts = {p: self._pooler.plain.count_prompt(p, is_framed) for p in set(prompts) if p}
        return [counts.get(prompt, 0) for prompt in prompts]

    def _to_scores(self, logits: Floats) -> Floats:
        model, wanted = self._model, self._request.activation
        if wanted == "none" or (wanted is None and not model.gives_probabilities):
            return logits
        exact = logits.astype(np.float64)
        if len(model.labels) == 1 or model.is_multi_label:
            return np.exp(-np.logaddexp(0, -exact)).astype(np.float32)
        weights = np.exp(exact - exact.max(1, keepdims=True))
        return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _size_of(item: Item | TokenIds) -> int:
    sizes = map(len, (item.prompt, *item.texts)) if isinstance(item, Item) else [len(item.ids)]
    return _INPUT_CHARACTERS + sum(sizes)


def _positions_of(
    token_ids: NDArray[np.int32],
    starts: NDArray[np.int32],
    lengths: NDArray[np.int32],
    padding_id: int | None,
) -> NDArray[np.int32]:
    if padding_id is None:
        return np.arange(len(token_ids), dtype=np.int32) - starts[:-1].repeat(lengths)
    is_counted = token_ids != padding_id
    counts = np.concatenate([[0], is_counted.cumsum()], dtype=np.int32)
    counts = counts[1:] - counts[starts[:-1]].repeat(lengths)
    return np.asarray(counts * is_counted + padding_id, np.int32)


def _check_count(count: object, most: int, field: str) -> None:
    if count is not None and not (isinstance(count, numbers.Integral) and 1 <= int(count) <= most):
        raise InvalidRequestError(f"{field} must be from 1 to {most}, not {count!r:.40}.", field)
