"""A custom tool takes free text, which the model writes as the one string in its arguments."""

import json
import re

from tokenmill.core.request import CUSTOM_TOOL_PARAMETER

_OPENING = f'{{"{CUSTOM_TOOL_PARAMETER}":"'  # less any blanks
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')
# Of a JSON string, as much as can be decoded: it stops at the closing quote, in an unfinished
# escape, and before the first half of a surrogate pair whose second half may yet come.
_DECODABLE = re.compile(
    r"""(?: [^"\\] | \\[^u]
          | \\u[dD][89abAB][^"\\]{2} (?: \\u[^"\\]{4} | (?= [^\\] | \\[^u] ) )
          | \\u(?![dD][89abAB])[^"\\]{4}
        )*+""",
    re.VERBOSE,
)


class CustomInputDecoder:
    """Turns the pieces of `{"input": "..."}` into the pieces of the text.

    A fronted server may take no grammar. Arguments of any other form then pass as they are.
    """

    def __init__(self) -> None:
        self._held = ""
        self._num_matched = 0  # characters of `_OPENING`
        self._is_other_form = self._is_closed = False

    def decode(self, piece: str) -> str:
        if self._is_closed:
            return ""
        text, self._held = self._held + piece, ""
        if self._is_other_form:
            return text
        if self._num_matched < len(_OPENING):
            return self._read_opening(text, len(text) - len(piece))
        decodable = _DECODABLE.match(text)
        assert decodable
        self._held = text[decodable.end() :]
        self._is_closed = self._held.startswith('"')
        decoded = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), decodable[0])
        return decoded.encode(errors="replace").decode()  # of a lone surrogate

    def _read_opening(self, text: str, start: int) -> str:
        for position in range(start, len(text)):
            if text[position] == _OPENING[self._num_matched]:
                self._num_matched += 1
                if self._num_matched == len(_OPENING):
                    return self.decode(text[position + 1 :])
            elif not text[position].isspace():
                self._is_other_form = True
                return text
        self._held = text
        return ""
