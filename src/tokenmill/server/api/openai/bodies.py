"""What the bodies of the generating routes share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from pydantic import Field
from starlette.requests import Request as HttpRequest

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.events import Started, Token
from tokenmill.core.request import Request
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.pipeline.output.generation import Generation
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import prepare, server_config
from tokenmill.server.api.openai.logprobs import LogprobWriter, by_id
from tokenmill.server.api.openai.sampling import SamplingFields
from tokenmill.server.api.wire import Json, WireModel


class GenerationBody(SamplingFields):
    # Hints, and settings of a hosted service.
    ignored_fields: ClassVar = frozenset(
        {"metadata", "prediction", "safety_identifier", "service_tier", "store", "user"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "verbosity"}
        | {"media_io_kwargs", "mm_processor_kwargs", "request_id", "session_id", "stream_interval"}
    )

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(None, le=2)  # other dialects allow more
    top_logprobs: int | None = None
    return_tokens_as_token_ids: bool | None = None

    async def prepare(
        self, model: Pipeline, to_requests: Callable[[], list[Request]]
    ) -> Generation:
        with renaming(self.sent_as):
            if self.stream:
                self.refuse_streamed_search()
            return await prepare(model, to_requests)

    def logprob_writer(self, http: HttpRequest) -> LogprobWriter:
        as_ids = self.return_tokens_as_token_ids
        return LogprobWriter(
            server_config(http).return_tokens_as_token_ids if as_ids is None else as_ids
        )


class StreamOptions(WireModel):
    ignored_fields: ClassVar = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(GenerationBody):
    """Of chat and text completions."""

    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_completion_tokens: int | None = None
    logprobs: int | bool = False  # a count, or a switch that `top_logprobs` gives the count for
    echo: bool = False
    return_token_ids: bool = False

    @property
    def num_logprobs(self) -> int | None:
        if isinstance(self.logprobs, bool):
            return (self.top_logprobs or 0) if self.logprobs else None
        return self.logprobs

    @property
    def sent_as(self) -> dict[str, str]:
        names = super().sent_as
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        if self.logprobs is True and self.top_logprobs:
            names["logprobs"] = "top_logprobs"
        return names

    def ids_field(self, tokens: Sequence[Token]) -> Json:
        return {"token_ids": [token.id for token in tokens]} if self.return_token_ids else {}

    def prompt_fields(self, started: Started) -> Json:
        """vLLM's additions about the prompt, as far as they were asked for."""
        fields: Json = {}
        if self.return_token_ids:
            fields["prompt_token_ids"] = started.prompt_ids
        if self.prompt_logprobs is not None:
            fields["prompt_logprobs"] = by_id(started.prompt_tokens, self.prompt_logprobs)
        return fields

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        if self.top_logprobs and self.top_logprobs != self.num_logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.max_completion_tokens is not None:
            overrides["max_tokens"] = self.max_completion_tokens
        params = super().sampling_params(logprobs=self.num_logprobs, **overrides)
        if params.max_tokens == 0 and not self.echo:
            raise InvalidRequestError(
                "max_tokens must be at least 1, or 0 with echo.", "max_tokens"
            )
        return params
