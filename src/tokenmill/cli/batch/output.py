"""The output file, which is also the only record of how far a run has come."""

import contextlib
import fcntl
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tokenmill.cli.batch.lines import Line
from tokenmill.cli.batch.rows import Row
from tokenmill.core.errors import TokenmillError

logger = logging.getLogger(__name__)

_OPENING = b'{"id":"batch_req_'
_HEAD = re.compile(re.escape(_OPENING) + rb'([\da-f]{32})(?:-v2-([\da-f]{16}))?","custom_id":')
_SUCCESS_ENDING = b',"error":null}\n'
_OTHER_INPUT = (
    "That file was not written for this input and this model, or one of them has changed."
)


class Output:
    """Rows are in the order of their lines, so those that exist answer the first lines."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.num_rows = 0
        self.num_errors = 0

    def skip_answered(self, lines: Iterator[Line], fingerprint: str) -> Iterator[Line]:
        """The lines that are left. No answer is ever dropped: only a torn row, and errors."""
        file = self._file
        self._drop_errors_from(0)  # a run that achieved nothing starts again
        file.seek(0)
        has_version_1 = False
        for line in lines:
            offset, expected = file.tell(), _OPENING + line.digest.encode()
            row = file.read(len(expected))
            if not expected.startswith(row):
                self._give_way(offset, f"does not answer line {line.number} of this input")
            elif not (row := row + file.readline()).endswith(b"\n"):
                file.truncate(offset)
            elif not (head := _HEAD.match(row)):
                self._give_way(offset, "is in a format that this version cannot resume")
            elif head[2] not in (None, fingerprint.encode()):
                changed = "The weights, the configuration or the tokenizer have changed since."
                self._give_way(offset, "is from another model", changed)
            else:
                has_version_1 |= head[2] is None
                self._count(is_error=not row.endswith(_SUCCESS_ENDING))
                continue
            if has_version_1:
                logger.warning(
                    "Some rows of %s do not record which weights answered them. They are kept.",
                    file.name,
                )
            return itertools.chain([line], lines)
        offset = file.tell()
        if file.read(1):
            self._give_way(offset, "is past the end of this input")
        return lines

    def write(self, row: Row) -> None:
        self._file.write(row.content)
        self._file.flush()
        self._count(is_error=row.error is not None)

    def _count(self, is_error: bool) -> None:
        self.num_rows += 1
        self.num_errors += is_error

    def _give_way(self, offset: int, fault: str, cause: str = _OTHER_INPUT) -> None:
        """The row at `offset` does not belong to this run."""
        if not self._drop_errors_from(offset):
            raise TokenmillError(
                f"Row {self.num_rows + 1} of {self._file.name} {fault}. {cause} The file was left "
                "as it is: remove it, or choose another --output."
            )

    def _drop_errors_from(self, offset: int) -> bool:
        """Only if all that follows is error rows of ours, which cost nothing to make again."""
        file = self._file
        file.seek(offset)
        while opening := file.read(len(_OPENING)):
            row = opening + file.readline() if opening == _OPENING else b""
            if not (_HEAD.match(row) and row.endswith(b'"}}\n')):  # the end of an error's message
                return False
        file.truncate(offset)
        return True


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise TokenmillError(f"--output must be a plain file, to resume from, and {path} is not.")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TokenmillError(f"Another run is writing {path}. Wait, or stop it.") from None
        yield Output(file)
        os.fsync(file.fileno())
