"""POST .../infer, whose tensors are JSON or follow the JSON as raw bytes."""

from collections.abc import Sequence
from typing import Annotated, Any

import pydantic_core
from pydantic import Field
from starlette.responses import Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.api.http import json_response
from tokenmill.server.api.triton.queries import charge_tensor
from tokenmill.server.api.wire import Json, WireList, WireModel, parse_object, validate
from tokenmill.upstreams.kserve.tensors import MAX_TENSORS, Tensor

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


class _TensorOptions(WireModel):
    reads_extra_fields = True
    binary_data_size: Annotated[int, Field(ge=0)] | None = None  # of an input
    binary_data: bool | None = None  # of an output


class _Output(WireModel):
    name: str
    parameters: _TensorOptions = Field(default_factory=_TensorOptions)


class _Input(_Output):
    datatype: str
    shape: WireList[int]
    data: list[Any] = Field(default_factory=list)


class InferBody(WireModel):
    id: str = ""
    parameters: Json = Field(default_factory=dict)
    inputs: WireList[_Input] = Field(max_length=MAX_TENSORS)
    outputs: WireList[_Output] = Field(default_factory=list, max_length=MAX_TENSORS)


def read_infer(content: bytes, json_length: str | None) -> tuple[InferBody, list[Tensor]]:
    start = len(content)
    if json_length is not None:
        if not (json_length.isdecimal() and len(json_length) < 20 and int(json_length) <= start):
            raise InvalidRequestError(f"{JSON_LENGTH_HEADER} must be the size of the body's JSON.")
        start = int(json_length) or start
    body = validate(InferBody, parse_object(content[:start]))
    for entry in [*body.inputs, *body.outputs]:
        for option in entry.parameters.model_extra or ():  # such as shared memory
            raise InvalidRequestError(
                f"The tensor parameter {option!r:.100} is not supported. Leave it out."
            )
    sizes = [entry.parameters.binary_data_size for entry in body.inputs]
    if (num_bytes := sum(filter(None, sizes))) != len(content) - start:
        raise InvalidRequestError(
            f"The inputs' binary_data_size adds up to {num_bytes}, but {len(content) - start} "
            f"bytes follow the JSON. Check them and {JSON_LENGTH_HEADER}."
        )
    tensors = []
    for entry, size in zip(body.inputs, sizes, strict=True):
        header = entry.name, entry.datatype, entry.shape
        if size is None:
            tensors.append(Tensor(*header, _flatten(entry.data)))
        else:
            charge_tensor(entry.datatype, entry.shape, size)
            tensors.append(Tensor.from_bytes(*header, content[start : start + size]))
            start += size
    return body, tensors


def write_infer(body: InferBody, envelope: Json, tensors: Sequence[Tensor]) -> Response:
    wishes = {output.name: output.parameters.binary_data for output in body.outputs}
    entries, raws = [], []
    for tensor in tensors:
        entry: Json = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        wish = wishes.get(tensor.name)
        if body.parameters.get("binary_data_output") if wish is None else wish:
            raws.append(tensor.to_bytes())
            entries.append(entry | {"parameters": {"binary_data_size": len(raws[-1])}})
        else:
            entries.append(entry | {"data": tensor.values})
    reply = envelope | {"outputs": entries}
    if not raws:
        return json_response(reply)
    head = pydantic_core.to_json(reply)
    return Response(
        b"".join([head, *raws]),
        headers={JSON_LENGTH_HEADER: str(len(head))},
        media_type="application/octet-stream",
    )


def _flatten(data: list[Any]) -> list[Any]:
    while data and all(isinstance(item, list) for item in data):
        data = [inner for item in data for inner in item]
    return data
