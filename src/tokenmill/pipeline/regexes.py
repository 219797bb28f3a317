"""Takes regexes apart. They are in Rust's syntax, as they stand between a grammar's slashes."""

import functools
import hashlib
import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import cachetools

from tokenmill.core.budget import check_cancelled
from tokenmill.pipeline.schemas import SchemaError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ANY = "(?s:.*)"
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z")
_TOKEN = re.compile(
    r"(?P<flags>\(\?[a-zA-Z-]*[:)])|(?P<group>\((\?P?<\w+>)?)|(?P<class>\[\^?\]?)"
    r"|(?P<sign>\{[\d,\s]*\}|[)|*+?^$]|\\[AzbB])"
    r"|(?P<atom>\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u....|\\U.{8}|\\.|.)",
    re.DOTALL,
)
_IN_CLASS = re.compile(r"\\.|\[\^?\]?|\]", re.DOTALL)
_FEWEST = re.compile(r"\{\s*(\d{1,18})")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, except on a side where it has an anchor."""
    branches: list[list[str]] = [[]]
    depth = 0
    for kind, text in _tokens(pattern):
        if text == "|" and not depth:
            branches.append([])
            continue
        depth += (kind == "group" or (kind == "flags" and text[-1] == ":")) - (text == ")")
        branches[-1].append(text)
    return "|".join(
        _ANY * set(branch).isdisjoint(_STARTS)
        + "".join(branch[branch[0] in _STARTS : -1 if branch[-1] in _ENDS else None] or ["(?:)"])
        + _ANY * set(branch).isdisjoint(_ENDS)
        if branch
        else _ANY
        for branch in branches
    )


def rewrite_atoms(pattern: str, rewrite: Callable[[str], str]) -> str:
    """An atom matches one character. A dot reaches `rewrite` as a class."""
    pieces = []
    dot_takes_newline = [False]  # for each open group
    for kind, text in _tokens(pattern):
        if kind == "flags":
            on, _, off = text.partition("-")
            if "x" in on:
                raise SchemaError("the flag x in a regex")
            takes = "s" in on or (dot_takes_newline[-1] and "s" not in off)
            dot_takes_newline[-1:] = [takes] if text[-1] == ")" else [dot_takes_newline[-1], takes]
        elif kind == "group":
            dot_takes_newline.append(dot_takes_newline[-1])
        elif text == ")":
            dot_takes_newline.pop()
        elif text == ".":
            text = r"[\s\S]" if dot_takes_newline[-1] else r"[^\n]"
        pieces.append(rewrite(text) if kind == "atom" else text)
    return "".join(pieces)


def atoms_of(pattern: str) -> list[str]:
    return [text for kind, text in _tokens(pattern) if kind == "atom"]


def max_forced_characters(pattern: str) -> int:
    """No run of characters that it leaves no choice about is longer."""
    counts = (max(int(count), 1) for count in _FEWEST.findall(pattern))
    return len(pattern) * math.prod(counts)


def matches(pattern: str, text: str) -> bool:
    parser = _parser_of(f"/{pattern}/")
    utf8 = list(text.encode(errors="replace"))
    return parser.try_consume_tokens(utf8) == len(utf8) and parser.is_accepting()


@cachetools.cached(cachetools.LRUCache(1024), key=_digest, lock=threading.Lock())
def first_bytes(expression: str) -> bytes:
    """With which a terminal's expression can start. Raises SchemaError if that is hard to tell."""
    parser = _parser_of(expression)
    allowed = int.from_bytes(parser.compute_bitmask(), "little")
    if parser.is_error() and not parser.get_error().startswith("NoExtension"):
        raise SchemaError(parser.get_error().partition("\n")[0])
    return bytes(byte for byte in range(255) if allowed >> byte & 1)


def _tokens(pattern: str) -> Iterator[tuple[str, str]]:
    position = 0
    while token := _TOKEN.match(pattern, position):
        kind, end = str(token.lastgroup), token.end()
        depth = int(kind == "class")
        while depth and (inner := _IN_CLASS.search(pattern, end)):
            depth += {"[": 1, "]": -1}.get(inner[0][0], 0)
            end = inner.end()
        yield "atom" if kind == "class" else kind, pattern[position:end]
        position = end


def _parser_of(expression: str) -> "LLMatcher":
    from llguidance import LLMatcher

    check_cancelled()
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: T\nT: {expression}'
    return LLMatcher(_byte_tokenizer(), grammar, log_level=0)


@functools.cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
