"""Turns any prompt into token ids that fit the context."""

import bisect
import functools
import numbers
import reprlib
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenmill.core.budget import scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import Tile
from tokenmill.core.request import INSTRUCTION_ROLES, Chat, Infill, Prompt, Request, Text, TokenIds
from tokenmill.pipeline.input.chat_template import ChatTemplate
from tokenmill.pipeline.input.control_tokens import ControlTokenGuard
from tokenmill.pipeline.input.images.parts import WithImages, without_images
from tokenmill.pipeline.input.images.reader import ImageReader, Picture
from tokenmill.pipeline.input.infill import InfillEncoder
from tokenmill.pipeline.tokenizer import Tokenizer

# Tokenizing takes memory for each byte of a text, and more for each word, digit or sign in it.
_BYTES_PER_TEXT_BYTE = 120
_BYTES_PER_WORD = 270
_LETTERS = string.ascii_letters.encode() + bytes(range(128, 256))
_RENDERING_BYTES_PER_CHARACTER = 16
_RENDERING_BYTES_PER_ITEM = 4096  # a message, a call or a tool; mostly for the template's time
# So long texts are measured in pieces.
_PIECE_CHARACTERS = 2**18
_MAX_CHARACTERS_PER_TOKEN = 16


class Encoded(NamedTuple):
    token_ids: list[int]
    is_cut: bool = False  # the prompt's start is missing
    pictures: Sequence[Picture] = ()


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
        tool_template: ChatTemplate | None = None,
        images: ImageReader | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._images = images
        self._tool_template = tool_template or template
        self._guard = (
            ControlTokenGuard(tokenizer) if tokenizer and not allow_control_tokens else None
        )
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._truncate = truncate

    @property
    def reads_images(self) -> bool:
        return self._images is not None

    @property
    def max_model_len(self) -> int:
        return self._max_model_len

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def template_source(self) -> str | None:
        return self._template.source if self._template else None

    @functools.cached_property
    def infill(self) -> InfillEncoder:
        return InfillEncoder(self.tokenizer)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(
                "This model has no tokenizer.json, so it works on token ids alone.", "prompt"
            )
        return self._tokenizer

    def template_for(self, chat: Chat) -> ChatTemplate:
        template = self._tool_template if chat.tools else self._template
        if template is None:
            raise InvalidRequestError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template.",
                "messages",
            )
        return template

    def encode(self, prompt: Text | Chat) -> list[int]:
        """All of it, even if it does not fit the context."""
        prompt = self._open_images(prompt)
        text, pictures = self._to_text(prompt)
        self._check_size(prompt, len(text))
        return self._expand(Encoded(self._tokenize(prompt, text), False, pictures)).token_ids

    def tiles_of(self, encoded: Encoded) -> list[Tile]:
        if not (self._images and encoded.pictures):
            return []
        return self._images.tiles(encoded.token_ids, encoded.pictures)

    def encode_to_fit(self, request: Request) -> Encoded:
        """Cuts the prompt only if the request or the operator has asked for that."""
        prompt, params, context = request.prompt, request.params, self._max_model_len
        longest = context - (params.max_tokens != 0)
        # Where a prompt must be cut anyway, that makes room for the reply: up to half the context.
        reply_tokens = min(
            context if params.max_tokens is None else params.max_tokens, context // 2
        )
        cut_length = min(longest, context - reply_tokens)

        prompt = prompt if isinstance(prompt, Infill) else self._open_images(prompt)
        encoded = self._encode_ending(prompt)
        may_cut = self._truncate if request.truncate is None else request.truncate
        is_too_long = len(encoded.token_ids) > longest
        if params.truncate_prompt_tokens not in (None, -1):
            encoded = self._keep_last(
                prompt, encoded, min(params.truncate_prompt_tokens or 0, longest)
            )
        elif is_too_long and may_cut and isinstance(prompt, Chat):
            encoded = self._drop_oldest_turns(prompt, cut_length)
        elif is_too_long and (may_cut or params.truncate_prompt_tokens):
            encoded = self._keep_last(prompt, encoded, cut_length)

        token_ids, field = encoded.token_ids, _field_of(prompt)
        if not token_ids or (isinstance(prompt, Text) and not prompt.text):
            raise InvalidRequestError("The prompt is empty. Send at least one token.", field)
        if len(token_ids) > longest:
            raise InvalidRequestError(
                f"The prompt is too long: {len(token_ids)} tokens > {longest} maximum"
                f"{', counting only its end' * encoded.is_cut}. This model's maximum context "
                f"length is {context} tokens, the reply included. Shorten it, or set "
                "truncate_prompt_tokens.",
                field,
                code="context_length_exceeded",
            )
        self.check_ids([max(token_ids)], field)  # a tokenizer can know more tokens than its model
        return encoded

    def check_ids(self, token_ids: Sequence[int], field: str) -> None:
        for token_id in token_ids:
            is_whole = type(token_id) is int or isinstance(token_id, numbers.Integral)
            if not is_whole or not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{field} holds the token id {reprlib.repr(token_id)}, but this model's ids "
                    f"run from 0 to {self._vocab_size - 1}.",
                    field,
                )

    def _check_size(self, prompt: Prompt, num_characters: int) -> None:
        limit = max(4 * _PIECE_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * self._max_model_len)
        if num_characters > limit:
            raise InvalidRequestError(
                f"The text has {num_characters} characters, and at most {limit} are tokenized at "
                "once. Split it.",
                _field_of(prompt),
            )

    def _encode_ending(self, prompt: Prompt) -> Encoded:
        """The whole prompt; or, of one that is far too long, an ending that is still too long."""
        if isinstance(prompt, TokenIds):
            with scratch(_BYTES_PER_TEXT_BYTE * len(prompt.ids), "checking its ids", "prompt"):
                self.check_ids(prompt.ids, "prompt")
                if self._images and prompt.images:
                    token_ids, pictures = self._images.fill_in_ids(prompt)
                    return self._expand(Encoded(token_ids, False, pictures))
                return Encoded([int(token_id) for token_id in prompt.ids])
        if isinstance(prompt, Infill):
            self._check_size(prompt, len(prompt.prefix) + len(prompt.suffix))
            with scratch(tokenizing_bytes(prompt.prefix + prompt.suffix), "tokenizing", "prompt"):
                return Encoded(self.infill.encode(prompt))
        text, pictures = self._to_text(prompt)
        start, num_tokens = len(text), 0
        while start > _PIECE_CHARACTERS and num_tokens <= 2 * self._max_model_len + 64:
            start -= _PIECE_CHARACTERS
            num_tokens += len(self._tokenize(prompt, text[start : start + _PIECE_CHARACTERS]))
        is_cut = num_tokens > 2 * self._max_model_len + 64
        token_ids = self._tokenize(prompt, text[start:] if is_cut else text)
        return self._expand(Encoded(token_ids, is_cut, pictures))

    def _open_images(self, prompt: WithImages) -> WithImages:
        if not prompt.images:
            return prompt
        return self._images.open(prompt) if self._images else without_images(prompt)

    def _expand(self, encoded: Encoded) -> Encoded:
        if not (self._images and encoded.pictures):
            return encoded
        token_ids = self._images.expand(encoded.token_ids, encoded.pictures, encoded.is_cut)
        return encoded._replace(token_ids=token_ids)

    def _to_text(self, prompt: Text | Chat) -> tuple[str, list[Picture]]:
        if not (self._images and prompt.images):
            return prompt.text if isinstance(prompt, Text) else self._render(prompt), []
        if isinstance(prompt, Text):
            return self._images.fill_in(prompt.text, prompt.images)
        takes_parts = self.template_for(prompt).writes_images(self._images.marker)
        return self._images.render(prompt, self._render, takes_parts)

    def _render(self, prompt: Chat) -> str:
        render = self.template_for(prompt).render
        if not prompt.messages:
            raise InvalidRequestError("messages is empty. Send at least one.", "messages")
        try:
            with scratch(_rendering_bytes(prompt), "the chat template", "messages"):
                return self._guard.render(prompt, render) if self._guard else render(prompt)
        except RecursionError:
            raise InvalidRequestError(
                "The messages or the tools are nested too deeply. Flatten them.", "messages"
            ) from None

    def _tokenize(self, prompt: Text | Chat, text: str) -> list[int]:
        encoder = self._guard if self._guard and isinstance(prompt, Chat) else self.tokenizer
        with scratch(tokenizing_bytes(text), "tokenizing", _field_of(prompt)):
            return encoder.encode(text, prompt.add_special_tokens)

    def _keep_last(self, prompt: Prompt, encoded: Encoded, limit: int) -> Encoded:
        """A BOS that the tokenizer added stays in front."""
        token_ids = encoded.token_ids
        if len(token_ids) <= limit:
            return encoded
        if isinstance(prompt, Infill):
            raise InvalidRequestError(
                f"The prompt and the suffix have {len(token_ids)} tokens, over the limit of "
                f"{limit}, and cannot be truncated. Shorten them.",
                "suffix",
                code="context_length_exceeded",
            )
        added = self._tokenize(prompt, "") if isinstance(prompt, Text) and limit > 1 else []
        kept = token_ids[:1] if token_ids[:1] == added[:1] else []
        kept += token_ids[len(token_ids) - limit + len(kept) :]
        return encoded._replace(token_ids=kept, is_cut=True)

    def _drop_oldest_turns(self, chat: Chat, limit: int) -> Encoded:
        """A turn starts at a user's message. Instructions and the last turn always stay."""

        def encode_from(start: int) -> Encoded:
            instructions = [m for m in chat.messages[:start] if m.role in INSTRUCTION_ROLES]
            shorter = replace(chat, messages=[*instructions, *chat.messages[start:]])
            return self._encode_ending(shorter)

        starts = [i for i, message in enumerate(chat.messages) if message.role == "user"] or [0]
        first_to_fit = bisect.bisect_left(
            starts, True, key=lambda i: len(encode_from(i).token_ids) <= limit
        )
        return encode_from(starts[min(first_to_fit, len(starts) - 1)])._replace(is_cut=True)


def tokenizing_bytes(text: str) -> int:
    """About the most memory that tokenizing it takes: from 150 to 390 times its size."""
    utf8 = text.encode(errors="replace")
    breaks = utf8.translate(None, _LETTERS)
    num_signs = len(breaks.translate(None, b" 0123456789"))  # a word may start after each
    return _BYTES_PER_TEXT_BYTE * len(utf8) + _BYTES_PER_WORD * min(
        len(breaks) + num_signs, len(utf8)
    )


def _rendering_bytes(chat: Chat) -> int:
    calls = [call for message in chat.messages for call in message.tool_calls]
    texts = [text for message in chat.messages for text in (*message.texts, message.reasoning)]
    num_characters = sum(map(len, texts)) + sum(len(call.arguments) for call in calls)
    num_items = len(chat.messages) + len(calls) + len(chat.tools)
    return _RENDERING_BYTES_PER_CHARACTER * num_characters + _RENDERING_BYTES_PER_ITEM * num_items


def _field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
