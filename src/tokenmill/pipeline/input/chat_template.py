"""Renders a chat into a prompt."""

import functools
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, cast, get_args

import jinja2

from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.request import Chat, Message, Tool, ToolCall
from tokenmill.pipeline.input.jinja import compile_template
from tokenmill.pipeline.reasoning import (
    declines_thinking,
    find_reasoning_format,
    thinking_variables,
)
from tokenmill.pipeline.tool_calls import prompting
from tokenmill.pipeline.tool_calls.formats.hermes import GENERIC
from tokenmill.pipeline.tool_calls.history import arguments_of, fit_history
from tokenmill.pipeline.tool_calls.registry import find_tool_format

_Form = Literal["object", "string"]

_RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})
# To try out what a template does with tools.
_TOOL = Tool("probe_tool", "probe-description")
_CALL = ToolCall("probecall", _TOOL.name, '{"key": "probe-value"}')
_HISTORY = (
    Message("user", "question"),
    Message("assistant", "", tool_calls=[_CALL]),
    Message("tool", "probe-result", {"name": _TOOL.name}, tool_call_id=_CALL.id),
)


class ChatTemplate:
    def __init__(
        self, source: str, named_tokens: Mapping[str, str], tool_call_parser: str | None = None
    ) -> None:
        self.source = source
        self.tool_format = find_tool_format(source, tool_call_parser)
        self.reasoning = find_reasoning_format(source)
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
        chat = self._write_in_tools(chat)
        messages = [self._to_dict(message) for message in chat.messages]
        variables = {**thinking_variables(chat), **chat.template_kwargs}
        if chat.offers_tools and self._lists_tools:
            variables["tools"] = list(map(prompting.describe, chat.tools))
        if chat.continue_final_message:
            return self._run_to_continue(messages, variables)
        prompt = self._run(messages, chat.add_generation_prompt, variables)
        if self.reasoning and self.reasoning.is_open_after(prompt) and declines_thinking(chat):
            return f"{prompt}{self.reasoning.closing}\n\n"  # the template has no switch
        return prompt

    def _write_in_tools(self, chat: Chat) -> Chat:
        """As text, whatever of the tools and the calls the template would leave out."""
        format = self.tool_format
        has_calls = any(message.tool_calls for message in chat.messages)
        if has_calls:
            chat = replace(chat, messages=fit_history(format, chat.messages))
        if chat.offers_tools and not self._lists_tools:
            chat = prompting.instruct(format, chat)
            if not (self._accepts("system", False) or self._accepts("system", True)):
                chat = prompting.without_system(chat)
        return prompting.retell(format, chat) if has_calls and not self._argument_form else chat

    def _run_to_continue(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """Cuts where the last text ends.

        If the template trimmed the marker's space, it would have trimmed the text's too.
        """
        marker = f"END{secrets.token_hex(16)}"
        content = messages[-1]["content"] = messages[-1]["content"] or ""
        holder, key = (
            (messages[-1], "content") if isinstance(content, str) else (content[-1], "text")
        )
        holder[key] += f"{marker} "
        before, found, after = self._run(messages, False, variables).rpartition(marker)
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

    def _to_dict(self, message: Message, argument_form: _Form | None = None) -> dict[str, Any]:
        """Keeps the content's form where the template takes it, and else converts it."""
        is_renamed = message.role == "developer" and not self._names_developer
        role = "system" if is_renamed else message.role
        as_parts = self._accepts(role, as_parts=True) and not (
            isinstance(message.content, str) and self._accepts(role, as_parts=False)
        )
        fields = {**message.extras, "role": role, "content": _content(message.texts, as_parts)}
        if message.tool_call_id is not None:
            fields["tool_call_id"] = message.tool_call_id
        if message.tool_calls:
            form = argument_form or self._argument_form
            fields["tool_calls"] = [_call_to_dict(call, form) for call in message.tool_calls]
            if not any(message.texts):
                fields["content"] = self.tool_format.empty_content
        if message.reasoning and self.reasoning and self.reasoning.is_content_part:
            thought = {"type": "thinking", "thinking": message.reasoning}
            fields["content"] = [thought, *_content(message.texts, as_parts=True)]
        elif message.reasoning:
            fields["reasoning_content"] = fields["reasoning"] = message.reasoning
            if not (message.tool_calls and any(message.texts)):  # gpt-oss refuses all three
                fields["thinking"] = message.reasoning
        return fields

    @functools.cached_property
    def _lists_tools(self) -> bool:
        """A template that does so in a format which we do not know never gets to see them."""
        rendered = self._try([self._to_dict(_HISTORY[0])], tools=[prompting.describe(_TOOL)])
        return "probe-description" in rendered and self.tool_format is not GENERIC

    @functools.cached_property
    def _argument_form(self) -> _Form | None:
        """How it takes the arguments of earlier calls. None if it leaves out calls or results."""
        for form in () if self.tool_format is GENERIC else get_args(_Form):
            messages = [self._to_dict(message, form) for message in _HISTORY]
            rendered = self._try(messages, tools=[prompting.describe(_TOOL)])
            if "probe-value" in rendered and "probe-result" in rendered:
                return cast(_Form, form)
        return None

    def _try(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self._run(messages, False, variables)
        except InvalidRequestError:
            return ""

    def _accepts(self, role: str, as_parts: bool) -> bool:
        """Tries it: the texts must come out, and no trace of the list around them."""
        if (role, as_parts) not in self._accepted_forms:
            texts = ["first-probe", "second-probe"]
            probe = {"role": role, "content": _content(texts, as_parts)}
            question = {"role": "user", "content": _content(["question"], as_parts)}
            chats = {"system": [probe, question], "developer": [probe, question], "user": [probe]}
            rendered = self._try(chats.get(role, [question, probe]))
            self._accepted_forms[role, as_parts] = all(
                text in rendered and f"'{text}'" not in rendered and f'"{text}"' not in rendered
                for text in texts
            )
        return self._accepted_forms[role, as_parts]


def _call_to_dict(call: ToolCall, form: _Form | None) -> dict[str, Any]:
    arguments = call.arguments if form == "string" else arguments_of(call)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _content(texts: list[str], as_parts: bool) -> str | list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts] if as_parts else "\n".join(texts)
