"""Renders a chat into a prompt."""

import secrets
from collections.abc import Mapping
from typing import Any

import jinja2

from tokenmill.errors import InvalidRequestError, LoadError
from tokenmill.request import Chat, Message
from tokenmill.text.jinja import compile_template

_RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        try:
            self._template = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Give a working one with --chat-template."
            ) from error
        self._variables = {"tools": None, "documents": None, **named_tokens}
        self._names_developer = "developer" in source
        self._accepted_forms: dict[tuple[str, bool], bool] = {}

    def render(self, chat: Chat) -> str:
        if reserved := _RESERVED_VARIABLES & chat.template_kwargs.keys():
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {min(reserved)}. Use the parameter of that name.",
                "chat_template_kwargs",
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        messages = [self._to_dict(message) for message in chat.messages]
        if not chat.continue_final_message:
            return self._run(messages, chat.add_generation_prompt, chat.template_kwargs)

        # Cut where the last text ends. If the template trimmed the marker's space, it would have
        # trimmed the text's too.
        marker = f"END{secrets.token_hex(16)}"
        content = messages[-1]["content"]
        holder, key = (
            (messages[-1], "content") if isinstance(content, str) else (content[-1], "text")
        )
        holder[key] += f"{marker} "
        before, found, after = self._run(messages, False, chat.template_kwargs).rpartition(marker)
        if not found:
            raise InvalidRequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()

    def _run(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, extras: Mapping[str, Any]
    ) -> str:
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render({**self._variables, **extras, **given})
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                f"The chat template refused these messages: {error}", "messages"
            ) from error

    def _to_dict(self, message: Message) -> dict[str, Any]:
        """Keeps the content's form where the template takes it, and else converts it."""
        is_renamed = message.role == "developer" and not self._names_developer
        role = "system" if is_renamed else message.role
        as_parts = self._accepts(role, as_parts=True) and not (
            isinstance(message.content, str) and self._accepts(role, as_parts=False)
        )
        return {**message.extras, "role": role, "content": _content(message.texts, as_parts)}

    def _accepts(self, role: str, as_parts: bool) -> bool:
        """Tries it: the texts must come out, and no trace of the list around them."""
        if (role, as_parts) not in self._accepted_forms:
            texts = ["first-probe", "second-probe"]
            probe = {"role": role, "content": _content(texts, as_parts)}
            question = {"role": "user", "content": _content(["question"], as_parts)}
            chats = {"system": [probe, question], "developer": [probe, question], "user": [probe]}
            try:
                rendered = self._run(chats.get(role, [question, probe]), False, {})
            except InvalidRequestError:
                rendered = ""
            self._accepted_forms[role, as_parts] = all(
                text in rendered and f"'{text}'" not in rendered and f'"{text}"' not in rendered
                for text in texts
            )
        return self._accepted_forms[role, as_parts]


def _content(texts: list[str], as_parts: bool) -> str | list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts] if as_parts else "\n".join(texts)
