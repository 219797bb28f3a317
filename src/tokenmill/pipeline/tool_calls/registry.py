"""Finds a model's tool format."""

import re

from tokenmill.core.errors import LoadError
from tokenmill.pipeline.tool_calls.format import ToolFormat
from tokenmill.pipeline.tool_calls.formats.chatglm import CHATGLM3, GLM4
from tokenmill.pipeline.tool_calls.formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32
from tokenmill.pipeline.tool_calls.formats.gemma4 import GEMMA4
from tokenmill.pipeline.tool_calls.formats.glm45 import GLM45, GLM47
from tokenmill.pipeline.tool_calls.formats.granite import GRANITE
from tokenmill.pipeline.tool_calls.formats.harmony import HARMONY
from tokenmill.pipeline.tool_calls.formats.hermes import GENERIC, HERMES
from tokenmill.pipeline.tool_calls.formats.lfm2 import LFM2
from tokenmill.pipeline.tool_calls.formats.llama3 import LLAMA3
from tokenmill.pipeline.tool_calls.formats.mistral import (
    MISTRAL_ARGS,
    MISTRAL_ARRAY,
    MISTRAL_WITH_IDS,
)
from tokenmill.pipeline.tool_calls.formats.nemotron import NEMOTRON
from tokenmill.pipeline.tool_calls.formats.pythonic import PYTHONIC
from tokenmill.pipeline.tool_calls.formats.qwen3_coder import QWEN3_CODER
from tokenmill.pipeline.tool_calls.formats.react import REACT
from tokenmill.pipeline.tool_calls.formats.smollm2 import SMOLLM2

_COMMENT = re.compile(r"\{#-? tool format: (\w+) -?#\}")  # by which a template can say it
# Families share markers, so the more particular signs come first.
FORMATS = (
    HARMONY,
    GEMMA4,
    DEEPSEEK_V32,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GLM47,
    GLM45,
    QWEN3_CODER,
    MISTRAL_WITH_IDS,
    MISTRAL_ARGS,
    MISTRAL_ARRAY,
    GRANITE,
    NEMOTRON,
    LFM2,
    HERMES,
    PYTHONIC,
    LLAMA3,
    SMOLLM2,
    CHATGLM3,
    GLM4,
    REACT,
    GENERIC,
)


def _named(name: str) -> list[ToolFormat]:
    return [format for format in FORMATS if name in (format.name, *format.aliases)]


def find_tool_format(template_source: str, parser_name: str | None = None) -> ToolFormat:
    """Where a name stands for several formats, the template decides between them."""
    if parser_name is None and (comment := _COMMENT.search(template_source)):
        parser_name = comment[1]
    candidates = _named(parser_name.lower().replace("-", "_")) if parser_name else FORMATS
    if not candidates:
        names = sorted({name for format in FORMATS for name in (format.name, *format.aliases)})
        raise LoadError(
            f"--tool-call-parser must be one of {', '.join(names)}, not {parser_name!r}. "
            "Leave it out to have the format recognised."
        )
    recognised = (f for f in candidates if f.signs and all(s in template_source for s in f.signs))
    return next(recognised, candidates[-1])
