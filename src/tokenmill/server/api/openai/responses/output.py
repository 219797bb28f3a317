"""The items of a response's output, each with the stream events that build it."""

from collections.abc import Iterator

from pydantic_core import from_json

from tokenmill.server.api.openai.custom_input import CustomInputDecoder
from tokenmill.server.api.openai.responses.tools import Origin
from tokenmill.server.api.wire import Json


def response_id_of(item_id: str) -> str:
    """An item's id holds its response's, so that a reference finds it in the store."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class OutputItem:
    """An event's `type` is given without its prefix, `response.`."""

    id_prefix: str

    def __init__(self, response_id: str, index: int) -> None:
        self.id = f"{self.id_prefix}_{response_id.removeprefix('resp_')}_{index}"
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
    def __init__(self, response_id: str, index: int, call_id: str, origin: Origin) -> None:
        super().__init__(response_id, index)
        self._call_id = call_id
        self._origin = origin

    def extend(self, arguments: str) -> Iterator[Json]:
        raise NotImplementedError

    def _fields(self) -> Json:
        _, name, namespace = self._origin
        call = {"call_id": self._call_id, "name": name}
        return call | {"namespace": namespace} if namespace else call


class FunctionCallItem(CallItem):
    id_prefix = "fc"

    def extend(self, arguments: str) -> Iterator[Json]:
        self._pieces.append(arguments)
        yield self._event("function_call_arguments.delta", delta=arguments)

    def close(self, status: str) -> Iterator[Json]:
        name = self._origin.name
        yield self._event("function_call_arguments.done", name=name, arguments=self._text)
        yield from super().close(status)

    def _fields(self) -> Json:
        return {"type": "function_call", **super()._fields(), "arguments": self._text}


class CustomCallItem(CallItem):
    id_prefix = "ctc"

    def __init__(self, response_id: str, index: int, call_id: str, origin: Origin) -> None:
        super().__init__(response_id, index, call_id, origin)
        self._decoder = CustomInputDecoder()

    def extend(self, arguments: str) -> Iterator[Json]:
        if text := self._decoder.decode(arguments):
            self._pieces.append(text)
            yield self._event("custom_tool_call_input.delta", delta=text)

    def close(self, status: str) -> Iterator[Json]:
        yield self._event("custom_tool_call_input.done", input=self._text)
        yield from super().close(status)

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **super()._fields(), "input": self._text}


class SearchCallItem(CallItem):
    """A search among the client's own tools. Its arguments are data, and have no deltas."""

    id_prefix = "tsc"

    def extend(self, arguments: str) -> Iterator[Json]:
        self._pieces.append(arguments)
        yield from ()

    def _fields(self) -> Json:
        try:
            arguments = from_json(self._text or "{}", allow_partial=True)
        except ValueError:  # a fronted server may take no grammar
            arguments = self._text
        call = {"call_id": self._call_id, "execution": "client", "arguments": arguments}
        return {"type": "tool_search_call", **call}


CALL_ITEMS: dict[str, type[CallItem]] = {
    "function": FunctionCallItem,
    "custom": CustomCallItem,
    "tool_search": SearchCallItem,
}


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

    def __init__(self, response_id: str, index: int) -> None:
        super().__init__(response_id, index)
        self._logprobs: list[Json] = []

    def extend_scored(self, text: str, logprobs: list[Json]) -> Json:
        self._logprobs += logprobs
        return self.extend(text, logprobs=logprobs)

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant"} | super()._fields()
