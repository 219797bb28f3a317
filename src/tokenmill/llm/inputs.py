"""What the Python API takes, read into requests."""

import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Literal, NotRequired, TypedDict

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Chat, Image, Prompt, Request, Text, TokenIds
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.core.vllm.keywords import SAMPLING_KEYWORDS
from tokenmill.pipeline.input.message_dicts import (
    to_allowed_tools,
    to_messages,
    to_tool_choice,
    to_tools,
)


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]


PromptInput = str | Sequence[int] | TextPrompt | TokensPrompt
Prompts = PromptInput | Iterable[PromptInput]
Conversation = Sequence[Mapping[str, Any]]  # messages in OpenAI's form
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class LoRARequest:
    """The adapter is read when its id is new, has another path, or comes with `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""  # a folder or a hub id; none for one of `lora_modules`
    base_model_name: str | None = None  # has no effect
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.lora_int_id, int) or self.lora_int_id < 1:
            raise InvalidRequestError("lora_int_id must be a whole number from 1.", "lora_int_id")


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None
    priority: Sequence[int] | None
    lora_request: LoRARequests


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # has no effect: beams are ranked by the model's own logprobs
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    early_stopping: bool | Literal["never"] = False

    def to_sampling_params(self) -> SamplingParams:
        return SamplingParams(
            use_beam_search=True,
            n=self.beam_width,
            max_tokens=self.max_tokens,
            ignore_eos=self.ignore_eos,
            length_penalty=self.length_penalty,
            include_stop_str_in_output=self.include_stop_str_in_output,
            early_stopping=self.early_stopping,
            logprobs=0,
        )


def list_prompts(prompts: Any) -> list[Text | TokenIds]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [_to_prompt(prompts)]
    items = list(prompts)
    is_one_prompt = bool(items) and isinstance(items[0], numbers.Integral)
    return [_to_prompt(prompt) for prompt in ([items] if is_one_prompt else items)]


def list_chats(messages: Any, options: ChatOptions) -> list[Chat]:
    """`messages` is one conversation, or a list of them."""
    is_list = isinstance(messages, list | tuple) and all(
        isinstance(item, list | tuple) for item in messages
    )
    continues = options.get("continue_final_message", False)
    chat = Chat(
        messages=(),
        add_generation_prompt=options.get("add_generation_prompt", not continues),
        continue_final_message=continues,
        template_kwargs=options.get("chat_template_kwargs") or {},
        tools=to_tools(options.get("tools")),
        tool_choice=to_tool_choice(options.get("tool_choice")),
        allowed_tools=to_allowed_tools(options.get("tool_choice")),
        parallel_tool_calls=options.get("parallel_tool_calls", True),
    )
    return [
        replace(chat, messages=to_messages(own)) for own in (messages if is_list else [messages])
    ]


def pair_up(prompts: Sequence[Prompt], sampling_params: Any) -> list[Request]:
    params = SamplingParams() if sampling_params is None else sampling_params
    params_list = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if not all(isinstance(own, SamplingParams) for own in params_list):
        raise InvalidRequestError(
            "sampling_params must be a SamplingParams, or a list of them.", "sampling_params"
        )
    check_one_each(prompts, params_list, "sampling_params")
    # A copy is checked anew, and is safe from later changes.
    copies = {id(own): own for own in params_list}
    copies = {key: _copy(own) for key, own in copies.items()}
    pairs = zip(prompts, params_list, strict=True)
    return [_to_request(prompt, copies[id(own)]) for prompt, own in pairs]


def prioritize(requests: list[Request], priorities: Any) -> list[Request]:
    if priorities is None:
        return requests
    if not isinstance(priorities, Collection) or not all(
        isinstance(each, numbers.Integral) for each in priorities
    ):
        raise InvalidRequestError("priority takes a list of whole numbers.", "priority")
    check_one_each(requests, priorities, "priority")
    return [replace(r, priority=int(p)) for r, p in zip(requests, priorities, strict=True)]


def check_one_each(prompts: Sized, others: Sized, name: str) -> None:
    if len(others) != len(prompts):
        raise InvalidRequestError(
            f"There are {len(prompts)} prompts and {len(others)} {name}. Give one for each.", name
        )


def _copy(params: SamplingParams) -> SamplingParams:
    """A script may have assigned to a field that only vLLM has."""
    assigned = {k: v for k, v in vars(params).items() if k in SAMPLING_KEYWORDS.options}
    return replace(params, **assigned)


def _to_request(prompt: Prompt, params: SamplingParams) -> Request:
    if params.thinking_token_budget in (None, -1):
        return Request(prompt, params)
    if not isinstance(prompt, Chat):
        raise InvalidRequestError(
            "thinking_token_budget needs the chat template. Use chat in place of generate.",
            "thinking_token_budget",
        )
    return Request(replace(prompt, thinking_budget_tokens=params.thinking_token_budget), params)


def _to_images(data: Any) -> list[Image]:
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise InvalidRequestError("multi_modal_data takes only the key 'image'.", "prompt")
    given = data.get("image", [])
    sources = given if isinstance(given, list | tuple) else [given]
    return [Image(source, f"multi_modal_data.image[{i}]") for i, source in enumerate(sources)]


def _to_prompt(prompt: Any) -> Text | TokenIds:
    images = []
    if isinstance(prompt, Mapping):
        if others := {key for key in prompt if prompt[key] is not None} - {
            "prompt",
            "prompt_token_ids",
            "multi_modal_data",
        }:
            raise InvalidRequestError(
                f"A prompt holds 'prompt' or 'prompt_token_ids', not {others.pop()!r}.", "prompt"
            )
        token_ids = prompt.get("prompt_token_ids")
        images = _to_images(prompt.get("multi_modal_data") or {})
        prompt = prompt.get("prompt") if token_ids is None else token_ids
    if isinstance(prompt, str):
        return Text(prompt, images=images)
    try:
        return TokenIds(list(prompt), images)
    except TypeError:
        raise InvalidRequestError(
            "A prompt is a string or a list of token ids.", "prompt"
        ) from None
