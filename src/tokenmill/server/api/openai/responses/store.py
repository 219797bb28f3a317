"""Finished responses, kept in memory for `previous_response_id`."""

import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_STORE_BYTES = 64 * 2**20


class Record(NamedTuple):
    """Both are JSON, so that their sizes are known."""

    response: bytes
    items: bytes  # the whole conversation, so that it outlives the responses before it

    @property
    def num_bytes(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    """When it is full, it forgets the response that has gone unused the longest."""

    def __init__(self, max_bytes: int = MAX_STORE_BYTES) -> None:
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._lock = threading.Lock()

    def add(self, response_id: str, record: Record) -> None:
        if record.num_bytes > self._max_bytes:
            return
        with self._lock:
            self._records[response_id] = record
            self._num_bytes += record.num_bytes
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= self._records.popitem(last=False)[1].num_bytes

    def get(self, response_id: str) -> Record | None:
        with self._lock:
            if response_id in self._records:
                self._records.move_to_end(response_id)
            return self._records.get(response_id)

    def remove(self, response_id: str) -> Record | None:
        with self._lock:
            if record := self._records.pop(response_id, None):
                self._num_bytes -= record.num_bytes
            return record
