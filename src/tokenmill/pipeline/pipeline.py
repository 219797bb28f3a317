"""A model as the server and the Python API see it: requests go in, and events come out."""

import copy
import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self, cast

from tokenmill.core.adapters import Adapter, AdapterSource
from tokenmill.core.budget import charge, charge_each_choice, scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import BeamSearch, ExtraKey, Job, TokenSource
from tokenmill.core.pooling import PoolingRequest, PoolingSource, Task, can_do, wrong_task
from tokenmill.core.request import Chat, Infill, Prompt, Request, Text
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.pipeline.features import Features, find_features, pooling_features
from tokenmill.pipeline.input.constraints import build_constraint
from tokenmill.pipeline.input.defaults import GenerationDefaults
from tokenmill.pipeline.input.prompts import PromptEncoder, tokenizing_bytes
from tokenmill.pipeline.output.generation import Generation, Watch
from tokenmill.pipeline.output.reply_cost import charge_echo
from tokenmill.pipeline.pooling.pooler import Pooler
from tokenmill.pipeline.pooling.run import PoolingRun
from tokenmill.pipeline.prepared import PreparedRequest
from tokenmill.pipeline.reply_structure import ReplyStructure, plan_reply_structure
from tokenmill.pipeline.special_tokens import ids_of, specials_of
from tokenmill.pipeline.tokenizer import Tokenizer

_NUM_ENDING_TOKENS = 64  # of a prompt, in which to look for the marker of thinking
_JOB_BYTES = 2048
_ID_BYTES = 40  # an int in a list
_LISTED_ID_BYTES = 100  # an entry of a dict or a set
_RUNNING_BYTES_PER_TOKEN = 16  # a sequence's ids, pages and hashes in the engine


class Pipeline:
    def __init__(
        self,
        source: TokenSource,
        tokenizer: Tokenizer | None,
        prompts: PromptEncoder,
        defaults: GenerationDefaults,
        *,
        name: str,
        origin: str,
        commit: str | None,
        pooler: Pooler | None = None,
    ) -> None:
        self.source = source
        self.prompts = prompts
        self.reads_images = prompts.reads_images
        self.name = self.base_name = name  # they differ only `with_adapter`
        self.origin = origin  # the hub id or folder
        self.commit = commit
        self.pooler = pooler  # of a model that generates nothing
        self.tasks: tuple[Task, ...] = pooler.model.tasks if pooler else ("chat",)
        self._tokenizer = tokenizer
        self._specials = specials_of(tokenizer)
        self._defaults = defaults
        # The loader sets these, if the model takes adapters.
        self.adapter_source: AdapterSource | None = None
        self.named_adapters: dict[str, Adapter] = {}  # those of --lora-modules
        self.adapter: Adapter | None = None  # for requests that name none

    def with_adapter(self, adapter: Adapter) -> Self:
        """The model that the adapter makes of this one. It shares the source."""
        adapted = copy.copy(self)
        adapted.adapter, adapted.name, adapted.origin = adapter, adapter.name, adapter.origin
        return adapted

    @property
    def labels(self) -> tuple[str, ...]:
        return self.pooler.model.labels if self.pooler else ()

    @functools.cached_property
    def features(self) -> Features:
        if self.pooler:
            return pooling_features(self.tasks, self.source.max_model_len)
        return find_features(self.prompts, self._defaults)

    def prepare(
        self,
        request: Request,
        previous: PreparedRequest | None = None,
        *,
        client_id: str = "",
        request_id: str = "",
    ) -> PreparedRequest:
        """Tokenizes, and raises every InvalidRequestError. Keep it off the event loop.

        What the request has in common with the `previous` one is not built again.
        """
        self.require("chat")
        request = self._with_default_stop(request)
        prompt, params, vocab_size = request.prompt, request.params, self.source.vocab_size
        self._check(params)
        _charge_job(params)
        encoded = self.prompts.encode_to_fit(request)
        prompt_ids, is_cut, tiles = (
            encoded.token_ids,
            encoded.is_cut,
            self.prompts.tiles_of(encoded),
        )
        charge(_ID_BYTES * len(prompt_ids), "the prompt's tokens")
        charge_each_choice(_RUNNING_BYTES_PER_TOKEN * len(prompt_ids), "the prompt's tokens")
        structure = (
            self._structure_of(prompt, params, prompt_ids) if isinstance(prompt, Chat) else None
        )

        end_ids = self._end_ids_of(prompt)
        stop_ids = frozenset(params.stop_token_ids or ()).union(
            () if params.ignore_eos else end_ids
        )
        if params.min_tokens and len(stop_ids) == vocab_size:
            raise InvalidRequestError("With min_tokens, not every id can stop.", "stop_token_ids")
        max_tokens = self._defaults.max_tokens if params.max_tokens is None else params.max_tokens
        max_new_tokens = self.source.max_model_len - len(prompt_ids)
        num_logprobs = params.logprobs and min(params.logprobs, vocab_size)
        sampling = self._defaults.resolve(params, vocab_size)
        if previous and previous.request.params.bad_words is params.bad_words:
            banned_sequences = previous.job.sampling.banned_sequences
        else:
            banned_sequences = self._encode_bad_words(params)
        if previous and _has_same_constraint(previous, request, structure):
            constraint = previous.job.constraint
        else:
            constraint = build_constraint(
                structure, params.structured_outputs, self._specials, end_ids
            )
        job = Job(
            prompt_ids=prompt_ids,
            sampling=replace(sampling, banned_sequences=banned_sequences),
            max_tokens=max_new_tokens if max_tokens is None else min(max_tokens, max_new_tokens),
            min_tokens=params.min_tokens,
            stop_ids=stop_ids,
            generated_ids=((),) * params.num_samples,
            # Samples are ranked by their logprobs.
            num_logprobs=num_logprobs or 0 if params.num_samples > params.n else num_logprobs,
            num_prompt_logprobs=params.prompt_logprobs and min(params.prompt_logprobs, vocab_size),
            constraint=constraint,
            beams=_beams_of(params),
            adapter=request.adapter or self.adapter,
            cache_salt=params.cache_salt or "",
            extra_keys=[ExtraKey(int(tile.positions[0]), tile.digest) for tile in tiles],
            tiles=tiles,
            priority=request.priority,
            client_id=client_id,
            request_id=request_id,
        )
        self.source.check(job)
        text = prompt.text if isinstance(prompt, Text) and not is_cut else None
        prepared = PreparedRequest(request, job, text, structure)
        charge_echo(prepared)
        return prepared

    def generate(
        self,
        requests: Sequence[PreparedRequest],
        max_running: int | None = None,
        watch: Watch | None = None,
    ) -> Generation:
        """Further requests wait while `max_running` choices are with the engine."""
        return Generation(self.source, self._tokenizer, requests, max_running or sys.maxsize, watch)

    def require(self, task: Task) -> None:
        if not can_do(self.tasks, task):
            raise wrong_task(self.name, self.tasks, task, "Choose another model.")

    def pool(
        self, request: PoolingRequest, client_id: str = "", request_id: str = ""
    ) -> PoolingRun:
        """For a model that embeds, reranks or classifies. Nothing is tokenized yet."""
        assert self.pooler, "`require` refuses any other"
        source = cast(PoolingSource, self.source)
        return PoolingRun(self.pooler, source, request, client_id, request_id)

    def close(self) -> None:
        self.source.close()

    def _with_default_stop(self, request: Request) -> Request:
        stop, params = self._defaults.stop_strings, request.params
        if not stop or params.stop is not None or params.use_beam_search:
            return request
        return replace(request, params=replace(params, stop=stop))

    def _check(self, params: SamplingParams) -> None:
        if params.stop_strings and self._tokenizer is None:
            raise InvalidRequestError("stop needs a tokenizer. Use stop_token_ids.", "stop")
        if params.bad_words and self._tokenizer is None:
            raise InvalidRequestError("bad_words needs a tokenizer. Use logit_bias.", "bad_words")
        self.prompts.check_ids(params.stop_token_ids or (), "stop_token_ids")
        self.prompts.check_ids(list(params.logit_bias or ()), "logit_bias")

    def _structure_of(
        self, chat: Chat, params: SamplingParams, prompt_ids: list[int]
    ) -> ReplyStructure | None:
        template = self.prompts.template_for(chat)
        utf8 = b"".join(map(self.prompts.tokenizer.token_bytes, prompt_ids[-_NUM_ENDING_TOKENS:]))
        ending = utf8.decode(errors="replace")
        return plan_reply_structure(
            chat, params.structured_outputs, template.tool_format, template.reasoning, ending
        )

    def _end_ids_of(self, prompt: Prompt) -> frozenset[int]:
        own: Iterable[int] = ()
        if isinstance(prompt, Infill):
            own = self.prompts.infill.stop_ids
        elif isinstance(prompt, Chat) and prompt.tools:
            spellings = self.prompts.template_for(prompt).tool_format.end_tokens
            own = ids_of(self.prompts.tokenizer, *spellings)
        return self._defaults.end_ids.union(id for id in own if id < self.source.vocab_size)

    def _encode_bad_words(self, params: SamplingParams) -> list[list[int]]:
        """Each as it starts a line, and as it follows a space."""
        words = (word.lstrip(" ") or word for word in params.bad_words or ())
        texts = dict.fromkeys(space + word for word in words for space in ("", " "))
        with scratch(sum(map(tokenizing_bytes, texts)), "tokenizing bad_words", "bad_words"):
            encoded = [self.prompts.tokenizer.encode(text, False) for text in texts]
        return [ids for ids in encoded if ids and max(ids) < self.source.vocab_size]


def _charge_job(params: SamplingParams) -> None:
    """Each job has its own tables of these."""
    charge(_JOB_BYTES, "its prompts", "prompt")
    for name, num_ids in (
        ("logit_bias", len(params.logit_bias or ())),
        ("stop_token_ids", len(params.stop_token_ids or ())),
        ("bad_words", sum(map(len, params.bad_words or ()))),  # about one id for each character
        ("stop", len(params.stop_strings) * params.num_samples // 8),  # only a reference each
    ):
        if num_ids:
            charge(_LISTED_ID_BYTES * num_ids, f"{name} for each prompt", name)


def _has_same_constraint(
    previous: PreparedRequest, request: Request, structure: ReplyStructure | None
) -> bool:
    return (
        structure is None
        and previous.structure is None
        and type(request.prompt) is type(previous.request.prompt) is not Chat  # the same end ids
        and request.params.structured_outputs is previous.request.params.structured_outputs
    )


def _beams_of(params: SamplingParams) -> BeamSearch | None:
    if not params.use_beam_search:
        return None
    return BeamSearch(
        width=params.best_of or params.n,
        length_penalty=params.length_penalty,
        early_stopping=params.early_stopping,
    )
