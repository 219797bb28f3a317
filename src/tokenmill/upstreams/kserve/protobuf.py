"""Tensors and parameters in gRPC's messages. Importing this takes the `triton` extra."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenmill.core.errors import LoadError
from tokenmill.upstreams.kserve.tensors import Tensor, join_items

try:
    import grpc
    from google.protobuf import json_format
    from tritonclient.grpc import service_pb2 as messages
    from tritonclient.grpc import service_pb2_grpc as stubs
except (ImportError, RuntimeError) as error:  # the latter is tritonclient's, without its extra
    raise LoadError('gRPC needs the triton extra: pip install ".[triton]".') from error

__all__ = ["grpc", "json_format", "messages", "stubs"]

# On the last reply to a request, and false on the others.
FINAL_FLAG = "triton_final_response"
# On a request: its last reply may be one without data.
EMPTY_FINAL_FLAG = "triton_enable_empty_final_response"

_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}


def read_parameters(message: Any) -> dict[str, Any]:
    fields = {name: parameter.ListFields() for name, parameter in message.parameters.items()}
    return {name: field[0][1] for name, field in fields.items() if field}


def write_parameters(message: Any, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)


def read_tensors(entries: Sequence[Any], raws: Sequence[bytes], errors: str) -> list[Tensor]:
    """A message has all its data raw, or all in typed lists. `errors` is as in `bytes.decode`."""
    tensors = []
    for index, entry in enumerate(entries):
        header = entry.name, entry.datatype, list(entry.shape)
        if index < len(raws):
            tensors.append(Tensor.from_bytes(*header, raws[index], errors))
        elif entry.datatype == "BYTES":
            raw = join_items(entry.contents.bytes_contents)
            tensors.append(Tensor.from_bytes(*header, raw, errors))
        else:
            lists = [values for _, values in entry.contents.ListFields()]
            tensors.append(Tensor(*header, list(lists[0]) if lists else []))
    return tensors


def write_tensors(entries: Any, raws: Any, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        entries.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        raws.append(tensor.to_bytes())
