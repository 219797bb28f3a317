"""The output file, which is also the only record of how far a run has come."""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tokenmill.cli.batch.lines import Line
from tokenmill.cli.batch.rows import SUCCESS_ENDING, Row, beginning_of_row
from tokenmill.core.errors import TokenmillError


class Output:
    """Rows are in the order of their lines, so those that exist answer the first lines."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.num_rows = 0
        self.num_errors = 0

    def skip_answered(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that are left. Changes the file only to drop a row that a kill has torn."""
        file = self._file
        file.seek(0)
        for line in lines:
            offset, expected = file.tell(), beginning_of_row(line)
            row = file.read(len(expected))
            if not expected.startswith(row):
                raise self._mismatch(f"does not answer line {line.number} of this input")
            row += file.readline()
            if not row.endswith(b"\n"):
                file.truncate(offset)
                return itertools.chain([line], lines)
            self._count(is_error=not row.endswith(SUCCESS_ENDING))
        if file.read(1):
            raise self._mismatch("is past the end of this input")
        return lines

    def write(self, row: Row) -> None:
        self._file.write(row.content)
        self._file.flush()
        self._count(is_error=row.error is not None)

    def _count(self, is_error: bool) -> None:
        self.num_rows += 1
        self.num_errors += is_error

    def _mismatch(self, cause: str) -> TokenmillError:
        return TokenmillError(
            f"Row {self.num_rows + 1} of {self._file.name} {cause}. That file was not written for "
            "this input and this model, or one of them has changed. It was left as it is: remove "
            "it, or choose another --output."
        )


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
