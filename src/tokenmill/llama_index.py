"""LlamaIndex's LLM, embedding model and reranker, over the in-process engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.llm import pooling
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
        ImageBlock,
        LLMMetadata,
        LogProb,
        TextBlock,
    )
    from llama_index.core.embeddings import BaseEmbedding
    from llama_index.core.llms import LLM
    from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle
    from pydantic import ConfigDict, Field, PrivateAttr
except ImportError as error:
    raise ImportError('This needs LlamaIndex: pip install ".[llama-index]"') from error

_LOADING_FIELDS = {"tensor_parallel_size", "trust_remote_code", "dtype", "download_dir"}
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
_ROLES = {"chatbot": "assistant", "model": "assistant"}


class Tokenmill(LLM):
    """It takes the arguments of `Vllm`. A single call takes any keyword of `SamplingParams`."""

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
        is_raw = not self._uses_template and self.messages_to_prompt
        readable = TextBlock if is_raw else TextBlock | ImageBlock
        if not all(isinstance(block, readable) for m in messages for block in m.blocks):
            raise InvalidRequestError(
                "Messages can hold only text blocks, and with a chat template, images.", "messages"
            )
        if not self._uses_template and self.messages_to_prompt:
            return self._completion(self.messages_to_prompt(messages), True, kwargs)
        conversation = [
            {"role": _ROLES.get(m.role.value, m.role.value), "content": _content_of(m)}
            for m in messages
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


class TokenmillEmbedding(BaseEmbedding):
    """As `HuggingFaceEmbedding` does, it normalizes, truncates, and uses the model's prompts."""

    model_config = ConfigDict(protected_namespaces=(), extra="forbid")

    embed_batch_size: int = Field(default=512, gt=0)
    query_instruction: str | None = None  # in place of the model's prompt
    text_instruction: str | None = None
    normalize: bool = True
    truncate: bool = True
    dimensions: int | None = None
    llm_kwargs: dict[str, Any] = Field(default_factory=dict)  # keywords of `LLM`

    _executor: Executor = PrivateAttr()

    def __init__(self, model_name: str, **fields: Any) -> None:
        super().__init__(**{"model_name": model_name, **fields})
        self._executor = Executor(model_name, self.llm_kwargs)
        self._executor.model.require("embed")

    @classmethod
    def class_name(cls) -> str:
        return "TokenmillEmbedding"

    def close(self) -> None:
        self._executor.close()

    def _get_query_embedding(self, query: str) -> list[float]:
        return list(self._call(query, "query").run(False).tolist())

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return list((await self._call(query, "query").run_async(False)).tolist())

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    async def _aget_text_embedding(self, text: str) -> list[float]:
        return (await self._aget_text_embeddings([text]))[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return list(self._call(texts, "document").run(False).tolist())

    async def _aget_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return list((await self._call(texts, "document").run_async(False)).tolist())

    def _call(self, texts: pooling.Texts, prompt_name: str) -> pooling.PoolingCall[Any]:
        options = pooling.EmbedOptions(
            prompt_name=prompt_name,
            prompt=self.query_instruction if prompt_name == "query" else self.text_instruction,
            normalize=self.normalize,
            truncate=self.truncate,
            dimensions=self.dimensions,
        )
        return pooling.embed(self._executor.model, texts, options)


class TokenmillRerank(BaseNodePostprocessor):
    """Keeps the `top_n` best nodes, with the reranker's scores."""

    model_config = ConfigDict(extra="forbid")

    model: str
    top_n: int = Field(default=2, gt=0)
    truncate: bool = True
    llm_kwargs: dict[str, Any] = Field(default_factory=dict)  # keywords of `LLM`

    _executor: Executor = PrivateAttr()

    def __init__(self, model: str, **fields: Any) -> None:
        super().__init__(**{"model": model, **fields})
        self._executor = Executor(model, self.llm_kwargs)
        self._executor.model.require("rerank")

    @classmethod
    def class_name(cls) -> str:
        return "TokenmillRerank"

    def close(self) -> None:
        self._executor.close()

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise InvalidRequestError("Reranking needs the query. Pass query_str.", "query_str")
        texts = [each.node.get_content(MetadataMode.EMBED) for each in nodes]
        options = pooling.ScoreOptions(truncate=self.truncate)
        scores = pooling.rerank(self._executor.model, query_bundle.query_str, texts, options).run(
            False
        )
        order = sorted(range(len(nodes)), key=lambda index: -scores[index])[: self.top_n]
        return [NodeWithScore(node=nodes[i].node, score=float(scores[i])) for i in order]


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


def _content_of(message: ChatMessage) -> Any:
    """A block's path or URL is read by LlamaIndex, in the caller's own process."""
    if not any(isinstance(block, ImageBlock) for block in message.blocks):
        return message.content
    return [
        {"type": "image", "image": block.resolve_image().read()}
        if isinstance(block, ImageBlock)
        else block.text
        for block in message.blocks
        if isinstance(block, TextBlock | ImageBlock)
    ]
