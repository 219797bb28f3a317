"""Turns any prompt into token ids that fit the context."""

import bisect
import numbers
import reprlib
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.errors import InvalidRequestError
from tokenmill.request import Chat, Message, Prompt, Request, Text, TokenIds
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.control_tokens import ControlTokenGuard
from tokenmill.text.tokenizer import Tokenizer

_INSTRUCTION_ROLES = ("system", "developer")


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        *,
        vocab_size: int,
        max_model_len: int,
        allow_control_tokens: bool,
        truncate: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._guard = (
            ControlTokenGuard(tokenizer) if tokenizer and not allow_control_tokens else None
        )
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._truncate = truncate

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(
                "This model has no tokenizer.json, so it works on token ids alone.", "prompt"
            )
        return self._tokenizer

    def encode(self, prompt: Prompt) -> list[int]:
        """All of it, whatever its length."""
        if isinstance(prompt, TokenIds):
            self.check_ids(prompt.ids, "prompt")
            return [int(token_id) for token_id in prompt.ids]
        try:
            if isinstance(prompt, Text):
                return self.tokenizer.encode(prompt.text, prompt.add_special_tokens)
            return self._encode_chat(prompt)
        except InvalidRequestError as error:
            error.field = error.field or _field_of(prompt)
            raise

    def encode_to_fit(self, request: Request) -> list[int]:
        """Cuts the prompt only if the request or the operator has asked for that."""
        prompt, params = request.prompt, request.params
        longest = self._max_model_len - (params.max_tokens != 0)
        # Where cutting is allowed, it makes room for the reply too, up to half of the context.
        reply_room = self._max_model_len if params.max_tokens is None else params.max_tokens
        roomy = min(longest, self._max_model_len - min(reply_room, self._max_model_len // 2))

        token_ids = self.encode(prompt)
        if params.truncate_prompt_tokens is not None:
            limit = roomy if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
            token_ids = token_ids[-limit:]
        elif self._truncate and len(token_ids) > longest:
            if isinstance(prompt, Chat):
                token_ids = self._drop_oldest_turns(prompt, roomy)
            else:
                token_ids = token_ids[-roomy:]

        if not token_ids:
            raise InvalidRequestError(
                "The prompt is empty. Send at least one token.", _field_of(prompt)
            )
        if len(token_ids) > longest:
            raise InvalidRequestError(
                f"The prompt has {len(token_ids)} tokens, and this model's maximum context "
                f"length is {self._max_model_len} tokens, the reply included. Shorten it, or "
                "set truncate_prompt_tokens.",
                _field_of(prompt),
                code="context_length_exceeded",
            )
        # A tokenizer can know more tokens than its model does.
        self.check_ids([max(token_ids)], _field_of(prompt))
        return token_ids

    def check_ids(self, token_ids: Sequence[int], field: str) -> None:
        for token_id in token_ids:
            is_whole = type(token_id) is int or isinstance(token_id, numbers.Integral)
            if not is_whole or not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{field} holds the token id {reprlib.repr(token_id)}, but this model's ids "
                    f"run from 0 to {self._vocab_size - 1}.",
                    field,
                )

    def _encode_chat(self, chat: Chat) -> list[int]:
        if self._template is None:
            raise InvalidRequestError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template."
            )
        if not chat.messages:
            raise InvalidRequestError("messages is empty. Send at least one.")
        if self._guard is None:
            return self.tokenizer.encode(self._template.render(chat), chat.add_special_tokens)
        guard = self._guard
        messages = [
            Message(
                message.role,
                guard.hide(message.content)
                if isinstance(message.content, str)
                else guard.hide_parts(message.content),
                guard.hide(message.extras),
            )
            for message in chat.messages
        ]
        hidden = replace(chat, messages=messages, template_kwargs=guard.hide(chat.template_kwargs))
        try:
            rendered = self._template.render(hidden)
        except InvalidRequestError as error:  # which may quote a message
            raise InvalidRequestError(guard.reveal(str(error)), error.field) from None
        return guard.encode(rendered, chat.add_special_tokens)

    def _drop_oldest_turns(self, chat: Chat, limit: int) -> list[int]:
        """A turn starts at a user's message. Instructions and the last turn always stay."""

        def encode_from(start: int) -> list[int]:
            instructions = [m for m in chat.messages[:start] if m.role in _INSTRUCTION_ROLES]
            return self.encode(replace(chat, messages=[*instructions, *chat.messages[start:]]))

        starts = [i for i, message in enumerate(chat.messages) if message.role == "user"] or [0]
        first_to_fit = bisect.bisect_left(starts, True, key=lambda i: len(encode_from(i)) <= limit)
        return encode_from(starts[min(first_to_fit, len(starts) - 1)])


def _field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
