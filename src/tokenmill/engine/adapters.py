"""The LoRA adapters of one model: which are in memory, and which are running."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from tokenmill.checkpoints.adapter import AdapterCheckpoint
from tokenmill.checkpoints.locate import locate_adapter
from tokenmill.core.adapters import Adapter
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import GenerationError, LoadError
from tokenmill.engine.sequence import Sequence
from tokenmill.models.adapters import AdapterBinder, LowRank, digest_of

Pack = Callable[[list[LowRank]], object]  # into a backend's own form


class AdapterStore:
    """An `AdapterSource`. Beyond `max_cpu_loras`, the least recently used are read again."""

    def __init__(self, config: ModelConfig, binder: AdapterBinder, pack: Pack) -> None:
        self._config, self._binder, self._pack = config, binder, pack
        self._weights: OrderedDict[bytes, object] = OrderedDict()  # by digest
        self._num_opened = Counter[bytes]()
        self._lock = threading.Lock()  # guards those two
        self._reading = threading.RLock()  # one at a time, which bounds the memory

    def open(self, name: str, origin: str) -> Adapter:
        return self.add(name, locate_adapter(origin, self._config))

    def add(self, name: str, found: AdapterCheckpoint) -> Adapter:
        digest, _ = self._read(found)
        with self._lock:
            self._num_opened[digest] += 1
        location = f"{found.origin}@{found.commit}" if found.commit else found.folder.resolve()
        return Adapter(name=name, origin=found.origin, location=str(location), digest=digest)

    def release(self, adapter: Adapter) -> None:
        with self._lock:
            self._num_opened -= Counter([adapter.digest])
            if not self._num_opened[adapter.digest]:
                self._weights.pop(adapter.digest, None)

    def weights_of(self, adapter: Adapter) -> object:
        """Reads them, if they are not in memory."""
        if (weights := self._find(adapter.digest)) is not None:
            return weights
        with self._reading:
            if (weights := self._find(adapter.digest)) is not None:
                return weights
            try:
                digest, weights = self._read(locate_adapter(adapter.location, self._config))
            except LoadError as error:
                raise GenerationError(f"Cannot read {adapter.name} again. {error}") from None
        if digest != adapter.digest:
            raise GenerationError(
                f"The files of {adapter.name} have changed since it was loaded. Load it again."
            )
        return weights

    def _find(self, digest: bytes) -> object | None:
        with self._lock:
            if digest in self._weights:
                self._weights.move_to_end(digest)
            return self._weights.get(digest)

    def _read(self, found: AdapterCheckpoint) -> tuple[bytes, object]:
        with self._reading:
            changes = self._binder.bind(found)
            digest = digest_of(changes)
            if (weights := self._find(digest)) is None:
                weights = self._pack(changes)
            with self._lock:
                self._weights[digest] = weights
                if len(self._weights) > self._config.max_held_adapters:
                    self._weights.popitem(last=False)
        return digest, weights


def count_adapters(sequences: Iterable[Sequence]) -> Counter[str]:
    """By name. Any thread may ask, since a copy of a set is made in one go."""
    adapters = (sequence.group.job.adapter for sequence in list(sequences))
    return Counter(adapter.name for adapter in adapters if adapter)


class RunningAdapters:
    """Keeps the different adapters of the running sequences within a limit."""

    def __init__(self, max_adapters: int) -> None:
        self._max_adapters = max_adapters
        self._num_sequences = Counter[bytes]()

    def has_room(self, adapter: Adapter | None) -> bool:
        running = self._num_sequences
        return not adapter or adapter.digest in running or len(running) < self._max_adapters

    def add(self, adapter: Adapter | None) -> None:
        if adapter:
            self._num_sequences[adapter.digest] += 1

    def remove(self, adapter: Adapter | None) -> None:
        if adapter:
            self._num_sequences -= Counter([adapter.digest])
