"""The standard streams of the command: any text can be written, and none commands the terminal."""

import codecs
import contextlib
import errno
import io
import locale
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from tokenmill.core.errors import TokenmillError

# All but tab and newline. A file, a checkpoint, a server or a model may have written them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: "" if match[0] == "\r" else "\ufffd", text)


def prepare_streams() -> None:
    """Under an ASCII locale this starts the command again, so that arguments are UTF-8 too."""
    if codecs.lookup(locale.getpreferredencoding(False)).name == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if (stream := getattr(sys, name)) is None:  # closed by the parent
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace" if mode == "r" else "backslashreplace")


def start_logging() -> None:
    logging.basicConfig(format="%(message)s", handlers=[PrintableHandler()])
    logging.getLogger("tokenmill").setLevel(logging.INFO)


@contextlib.contextmanager
def delayed_log() -> Iterator[None]:
    """Holds our log lines until the end, by when the log's format is known."""
    ours, held = logging.getLogger("tokenmill"), _Buffer()
    ours.addHandler(held)
    ours.propagate = False
    try:
        yield
    finally:
        ours.removeHandler(held)
        ours.propagate = True
        for record in held.records:
            logging.getLogger().handle(record)


def printable_stdout() -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stdout(cast(TextIO, _PrintableStream(sys.stdout)))


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Our own errors, and an output that takes no more, end a command without a traceback."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except TokenmillError as error:
        _fail(str(error))
    except BrokenPipeError:  # its reader has seen enough
        _discard(sys.stdout)
        sys.exit(1)
    except OSError as error:
        if error.errno not in _WRITE_FAILURES:
            raise
        _discard(sys.stdout)
        _fail(f"Cannot write {error.filename or 'the output'}: {error.strerror}.")


def _fail(message: str) -> None:
    try:
        print(printable(f"error: {message}"), file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)
    sys.exit(1)


def _discard(stream: TextIO) -> None:
    """Or Python would try to write its buffer again at exit."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class PrintableHandler(logging.StreamHandler[TextIO]):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _Buffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


class _PrintableStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
