"""`LLM`, and its asynchronous twin. docs/python.md is their manual."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from tokenmill.core.errors import LoadError
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.llm import pooling
from tokenmill.llm.executor import Executor
from tokenmill.llm.inputs import (
    BeamSearchParams,
    ChatOptions,
    Conversation,
    LoRARequest,
    LoRARequests,
    Params,
    PromptInput,
    Prompts,
)
from tokenmill.llm.outputs import BeamSearchOutput, CompletionOutput, RequestOutput, ScoreOutput
from tokenmill.llm.pooling import ClassifyOutput, EmbedOptions, ScoreOptions, Texts, TextsOrPairs

if TYPE_CHECKING:
    from tokenmill.llm.pooling import Floats


class _LoadedModel:
    def __init__(self, model: Any, **settings: Any) -> None:
        """`model` is a hub id, a path, or a transformers model. The settings are the flags."""
        self._executor = Executor(model, settings)
        self._calls = self._executor.calls
        self._hf_tokenizer: Any = None

    def get_default_sampling_params(self) -> SamplingParams:
        """What is None in them comes from the checkpoint's generation config."""
        return SamplingParams()

    def get_tokenizer(self) -> Any:
        """A copy of the tokenizer and chat template in use, as a transformers tokenizer."""
        if self._hf_tokenizer is None:
            try:
                from transformers import PreTrainedTokenizerFast
            except ImportError as error:
                raise LoadError(
                    'get_tokenizer needs transformers: pip install ".[transformers]"'
                ) from error
            model = self._executor.model
            tokenizer = model.prompts.tokenizer
            self._hf_tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=copy.copy(tokenizer.backend),
                chat_template=model.prompts.template_source,
                model_max_length=model.source.max_model_len,
                **tokenizer.named_tokens,
            )
        return self._hf_tokenizer


class LLM(_LoadedModel):
    """A model in this process. Threads may call it at the same time, and are batched together.

    The methods that take several prompts return one output for each, in order. If one of them is
    interrupted, its work is cancelled, and the model can be used again.
    """

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Continues each prompt as it stands."""
        return self._executor.run(self._calls.generate(prompts, sampling_params, options), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers each conversation, through the chat template."""
        return self._executor.run(self._calls.chat(messages, sampling_params, options), use_tqdm)

    def beam_search(
        self, prompts: Prompts, params: BeamSearchParams, *, use_tqdm: bool = True, **options: Any
    ) -> list[BeamSearchOutput]:
        return self._executor.run(self._calls.beam_search(prompts, params, options), use_tqdm)

    def score(
        self,
        prompts: Prompts,
        continuations: Prompts | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[ScoreOutput]:
        """How likely each continuation is after its prompt; or, without any, each prompt itself."""
        return self._executor.run(self._calls.score(prompts, continuations, lora_request), use_tqdm)

    def embed(
        self, texts: Texts, *, use_tqdm: bool = True, **options: Unpack[EmbedOptions]
    ) -> "Floats":
        """A row for each text. One text alone gets one vector."""
        return pooling.embed(self._executor.model, texts, options).run(use_tqdm)

    def rerank(
        self,
        query: Texts,
        documents: Texts,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ScoreOptions],
    ) -> "Floats":
        """A score for each document, in their order. A higher one is a better match."""
        return pooling.rerank(self._executor.model, query, documents, options).run(use_tqdm)

    def classify(
        self, texts: TextsOrPairs, *, use_tqdm: bool = True, **options: Unpack[ScoreOptions]
    ) -> ClassifyOutput:
        return pooling.classify(self._executor.model, texts, options).run(use_tqdm)

    def stream(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Generator[CompletionOutput, None, None]:
        """Yields what is new of each choice. Closing or dropping the stream cancels the rest."""
        options = {"lora_request": lora_request}
        return self._executor.stream(self._calls.generate(prompt, sampling_params, options))

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[CompletionOutput, None, None]:
        return self._executor.stream(self._calls.chat(messages, sampling_params, options))

    def close(self) -> None:
        """Stops the engine. This also happens when the object is collected, and at exit."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncLLM(_LoadedModel):
    """`LLM` for asyncio. Only loading blocks. Cancelling a task cancels its work."""

    async def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        **options: Any,
    ) -> list[RequestOutput]:
        return await self._executor.run_async(
            lambda: self._calls.generate(prompts, sampling_params, options), use_tqdm
        )

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        return await self._executor.run_async(
            lambda: self._calls.chat(messages, sampling_params, options), use_tqdm
        )

    async def beam_search(
        self, prompts: Prompts, params: BeamSearchParams, *, use_tqdm: bool = False, **options: Any
    ) -> list[BeamSearchOutput]:
        return await self._executor.run_async(
            lambda: self._calls.beam_search(prompts, params, options), use_tqdm
        )

    async def score(
        self,
        prompts: Prompts,
        continuations: Prompts | None = None,
        *,
        use_tqdm: bool = False,
        lora_request: LoRARequests = None,
    ) -> list[ScoreOutput]:
        return await self._executor.run_async(
            lambda: self._calls.score(prompts, continuations, lora_request), use_tqdm
        )

    async def embed(
        self, texts: Texts, *, use_tqdm: bool = False, **options: Unpack[EmbedOptions]
    ) -> "Floats":
        return await pooling.embed(self._executor.model, texts, options).run_async(use_tqdm)

    async def rerank(
        self,
        query: Texts,
        documents: Texts,
        *,
        use_tqdm: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> "Floats":
        return await pooling.rerank(self._executor.model, query, documents, options).run_async(
            use_tqdm
        )

    async def classify(
        self, texts: TextsOrPairs, *, use_tqdm: bool = False, **options: Unpack[ScoreOptions]
    ) -> ClassifyOutput:
        return await pooling.classify(self._executor.model, texts, options).run_async(use_tqdm)

    def stream(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[CompletionOutput, None]:
        return self._executor.stream_async(
            lambda: self._calls.generate(prompt, sampling_params, {"lora_request": lora_request})
        )

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[CompletionOutput, None]:
        return self._executor.stream_async(
            lambda: self._calls.chat(messages, sampling_params, options)
        )

    async def close(self) -> None:
        await asyncio.to_thread(self._executor.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
