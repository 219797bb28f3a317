"""Pages of the KV cache as files, within a size limit. Several processes may share the folder.

A file is `_MAGIC`, a 16-byte checksum of its own name and its page, and then the page. The least
recently used files are deleted first, by their modification times.
"""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import xxhash

from tokenmill.backends.base import PageContent
from tokenmill.core.errors import LoadError
from tokenmill.core.log_once import warn_once
from tokenmill.engine.cache.pages import PageKey

_MAGIC = b"tokenmill page 1"  # ends in the format's version
_HEADER_BYTES = len(_MAGIC) + 16
_SUBFOLDER = "tokenmill-prefixes"  # so that nothing else of the user's is ever deleted
_ROOM_SHARE = 0.1  # of the limit: it is written between two scans of the folder
_STAMP_STEP_NS = 1000


def open_folder(parent: str) -> Path:
    """Pages tell what was asked, and decide what is answered. So nobody else may touch them."""
    folder = Path(parent).expanduser() / _SUBFOLDER
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.lstat().st_uid != os.geteuid():
            raise LoadError(f"{folder} belongs to another user. Choose another --prefix-cache-dir.")
        folder.chmod(0o700)
    except OSError as error:
        raise LoadError(
            f"Cannot use {folder}: {error.strerror}. Choose another --prefix-cache-dir."
        ) from error
    return folder


class PageFiles:
    """`namespace` stands for all that a page's content depends on, apart from its key."""

    def __init__(self, folder: Path, max_bytes: int, namespace: bytes, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._folder = folder
        self._namespace = namespace
        self._file_bytes = _HEADER_BYTES + page_bytes
        self._max_bytes = max_bytes
        self._pages_per_scan = max(int(_ROOM_SHARE * max_bytes) // self._file_bytes, 1)
        self._num_pages_allowed = 0  # until the next scan
        # Of one prompt, so that its end does not push out its start.
        self.max_pages = max(max_bytes // self._file_bytes - self._pages_per_scan, 0)

    def __contains__(self, key: object) -> bool:
        assert isinstance(key, tuple)
        return os.access(self._path(key), os.R_OK)

    def read(self, key: PageKey, into: PageContent) -> bool:
        """A file that is not exactly what was written under this key is deleted."""
        path = self._path(key)
        with contextlib.suppress(OSError):
            with path.open("rb", buffering=0) as file:
                header, num_bytes = file.read(_HEADER_BYTES), file.readinto(into.data)
            if num_bytes == self.page_bytes and header == _header(path, into):
                return True
            warn_once(f"{self._folder} has damaged files. Their pages are computed again.")
            path.unlink()
        return False

    def touch(self, keys: Sequence[PageKey]) -> dict[PageKey, int]:
        """Marks a prompt's files as used. Returns the keys that have none, each with its time.

        A page is of no use without those before it, so each is dated a little before the last.
        """
        missing, now_ns = {}, time.time_ns()
        for index, key in enumerate(keys):
            used_at_ns = now_ns - index * _STAMP_STEP_NS
            try:
                os.utime(self._path(key), ns=(used_at_ns, used_at_ns))
            except FileNotFoundError:
                missing[key] = used_at_ns
        return missing

    def write(self, key: PageKey, content: PageContent, used_at_ns: int) -> None:
        if not self._num_pages_allowed:
            self.make_room()
        self._num_pages_allowed -= 1
        path = self._path(key)
        descriptor, unfinished = tempfile.mkstemp(dir=self._folder)  # only its owner can read it
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines((_header(path, content), content.data))
            os.utime(unfinished, ns=(used_at_ns, used_at_ns))
            Path(unfinished).replace(path)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def make_room(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # the user may have deleted it
        files = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                files.append((status.st_mtime_ns, status.st_size, path))
        room_bytes = self._max_bytes - self._pages_per_scan * self._file_bytes
        for _, size, path in sorted(files, reverse=True):
            if (room_bytes := room_bytes - size) < 0:
                path.unlink(missing_ok=True)
        self._num_pages_allowed = self._pages_per_scan

    def _path(self, key: PageKey) -> Path:
        return self._folder / hashlib.sha256(b"%b %d %b" % (self._namespace, *key)).hexdigest()


def _header(path: Path, content: PageContent) -> bytes:
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(content.data)
    return _MAGIC + checksum.digest()
