"""Refuses the parameters of OpenAI's and vLLM's that a route would otherwise ignore."""

from typing import Any

from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.api.wire import WireModel

# Each with the values that ask for nothing. A body that declares one of these supports it.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "background": (False,),
    "chat_template": (),
    "conversation": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "infilling": (False,),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": ([], ["text"]),
    "moderation": (),
    "prompt_embeds": (),
    "reasoning_effort": ("none",),
    "repetition_detection": ({},),
    "return_token_ids": (False,),
    "suffix": ("",),
    "suffix_first": (False,),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "watermarking": (False,),
    "web_search_options": (),
}


def refuse_unsupported(body: WireModel) -> None:
    for name, value in (body.model_extra or {}).items():
        if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
            raise unsupported(name)


def unsupported(field: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{field} is not supported here. Leave it out.", field, "unsupported_parameter"
    )
