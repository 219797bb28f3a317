"""The spellings of a string's characters: as they are, or with the escapes of JSON or Python."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenmill.pipeline.lark import Lark, either, quote
from tokenmill.pipeline.regexes import first_bytes, matches, rewrite_atoms
from tokenmill.pipeline.schemas import SchemaError
from tokenmill.pipeline.tool_calls.arguments.shapes import Shape, Shapes

_CONTROLS = "".join(map(chr, range(0x20)))
# The ASCII characters that some writer escapes. Any other is escaped only where all text is free.
_ESCAPED = frozenset(f"{_CONTROLS}\x7f\"'\\/<>&")
_NON_ASCII = r"[^\x00-\x7f]"
_SIGN = re.compile(r"[^\w\x80-\U0010ffff]")
_HEX = "[0-9a-f]"
_SURROGATE_PAIR = rf"u(?i:d[89ab]{_HEX}{{2}})\\u(?i:d[c-f]{_HEX}{{2}})"
_ABOVE_LATIN_1 = rf"0[1-9a-f]{_HEX}{{2}}|[1-9a-cef]{_HEX}{{3}}|d[0-7]{_HEX}{{2}}"
_ASTRAL = f"00(0[1-9a-f]|10){_HEX}{{4}}"


@dataclass(frozen=True)
class Quoting:
    """With no `letters`, a string has no escapes."""

    mark: str = ""
    letters: Mapping[str, str] = field(default_factory=dict)  # after a backslash, by character
    must_escape: str = ""
    is_python: bool = False  # which also has \x and \U

    @property
    def any_character(self) -> str:
        """A regex."""
        if not self.letters:
            return "(?s:.)"
        letters = f"[{in_regex(''.join(self.letters.values()))}]"
        escapes = [letters, self._in_hex(f"[0-7]{_HEX}"), self._non_ascii]
        return rf"(?:[^{in_regex(self.must_escape)}]|\\(?:{'|'.join(escapes)}))"

    def literal(self, text: str) -> str:
        """A terminal's expression."""
        if not self.letters or (text.isascii() and _ESCAPED.isdisjoint(text)):
            return quote(text)
        return f"/{''.join(map(self._character, text))}/"

    def regex(self, pattern: str) -> str:
        """A terminal's expression."""
        return f"/{rewrite_atoms(pattern, self._atom) if self.letters else pattern}/"

    @property
    def _non_ascii(self) -> str:
        ways = [self._in_hex(f"[89a-f]{_HEX}"), f"u(?i:{_ABOVE_LATIN_1})", _SURROGATE_PAIR]
        return "|".join([*ways, *[f"U(?i:{_ASTRAL})"] * self.is_python])

    def _in_hex(self, byte: str) -> str:
        return f"{'(?:x|u00)' if self.is_python else 'u00'}(?i:{byte})"

    def _escapes(self, characters: str) -> list[str]:
        """What can follow the backslash, for any of these."""
        letters = "".join(self.letters.get(character, "") for character in characters)
        escapes = [f"[{in_regex(letters)}]"] if letters else []
        if low := [f"{ord(c):02x}" for c in characters if ord(c) < 0x100]:
            escapes.append(self._in_hex("|".join(low)))
        for character in (c for c in characters if ord(c) >= 0x100):
            units = character.encode("utf-16-be").hex(" ", 2).split()
            escapes.append(r"\\".join(f"u(?i:{unit})" for unit in units))
            escapes += [f"U(?i:{ord(character):08x})"] * self.is_python
        return escapes

    def _character(self, character: str) -> str:
        if character.isascii() and character not in _ESCAPED:
            return in_regex(character)
        plain = None if character in self.must_escape else in_regex(character)
        return _either_spelling(plain, self._escapes(character))

    def _atom(self, atom: str) -> str:
        if len(atom) == 1:
            return self._character(atom)
        starts = first_bytes(f"/{atom}/")
        escaped = "".join(sorted(c for c in _ESCAPED if ord(c) in starts))
        escapes = self._escapes(escaped)
        if max(starts, default=0) > 0x7F and not first_bytes(f"/{_NON_ASCII}/ & ~/{atom}/"):
            escapes.append(self._non_ascii)
        if not escapes:
            return atom
        has_plain = set(starts) - set(map(ord, self.must_escape))
        plain = f"[{atom}&&[^{in_regex(self.must_escape)}]]" if has_plain else None
        return _either_spelling(plain, escapes)


RAW = Quoting()
JSON_QUOTING = Quoting(
    '"', dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True)), f'"\\{_CONTROLS}'
)
PYTHON_LETTERS = dict(zip("'\"\\\a\b\f\n\r\t\v", "'\"\\abfnrtv", strict=True))
PYTHON_QUOTINGS = [Quoting(mark, PYTHON_LETTERS, f"{mark}\\\n\r\0", True) for mark in "'\""]


def string_content(shape: Shape, quoting: Quoting, shapes: Shapes, lark: Lark) -> str | None:
    """A terminal for what stands between the marks. None if no string fits."""
    if shape.values is not None:
        return lark.terminal(either(map(quoting.literal, shape.values)))
    if shape.most == 0:
        is_fit = all(matches(pattern, "") for pattern in shape.patterns)
        return lark.terminal(quote("")) if is_fit else None
    terms = []
    if shape.fewest or shape.most:
        terms.append(f"/{quoting.any_character}{{{shape.fewest},{shape.most or ''}}}/")
    for pattern in shape.patterns:
        try:
            term = quoting.regex(pattern)
            # A letter follows, so that an empty text is told from none.
            if terms and not first_bytes(f'({" & ".join([*terms, term])}) "a"'):
                return None
        except SchemaError:
            shapes.leave_out("a pattern that is too hard to combine with the rest")
        else:
            terms.append(term)
    return lark.terminal(" & ".join(terms) or f"/{quoting.any_character}*/")


def _either_spelling(plain: str | None, escapes: list[str]) -> str:
    escaped = rf"(?-i:\\(?:{'|'.join(escapes)}))"
    return f"(?:{plain}|{escaped})" if plain else escaped


def in_regex(text: str) -> str:
    """For a class too."""
    spelled = (_SIGN.sub(lambda sign: rf"\x{ord(sign[0]):02x}", p) for p in text.split(_CONTROLS))
    return r"\x00-\x1f".join(spelled)
