"""Keeps a control token that a message spells from acting as that token."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import tokenizers

from tokenmill.core.budget import charge, check_cancelled
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Chat, Message, Tool, ToolCall
from tokenmill.pipeline.special_tokens import specials_of
from tokenmill.pipeline.tokenizer import Tokenizer, encode_with
from tokenmill.pipeline.tool_calls.history import arguments_of

_BYTES_PER_HIDDEN_TOKEN = 256  # 49 digits, in a few copies


class ControlTokenGuard:
    """Hides such spellings from the template, and encodes them as ordinary text afterwards.

    The rendered prompt then has two kinds of spelling: the template's own, and hidden ones. To
    encode it in one piece, and so with the same word boundaries as any prompt, the template's are
    renamed to aliases that a second tokenizer knows. That one reads the real spellings as text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        specials = specials_of(tokenizer)
        self._id_of, self._spelling = specials.id_of, specials.spelling
        # Digits, which no template's filter changes. Nobody can guess them, and none is ever shown.
        self._mark = str(10**38 + secrets.randbits(126))
        self._hidden = re.compile(rf"{self._mark}(\d{{10}})")

    def render(self, chat: Chat, render: Callable[[Chat], str]) -> str:
        """Text for `encode`. Every role is guarded, as a model can repeat what a user spelled."""
        hidden = replace(
            chat,
            messages=list(map(self._hide_message, chat.messages)),
            template_kwargs=self._hide(chat.template_kwargs),
            tools=list(map(self._hide_tool, chat.tools)),
            reasoning_effort=self._hide(chat.reasoning_effort),
        )
        try:
            return render(hidden)
        except InvalidRequestError as error:  # which may quote a message
            raise InvalidRequestError(self._reveal(str(error)), error.field, error.code) from None

    def encode(self, rendered: str, add_special_tokens: bool) -> list[int]:
        if self._mark not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens)
        backend, real_ids = self._aliasing_tokenizer
        text = self._reveal(self._spelling.sub(lambda m: self._alias(self._id_of[m[0]]), rendered))
        return [real_ids.get(id, id) for id in encode_with(backend, text, add_special_tokens)]

    def _hide_tool(self, tool: Tool) -> Tool:
        check_cancelled()
        description, parameters = self._hide([tool.description, tool.parameters])
        return replace(tool, description=description, parameters=parameters)

    def _hide_message(self, message: Message) -> Message:
        check_cancelled()
        calls = [
            ToolCall(
                self._hide(call.id),
                self._hide(call.name),
                # Decoded first, since JSON's escapes can spell a token too.
                json.dumps(self._hide(arguments_of(call))),
            )
            for call in message.tool_calls
        ]
        return Message(
            message.role,
            self._hide_content(message),
            self._hide(message.extras),
            self._hide(message.reasoning),
            calls,
            self._hide(message.tool_call_id),
        )

    def _hide(self, value: Any) -> Any:
        """Copies JSON-like data, with the spellings in its strings hidden."""
        if isinstance(value, str):
            return self._hide_text(value)
        if isinstance(value, Mapping):
            return {self._hide_key(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item) for item in value]
        return value

    def _hide_text(self, text: str) -> str:
        num_found = sum(1 for _ in self._spelling.finditer(text))
        if not num_found:
            return text
        charge(num_found * _BYTES_PER_HIDDEN_TOKEN, "the control tokens in its text", "messages")
        return self._spelling.sub(lambda m: f"{self._mark}{self._id_of[m[0]]:010}", text)

    def _hide_key(self, key: Any) -> Any:
        """Some templates write `<parameter=KEY>`, whose last character could complete a token."""
        hidden = self._hide(key)
        return self._hide(f"{hidden}>") if self._spelling.search(f"{hidden}>") else hidden

    def _hide_content(self, message: Message) -> Any:
        """Templates join parts, some after trimming, so those that spell a token together merge."""
        hidden = self._hide(message.content)
        if isinstance(message.content, str):
            return hidden
        joinings = ("".join(hidden), "".join(part.strip() for part in hidden))
        return (
            [self._hide("".join(message.texts))]
            if any(map(self._spelling.search, joinings))
            else hidden
        )

    def _reveal(self, text: str) -> str:
        tokens = self._tokenizer.special_tokens
        return self._hidden.sub(lambda m: str(tokens[int(m[1])].content), text)

    def _alias(self, token_id: int) -> str:
        return f"<{token_id}:{self._mark}>"

    @functools.cached_property
    def _aliasing_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Built on first need, since it doubles the tokenizer's memory."""
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        specials = self._tokenizer.special_tokens
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for id, token in specials.items()
            ]
        )
        return backend, {encode_with(backend, self._alias(id), False)[0]: id for id in specials}
