"""Renders a chat into a prompt."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal, get_args

import jinja2

from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.request import INSTRUCTION_ROLES, Chat, Message, Tool, ToolCall
from tokenmill.pipeline.input.chat_adapter import adapt
from tokenmill.pipeline.input.chat_shapes import PROBE_TOOL, probe_chat
from tokenmill.pipeline.input.images.parts import IMAGE_PART
from tokenmill.pipeline.input.jinja import compile_template
from tokenmill.pipeline.reasoning import (
    declines_thinking,
    find_reasoning_format,
    thinking_variables,
)
from tokenmill.pipeline.tool_calls import prompting
from tokenmill.pipeline.tool_calls.arguments.json import to_json
from tokenmill.pipeline.tool_calls.formats.hermes import GENERIC
from tokenmill.pipeline.tool_calls.history import arguments_of, fit_history
from tokenmill.pipeline.tool_calls.registry import find_tool_format

_Form = Literal["object", "string"]

_RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})
_NUM_REMEMBERED_SHAPES = 1024
_PROBE_TOOLS = [prompting.describe(PROBE_TOOL)]


class _RefusedError(InvalidRequestError):
    """The template raised."""


class ChatTemplate:
    def __init__(
        self,
        source: str,
        named_tokens: Mapping[str, str],
        tool_call_parser: str | None = None,
        default_kwargs: Mapping[str, Any] | None = None,
        content_format: Literal["auto", "string", "openai"] = "auto",
        opening: Sequence[Message] = (),
    ) -> None:
        if reserved := _RESERVED_VARIABLES.intersection(default_kwargs or ()):
            raise LoadError(
                f"--default-chat-template-kwargs cannot set {min(reserved)}, which each request "
                "brings. Leave it out."
            )
        self.source = source
        self.opening = opening  # the model's own system prompt and examples
        self.tool_format = find_tool_format(source, tool_call_parser)
        self.reasoning = find_reasoning_format(source)
        try:
            self._run_template = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Give a working one with --chat-template."
            ) from error
        self._variables = {"tools": None, "documents": None, **named_tokens}
        self._variables.update(default_kwargs or {})
        self._content_format = content_format
        self._names_developer = "developer" in source
        self._accepted_forms: dict[tuple[str, bool], bool] = {}
        self._keeps = functools.lru_cache(_NUM_REMEMBERED_SHAPES)(self._probe)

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
        chat = self._write_in_tools(self._with_opening(chat))
        variables = {**thinking_variables(chat), **chat.template_kwargs}
        if chat.offers_tools and self._lists_tools:
            tools = chat.listed_tools
            if self._needs_defaults_as_text:
                tools = list(map(_with_defaults_as_text, tools))
            variables["tools"] = list(map(prompting.describe, tools))
        if chat.continue_final_message:
            return self._render_to_continue(chat.messages, variables)
        prompt = self._render_adapted(chat.messages, chat.add_generation_prompt, variables)
        if self.reasoning and self.reasoning.is_open_after(prompt) and declines_thinking(chat):
            return f"{prompt}{self.reasoning.closing}\n\n"  # the template has no switch
        return prompt

    def _with_opening(self, chat: Chat) -> Chat:
        """A chat's own system prompt replaces the model's."""
        if not self.opening:
            return chat
        own = list(takewhile(lambda m: m.role in INSTRUCTION_ROLES, chat.messages))
        opening = [m for m in self.opening if not (own and m.role in INSTRUCTION_ROLES)]
        return replace(chat, messages=[*own, *opening, *chat.messages[len(own) :]])

    def writes_images(self, marker: str) -> bool:
        """Whether it writes that once for an image among the user's parts."""
        probe = self._to_dict(Message("user", [IMAGE_PART, "question"]))
        return self._content_format != "string" and self._try([probe]).count(marker) == 1

    def _write_in_tools(self, chat: Chat) -> Chat:
        """As text, whatever of the tools and the calls the template would leave out."""
        format = self.tool_format
        has_calls = any(message.tool_calls for message in chat.messages)
        if has_calls or any(message.role == "tool" for message in chat.messages):
            chat = replace(chat, messages=fit_history(format, chat.messages))
        if chat.offers_tools and not self._lists_tools:
            chat = prompting.instruct(format, chat)
        return prompting.retell(format, chat) if has_calls and not self._argument_form else chat

    def _render_to_continue(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Cuts where the last text ends.

        If the template trimmed the marker's space, it would have trimmed the text's too.
        """
        marker = f"END{secrets.token_hex(16)}"
        *earlier, last = messages
        *parts, ending = last.texts
        ending += f"{marker} "
        last = replace(last, content=ending if isinstance(last.content, str) else [*parts, ending])
        prompt = self._render_adapted([*earlier, last], False, variables)
        before, found, after = prompt.rpartition(marker)
        if not found:
            raise InvalidRequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()

    def _render_adapted(
        self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        has_tools = "tools" in variables
        adapted = adapt(messages, lambda shape: self._keeps(shape, has_tools))
        return self._render(adapted, add_generation_prompt, variables)

    def _render(
        self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        dicts = list(map(self._to_dict, messages))
        with_both = [i for i, m in enumerate(messages) if m.tool_calls and any(m.texts)]
        if not (with_both and self._has_no_place_for_text_beside_calls):
            return self._run(dicts, add_generation_prompt, variables)
        # A marker on the first call's name shows where the text goes: before the calls open.
        marker, trigger = secrets.token_hex(16), self.tool_format.triggers[0]
        for index in with_both:
            function = dicts[index]["tool_calls"][0]["function"]
            function["name"] = f"{marker}{index}{marker}{function['name']}"
        pieces = self._run(dicts, add_generation_prompt, variables).split(marker)
        for position in range(1, len(pieces), 2):
            before, found, after = pieces[position - 1].rpartition(trigger)
            text = prompting.text_of(messages[int(pieces[position])])
            pieces[position - 1 : position + 1] = before + text, found + after
        return "".join(pieces)

    def _run(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, extras: Mapping[str, Any]
    ) -> str:
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._run_template(**{**self._variables, **extras, **given})
        except InvalidRequestError:  # it is over the request's budget
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise _RefusedError(
                f"The chat template refused these messages: {error}", "messages"
            ) from error

    def _to_dict(self, message: Message, argument_form: _Form | None = None) -> dict[str, Any]:
        is_renamed = message.role == "developer" and not self._names_developer
        role = "system" if is_renamed else message.role
        as_parts = self._takes_parts(role, message) or any(IMAGE_PART in t for t in message.texts)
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

    def _takes_parts(self, role: str, message: Message) -> bool:
        """Keeps the content's form where the template takes it, and else converts it."""
        if self._content_format != "auto":
            return self._content_format == "openai"
        return self._accepts(role, as_parts=True) and not (
            isinstance(message.content, str) and self._accepts(role, as_parts=False)
        )

    def _probe(self, shape: str, has_tools: bool) -> bool:
        messages, texts = probe_chat(shape)
        texts += [str(PROBE_TOOL.description)] * has_tools
        try:
            prompt = self._render(messages, True, {"tools": _PROBE_TOOLS} if has_tools else {})
        except _RefusedError:
            return False
        return all(text in prompt for text in texts)

    @functools.cached_property
    def _lists_tools(self) -> bool:
        """A template that does so in a format which we do not know never gets to see them."""
        rendered = self._try([self._to_dict(Message("user", "question"))], tools=_PROBE_TOOLS)
        return str(PROBE_TOOL.description) in rendered and self.tool_format is not GENERIC

    @functools.cached_property
    def _needs_defaults_as_text(self) -> bool:
        """gpt-oss's fails on a choice whose default is a number or null."""
        choice = {"type": "integer", "enum": [1], "default": 1}
        tool = replace(PROBE_TOOL, parameters={"type": "object", "properties": {"key": choice}})
        question = self._to_dict(Message("user", "question"))
        return not self._try([question], tools=[prompting.describe(tool)])

    @functools.cached_property
    def _argument_form(self) -> _Form | None:
        """How it takes the arguments of earlier calls. None if it leaves out calls or results."""
        forms: Sequence[_Form] = () if self.tool_format is GENERIC else get_args(_Form)
        return next((form for form in forms if self._shows_calls("uCt", form)), None)

    @functools.cached_property
    def _has_no_place_for_text_beside_calls(self) -> bool:
        """It drops such text, and refuses it as a message of its own too, as Mistral's do."""
        form = self._argument_form
        is_shown = any(self._shows_calls(shape, form) for shape in ("uct", "uaCtau"))
        return bool(self.tool_format.triggers) and not is_shown

    def _shows_calls(self, shape: str, form: _Form | None) -> bool:
        messages, texts = probe_chat(shape)
        prompt = self._try([self._to_dict(m, form) for m in messages], tools=_PROBE_TOOLS)
        return all(text in prompt for text in texts[1:])

    def _try(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self._run(messages, False, variables)
        except _RefusedError:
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


def _with_defaults_as_text(tool: Tool) -> Tool:
    def respell(schema: Any) -> Any:
        is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
        if not is_choice or isinstance(schema.get("default", ""), str):
            return schema
        return {**schema, "default": to_json(schema["default"])}

    parameters = tool.parameters or {}
    if not isinstance(properties := parameters.get("properties"), Mapping):
        return tool
    respelled = {key: respell(schema) for key, schema in properties.items()}
    return replace(tool, parameters={**parameters, "properties": respelled})


def _call_to_dict(call: ToolCall, form: _Form | None) -> dict[str, Any]:
    arguments = call.arguments if form == "string" else arguments_of(call)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _content(texts: list[str], as_parts: bool) -> str | list[dict[str, str]]:
    return [part for text in texts for part in _to_parts(text)] if as_parts else "\n".join(texts)


def _to_parts(text: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({IMAGE_PART})", text)) if text else [text]
    return [{"type": "image"} if p == IMAGE_PART else {"type": "text", "text": p} for p in pieces]
