"""Writes --help: each flag whole at any width, under a heading for its purpose."""

import dataclasses
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from typer.core import TyperCommand, TyperOption

# By the setting that each starts at. A heading holds for the fields after it too.
_HEADINGS = {
    "host": "Ports and process",
    "api_key": "Access and limits",
    "disable_log_requests": "Logs",
    "log_format": "Logs",
    "memory_budget": "Loading and unloading",
    "alias": "Loading and unloading",
    "return_tokens_as_token_ids": "APIs",
    "revision": "Model files",
    "tokenizer": "Model files",
    "served_model_name": "Prompts and sampling",
    "device": "Hardware and precision",
    "max_model_len": "Engine",
    "enable_lora": "LoRA adapters",
    "step_timeout": "Engine",
    "replicas": "Replicas",
    "upstream_model": "Fronting another server",
}
_TEXT_COLUMN = 30
_LIST = re.compile(r"<list\[(\w+)\]>")


def fields_with_headings(group: Any) -> Iterator[tuple["dataclasses.Field[Any]", str]]:
    heading = ""
    for field in dataclasses.fields(group):
        heading = _HEADINGS.get(field.name, heading)
        yield field, heading


class GroupedHelpCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = "Arguments"
                if isinstance(parameter, TyperOption):
                    heading = parameter.rich_help_panel or "Options"
                name, text = record
                sections.setdefault(heading, []).append((_LIST.sub(r"<\1>", name), text))
        for heading, records in sections.items():
            if records:
                formatter.write(f"\n{heading}:\n")
            for name, text in records:
                formatter.write(_format_record(name, text, formatter.width))


def _format_record(name: str, text: str, width: int) -> str:
    """A long name gets lines of its own. Lines break only at spaces, so no flag is split."""
    indent = " " * _TEXT_COLUMN

    def wrap(text: str, first_indent: str, later_indent: str) -> str:
        return textwrap.fill(
            text,
            width,
            initial_indent=first_indent,
            subsequent_indent=later_indent,
            break_long_words=False,
            break_on_hyphens=False,
        )

    if text and len(name) + 4 <= _TEXT_COLUMN:
        return wrap(text, f"  {name}".ljust(_TEXT_COLUMN), indent) + "\n"
    return "".join(f"{s}\n" for s in (wrap(name, "  ", "    "), wrap(text, indent, indent)) if s)
