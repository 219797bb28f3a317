"""A LlamaIndex LLM over the in-process engine. It takes the arguments of LlamaIndex's `Vllm`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.llm.calls import Call
from tokenmill.llm.executor import Executor
from tokenmill.llm.outputs import CompletionOutput, RequestOutput

try:
    from llama_index.core.base.llms.types import (
        ChatMessage,
        ChatResponse,
        ChatResponseAsyncGen,
        ChatResponseGen,
        CompletionResponse,
        CompletionResponseAsyncGen,
        CompletionResponseGen,
        LLMMetadata,
        LogProb,
        TextBlock,
    )
    from llama_index.core.llms import LLM
    from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
    from pydantic import ConfigDict, Field, PrivateAttr
except ImportError as error:
    raise ImportError('This needs LlamaIndex: pip install ".[llama-index]"') from error

_LOADING_FIELDS = {"tensor_parallel_size", "trust_remote_code", "dtype", "download_dir"}
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
_ROLES = {"chatbot": "assistant", "model": "assistant"}


class Tokenmill(LLM):
    """Any keyword of `SamplingParams` can also be given to a single call."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    model: str
    # Where these three are None, the checkpoint's generation config decides.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    n: int = 1  # the response is the first; `raw` has them all
    best_of: int | None = None
    use_beam_search: bool = False
    stop: list[str] | None = None
    ignore_eos: bool = False
    max_new_tokens: int = 512
    logprobs: int | None = None
    tensor_parallel_size: int | None = 1
    trust_remote_code: bool = False
    dtype: str = "auto"
    download_dir: str | None = None
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)  # any other keywords of `LLM`
    api_url: str | None = ""
    is_chat_model: bool | None = None  # None: if chats go through the model's template

    _executor: Executor = PrivateAttr()
    _uses_template: bool = PrivateAttr()

    def __init__(self, model: str, **fields: Any) -> None:
        super().__init__(**{"model": model, **fields})
        if self.api_url:
            raise LoadError("This class runs the model itself. For a server, use OpenAILike.")
        self._executor = Executor(model, self._values_of(_LOADING_FIELDS) | self.vllm_kwargs)
        has_template = self._executor.model.prompts.has_chat_template
        self._uses_template = has_template and not fields.get("messages_to_prompt")
        if self.is_chat_model is None:
            self.is_chat_model = self._uses_template and not fields.get("completion_to_prompt")

    @classmethod
    def class_name(cls) -> str:
        return "Tokenmill"

    @property
    def metadata(self) -> LLMMetadata:
        return LLMMetadata(
            model_name=self.model,
            context_window=self._executor.model.source.max_model_len,
            num_output=self.max_new_tokens,
            is_chat_model=bool(self.is_chat_model),
        )

    def close(self) -> None:
        self._executor.close()

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        return _whole(*self._executor.run(self._completion(prompt, formatted, kwargs), False))

    @llm_completion_callback()
    async def acomplete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        make_call = partial(self._completion, prompt, formatted, kwargs)
        return _whole(*await self._executor.run_async(make_call, False))

    @llm_completion_callback()
    def stream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseGen:
        return self._stream(self._completion(prompt, formatted, kwargs))

    @llm_completion_callback()
    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseAsyncGen:
        return self._stream_async(partial(self._completion, prompt, formatted, kwargs))

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return _as_chat(_whole(*self._executor.run(self._chat(messages, kwargs), False)))

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        make_call = partial(self._chat, messages, kwargs)
        return _as_chat(_whole(*await self._executor.run_async(make_call, False)))

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        return (_as_chat(piece) for piece in self._stream(self._chat(messages, kwargs)))

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> ChatResponseAsyncGen:
        pieces = self._stream_async(partial(self._chat, messages, kwargs))
        return (_as_chat(piece) async for piece in pieces)

    def _completion(
        self, prompt: str, formatted: bool, kwargs: dict[str, Any]
    ) -> Call[RequestOutput]:
        if not formatted and self.completion_to_prompt:
            prompt = self.completion_to_prompt(prompt)
        return self._executor.calls.generate(prompt, self._params(kwargs), {})

    def _chat(self, messages: Sequence[ChatMessage], kwargs: dict[str, Any]) -> Call[RequestOutput]:
        if not all(isinstance(block, TextBlock) for m in messages for block in m.blocks):
            raise InvalidRequestError("Messages can hold only text blocks.", "messages")
        if not self._uses_template and self.messages_to_prompt:
            return self._completion(self.messages_to_prompt(messages), True, kwargs)
        conversation = [
            {"role": _ROLES.get(m.role.value, m.role.value), "content": m.content} for m in messages
        ]
        return self._executor.calls.chat([conversation], self._params(kwargs), {})

    def _params(self, kwargs: dict[str, Any]) -> SamplingParams:
        own = self._values_of(_SAMPLING_FIELDS) | kwargs
        return SamplingParams(
            **{"max_tokens": own.pop("max_new_tokens", self.max_new_tokens), **own}
        )

    def _values_of(self, names: set[str]) -> dict[str, Any]:
        return {name: value for name, value in self if name in names}

    def _stream(self, call: Call[RequestOutput]) -> CompletionResponseGen:
        text = ""
        with contextlib.closing(self._executor.stream(call)) as pieces:
            for piece in pieces:
                if piece.index == 0:
                    text += piece.text
                    yield _respond(text, piece, delta=piece.text, raw=piece)

    async def _stream_async(
        self, make_call: Callable[[], Call[RequestOutput]]
    ) -> CompletionResponseAsyncGen:
        text = ""
        async with contextlib.aclosing(self._executor.stream_async(make_call)) as pieces:
            async for piece in pieces:
                if piece.index == 0:
                    text += piece.text
                    yield _respond(text, piece, delta=piece.text, raw=piece)


def _whole(result: RequestOutput) -> CompletionResponse:
    return _respond(result.outputs[0].text, result.outputs[0], delta=None, raw=result)


def _respond(
    text: str, output: CompletionOutput, delta: str | None, raw: object
) -> CompletionResponse:
    logprobs = [
        [LogProb(token=c.decoded_token, logprob=c.logprob) for c in position.values()]
        for position in output.logprobs or ()
    ]
    return CompletionResponse(text=text, delta=delta, logprobs=logprobs or None, raw=raw)


def _as_chat(response: CompletionResponse) -> ChatResponse:
    message = ChatMessage(role="assistant", content=response.text)
    return ChatResponse(
        message=message, delta=response.delta, logprobs=response.logprobs, raw=response.raw
    )
