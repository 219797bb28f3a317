"""The Jinja environment that chat templates are written for: transformers', in a sandbox.

A template can multiply its input, as with a loop in a loop or an indent on deep nesting. So the
sandbox charges its steps and its strings to the request's budget, while it runs.
"""

import json
import threading
from collections.abc import Callable, Iterable, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tokenmill.core.budget import scratch

# In the budget's terms, where a second counts as 200 MB.
_BYTES_PER_STEP = 100
_COPIED_CHARACTERS_PER_BYTE = 16
_BYTES_PER_CHARACTER = 8  # up to 4, as pieces and again joined
_CHARGE_INTERVAL_BYTES = 2**18
_SHORT_CHARACTERS = 2**12  # a string that counts for no more than the step that made it


class _Meter(threading.local):
    spent_bytes = 0  # by the template that this thread renders


_meter = _Meter()


def _spend(num_bytes: int, num_held_characters: int = 0) -> None:
    before = _meter.spent_bytes
    _meter.spent_bytes = after = before + num_bytes
    needed_bytes = after + _BYTES_PER_CHARACTER * num_held_characters
    if before // _CHARGE_INTERVAL_BYTES != needed_bytes // _CHARGE_INTERVAL_BYTES:
        with scratch(needed_bytes, "the chat template", "messages"):
            pass


def _make_room(num_characters: int) -> None:
    _spend(num_characters // _COPIED_CHARACTERS_PER_BYTE, num_characters)


def _join(pieces: Iterable[str]) -> str:
    """Stops as soon as the text is too long."""
    taken, num_characters, num_charged = [], 0, 0
    for piece in pieces:
        taken.append(piece)
        num_characters += len(piece)
        if num_characters - num_charged > _SHORT_CHARACTERS:
            _spend(num_characters - num_charged, num_characters)
            num_charged = num_characters
    return "".join(taken)


@jinja2.pass_context  # which keeps Jinja from running it while it compiles
def _count_iterations(context: Context, items: Any) -> Any:
    _spend(_BYTES_PER_STEP * len(items) if isinstance(items, Sized) else 0)
    return items


@jinja2.pass_context
def _count_length(context: Context, value: Any) -> Any:
    if isinstance(value, str | list) and len(value) > _SHORT_CHARACTERS:
        _make_room(len(value))
    return value


class _Metering(NodeTransformer):
    """Passes each loop's items, and each sum of strings, through a filter that counts them."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_count_iterations", [], [], None, None)
        elif isinstance(node, nodes.Add | nodes.Concat):
            return nodes.Filter(node, "_count_length", [], [], None, None)
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*"})
    concat = staticmethod(_join)

    def getattr(self, obj: Any, attribute: str) -> Any:
        _spend(_BYTES_PER_STEP)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _spend(_BYTES_PER_STEP)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, count in [(left, right), (right, left)]:
            if isinstance(repeated, Sized) and isinstance(count, int):
                _make_room(len(repeated) * max(count, 0))
        return super().call_binop(context, operator, left, right)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Its body renders unchanged."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, escapes no HTML and keeps the order of keys."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        text = encoder.encode(value)
        _spend(len(text), len(text))
        return text
    _make_room(max(indent, 0) if isinstance(indent, int) else 0)
    return _join(encoder.iterencode(value))


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    num_spaces = len(width) if isinstance(width, str) else max(width, 0)
    _make_room(len(text) + num_spaces * len(text.splitlines() or [""]))
    return jinja2.filters.do_indent(text, width, first, blank)


def compile_template(source: str) -> Callable[..., str]:
    """A function from the template's variables, as keywords, to its text."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters.update(
        tojson=_to_json,
        indent=_indent,
        _count_iterations=_count_iterations,
        _count_length=_count_length,
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    tree = _Metering().visit(environment.parse(source))
    template = environment.from_string(tree.set_lineno(1).set_environment(environment))

    def render(**variables: Any) -> str:
        _meter.spent_bytes = 0
        return template.render(variables)

    return render
