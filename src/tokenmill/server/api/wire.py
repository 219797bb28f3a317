"""JSON on the wire: reading bodies into pydantic models, and writing replies."""

import functools
import re
from typing import Annotated, Any, ClassVar, TypeVar, get_args

import pydantic_core
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from tokenmill.core.budget import charge, scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.events import Candidate
from tokenmill.core.sampling_params import MAX_CHOICES
from tokenmill.core.unknown_fields import warn_of_unknown
from tokenmill.server.api.json_size import check_json_size

MAX_BODY_BYTES = 32 * 2**20
_REPEAT_FACTOR = 8  # as a string of up to four bytes a character, and as JSON while that grows
_SURROGATE = re.compile(rb"\\ud[89a-f][\da-f]{2}", re.IGNORECASE)
# An escaped backslash or a whole pair, or else half of a pair.
_ESCAPE = re.compile(
    rb"(?P<sound>\\\\|\\ud[89ab]..\\ud[c-f]..)|" + _SURROGATE.pattern, re.IGNORECASE
)
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,19})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)
_ESCAPE_BYTES = 200
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Json = dict[str, Any]
T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)
# These stop at the first wrong item. A complaint for each would hold up the event loop.
WireList = Annotated[list[T], Field(fail_fast=True)]
WireDict = Annotated[dict[str, T], Field(fail_fast=True)]


def _refuse(value: object) -> None:
    if value:
        raise ValueError("this is not supported. Leave it out")


# A parameter that we lack, which passes as long as it asks for nothing.
Unsupported = Annotated[Any, AfterValidator(_refuse)]


class WireModel(BaseModel):
    """Null counts as absent, 1.0 as an integer and "0.7" as a number. No other type changes.

    An unknown field is tolerated, and `validate` warns of it.
    """

    # Each is built on first use, so start-up does not pay for every dialect.
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)
    # Fields that are known and have no effect. Those of base classes count too.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    reads_extra_fields: ClassVar[bool] = False  # so none of them is ignored

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = _without_nulls(data)
        for name in _number_fields(cls).intersection(data):
            if type(data[name]) is str and _NUMBER.fullmatch(data[name]):
                data[name] = pydantic_core.from_json(data[name])
        for name in _integer_fields(cls).intersection(data):
            data[name] = _to_integers(data[name])
        return data


async def read_body(http: HttpRequest) -> bytes:
    """Whatever its Content-Type, as `curl -d` needs."""
    _check_length(stated_length(http) or 0)
    content = bytearray()
    try:
        async for piece in http.stream():
            content += piece
            _check_length(len(content))
    except ClientDisconnect:
        raise InvalidRequestError("The body broke off. Send it again.") from None
    return bytes(content)


def stated_length(http: HttpRequest) -> int | None:
    length = http.headers.get("content-length", "")
    return int(length) if length.isdecimal() and len(length) <= 20 else None


def parse_json(content: bytes) -> Any:
    check_json_size(content)
    content = content.removeprefix(b"\xef\xbb\xbf")
    try:
        try:
            return pydantic_core.from_json(content)  # unlike json.loads, it bounds nesting
        except ValueError:
            if not _SURROGATE.search(content):
                raise
            return pydantic_core.from_json(_replace_lone_surrogates(content))
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from error


def parse_object(content: bytes) -> Json:
    """The fields of a JSON object, less those that are null."""
    if not isinstance(data := parse_json(content), dict):
        raise InvalidRequestError("The body must be a JSON object.")
    return _without_nulls(data)


def validate(kind: type[Body], fields: Json, where: str = "") -> Body:
    """`where` is the path of these fields, for warnings, if they are not at the top of a body."""
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(error) from None
    _warn_of_extra_fields(body, where)
    return body


def charge_repeats(text: str, num_choices: int, field: str) -> None:
    """For a client's text that each choice of the reply repeats, however it was truncated."""
    num_bytes = _REPEAT_FACTOR * len(to_json(text))
    num_repeats = min(max(num_choices, 0), MAX_CHOICES)
    charge(num_bytes * num_repeats, f"{field} repeated in each choice", field)


def to_json(content: object) -> bytes:
    return pydantic_core.to_json(content, inf_nan_mode="null")


def logprob_of(candidate: Candidate) -> float:
    return max(candidate.logprob, _LOWEST_LOGPROB)


@functools.cache
def _integer_fields(kind: type[WireModel]) -> frozenset[str]:
    def has_int(annotation: Any) -> bool:
        return annotation is int or any(map(has_int, get_args(annotation)))

    fields = kind.model_fields.items()
    return frozenset(info.alias or name for name, info in fields if has_int(info.annotation))


@functools.cache
def _number_fields(kind: type[WireModel]) -> frozenset[str]:
    return frozenset(
        info.alias or name
        for name, info in kind.model_fields.items()
        if info.annotation in (int, float, int | None, float | None)
    )


def _to_integers(value: Any) -> Any:
    if type(value) is float and value.is_integer():
        return int(value)
    if type(value) is list and not {float, list}.isdisjoint(map(type, value)):
        return list(map(_to_integers, value))
    return value


@functools.cache
def _ignored_fields(kind: type[WireModel]) -> frozenset[str]:
    return frozenset().union(*(vars(base).get("ignored_fields", ()) for base in kind.__mro__))


def _warn_of_extra_fields(value: object, where: str) -> None:
    if isinstance(value, list):
        if value and not isinstance(value[0], int | float | dict | list):  # which hold no model
            for item in value:
                _warn_of_extra_fields(item, f"{where}[]")
    elif isinstance(value, WireModel):
        if value.model_extra and not value.reads_extra_fields:
            ignored = _ignored_fields(type(value))
            warn_of_unknown((name for name in value.model_extra if name not in ignored), where)
        for name in value.model_fields_set & vars(value).keys():
            _warn_of_extra_fields(vars(value)[name], f"{where}.{name}" if where else name)


def _replace_lone_surrogates(content: bytes) -> bytes:
    """JavaScript leaves one where it cuts a text inside an emoji, and resends it in every turn."""
    with scratch(len(content) + _ESCAPE_BYTES * content.count(b"\\"), "mending the body"):
        return _ESCAPE.sub(lambda match: match["sound"] or rb"\ufffd", content)


def _check_length(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over {MAX_BODY_BYTES} bytes. Send less.")


def _without_nulls(data: Json) -> Json:
    return {key: value for key, value in data.items() if value is not None}


def _explain(error: ValidationError) -> InvalidRequestError:
    """Of a union's complaints, the one that got furthest is about the form that was meant."""
    problems = error.errors(include_url=False, include_input=False)
    same_field = [p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(same_field, key=_progress)
    # Leave out pydantic's labels for the branches of a union, such as `list[int]`.
    path = [part for part in problem["loc"] if isinstance(part, int) or _is_key(part)]
    message = problem["msg"].removeprefix("Value error, ")[:300]
    if not path:
        return InvalidRequestError(f"{message}.")
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return InvalidRequestError(f"{where[1:201]}: {message}.", str(path[0]))


def _progress(problem: Any) -> tuple[int, list[int]]:
    return len(problem["loc"]), [part for part in problem["loc"] if isinstance(part, int)]


def _is_key(part: str) -> bool:
    return "[" not in part and part not in ("str", "int", "bool")
