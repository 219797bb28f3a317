"""The several ways in which a request can say what form its reply must have."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.server.api.wire import WireList, WireModel

_GUIDED_KINDS = ("json", "regex", "choice", "grammar")


class JsonSchema(WireModel):
    ignored_fields: ClassVar = frozenset({"description", "name", "strict"})

    body: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    """Chat nests the schema in `json_schema`. Responses and llama.cpp's clients do not."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: JsonSchema | None = None
    value: str | dict[str, Any] | None = None  # where TGI's clients put a schema or a regex

    def to_options(self, field: str) -> dict[str, Any]:
        if self.type == "text":
            return {}
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise InvalidRequestError(f"{field} needs the regex as a string in value.", field)
            return {"regex": self.value}
        for schema in ((self.json_schema or self).body, self._schema_in_value()):
            if schema is not None:
                return {"json": schema}
        if self.type != "json_object":
            raise InvalidRequestError(
                f"{field} has the type {self.type} but no schema. Add one, or use json_object.",
                field,
            )
        return {"json_object": True}

    def _schema_in_value(self) -> Any:
        if self.type == "json_schema" and isinstance(self.value, dict):
            return self.value.get("schema")
        return self.value


class StructuredOutputs(WireModel):
    reads_extra_fields: ClassVar = True

    json_: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: WireList[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False

    def to_options(self) -> dict[str, Any]:
        extras = self.model_extra or {}
        # vLLM's clients send the options that they do not use, as false.
        used = [name for name, value in extras.items() if value is not False]
        if used := [name for name in used if name != "disable_fallback"]:  # we have one backend
            raise InvalidRequestError(
                f"structured_outputs: {used[0]!r:.60} is not supported. Leave it out.",
                "structured_outputs",
                "unsupported_parameter",
            )
        is_json = self.json_ is not None or self.json_object
        spacing = {"whitespace_pattern": ""} if self.disable_any_whitespace and is_json else {}
        switches = {"disable_any_whitespace", *extras}
        return spacing | self.model_dump(by_alias=True, exclude_none=True, exclude=switches)


class ConstraintFields(WireModel):
    ignored_fields: ClassVar = frozenset({"guided_decoding_backend"})

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: WireList[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def constraints(self) -> dict[str, dict[str, Any]]:
        """Keywords of `StructuredOutputsParams`, by the name of each field that constrains."""
        given = {
            f"guided_{kind}": {kind: value}
            for kind in _GUIDED_KINDS
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs.to_options()
        if self.response_format and (options := self.response_format.to_options("response_format")):
            given["response_format"] = options
        return given

    def to_structured_outputs(self) -> StructuredOutputsParams | None:
        given = self.constraints()
        if len(given) > 1:
            raise InvalidRequestError(
                f"A reply can have one constraint. Send only one of {' and '.join(given)}.",
                next(iter(given)),
            )
        spacing: dict[str, Any] = {}
        if self.guided_whitespace_pattern is not None:
            if not given:
                raise InvalidRequestError(
                    "guided_whitespace_pattern needs a JSON constraint, such as guided_json.",
                    "guided_whitespace_pattern",
                )
            spacing["whitespace_pattern"] = self.guided_whitespace_pattern
        return StructuredOutputsParams(**spacing | given.popitem()[1]) if given else None
