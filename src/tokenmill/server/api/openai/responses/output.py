"""The items of a response's output, each with the stream events that build it."""

import uuid
from collections.abc import Iterator

from tokenmill.server.api.wire import Json


class OutputItem:
    """An event's `type` is given without its prefix, `response.`."""

    id_prefix: str

    def __init__(self, index: int) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._index = index
        self._pieces: list[str] = []
        self._status = "in_progress"

    def open(self) -> Iterator[Json]:
        yield {"type": "output_item.added", "output_index": self._index, "item": self.to_json()}

    def close(self, status: str) -> Iterator[Json]:
        self._status = status
        yield {"type": "output_item.done", "output_index": self._index, "item": self.to_json()}

    def to_json(self) -> Json:
        return {"id": self.id, "status": self._status} | self._fields()

    def _fields(self) -> Json:
        raise NotImplementedError

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "item_id": self.id, "output_index": self._index, **fields}


class CallItem(OutputItem):
    id_prefix = "fc"

    def __init__(self, index: int, call_id: str, name: str) -> None:
        super().__init__(index)
        self._call_id = call_id
        self._name = name

    def extend(self, arguments: str) -> Json:
        self._pieces.append(arguments)
        return self._event("function_call_arguments.delta", delta=arguments)

    def close(self, status: str) -> Iterator[Json]:
        yield self._event("function_call_arguments.done", name=self._name, arguments=self._text)
        yield from super().close(status)

    def _fields(self) -> Json:
        call = {"call_id": self._call_id, "name": self._name, "arguments": self._text}
        return {"type": "function_call", **call}


class _TextItem(OutputItem):
    """Its content is one part, which is added after the item."""

    part_type: str

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def extend(self, text: str, **fields: object) -> Json:
        self._pieces.append(text)
        return self._event(f"{self.part_type}.delta", content_index=0, delta=text, **fields)

    def close(self, status: str) -> Iterator[Json]:
        part = self._part()
        text = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield self._event(f"{self.part_type}.done", content_index=0, **text)
        yield self._event("content_part.done", content_index=0, part=part)
        yield from super().close(status)

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _fields(self) -> Json:
        return {"content": [self._part()] if self._pieces else []}


class ReasoningItem(_TextItem):
    id_prefix = "rs"
    part_type = "reasoning_text"

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": []} | super()._fields()


class MessageItem(_TextItem):
    id_prefix = "msg"
    part_type = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[Json] = []

    def extend_scored(self, text: str, logprobs: list[Json]) -> Json:
        self._logprobs += logprobs
        return self.extend(text, logprobs=logprobs)

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant"} | super()._fields()
