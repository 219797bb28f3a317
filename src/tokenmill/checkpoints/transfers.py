"""Transfers of large files that the hub's library lacks: resumed, and of only their start."""

import contextlib
import functools
import hashlib
import io
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import filelock
from huggingface_hub import constants, errors, file_download, utils

from tokenmill.checkpoints.selection import Progress, ReportProgress
from tokenmill.core.errors import LoadError


def request_headers(token: str | None) -> dict[str, str]:
    return utils.build_hf_headers(token=token, library_name="tokenmill")


def download_blob(
    url: str, blobs: Path, token: str | None, timeout_s: float, report: ReportProgress | None = None
) -> None:
    """Leaves the file in the cache's `blobs` folder, where the library will find it.

    A later run takes up where this one stopped. The library resumes only within one call.
    Without `report`, the library shows its own progress bar.
    """
    metadata = file_download.get_hf_file_metadata(url, token=token, timeout=timeout_s)
    if (metadata.size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE:
        if metadata.xet_file_data and find_spec("hf_xet") and not constants.HF_HUB_DISABLE_XET:
            return  # the library fetches it over Xet
        raise LoadError(
            f"{url} is over 50 GB, and the hub sends such a file only over Xet. Run `pip install "
            "hf_xet`, and unset HF_HUB_DISABLE_XET and HF_ENDPOINT. Or name a split copy of it."
        )
    digest = metadata.etag or ""
    if not re.fullmatch("[0-9a-f]{64}", digest):
        return  # without a SHA-256, pieces cannot be shown to fit together
    blob, partial = blobs / digest, blobs / f"{digest}.partial"
    bar: Any = report and functools.partial(_ReportingBar, report, digest)
    blobs.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(blobs.parent / f"{digest}.lock"):
        if blob.exists():
            return
        with partial.open("a+b") as file:
            file_download.http_get(
                url,
                file,
                resume_size=file.tell(),
                headers=request_headers(token),
                expected_size=metadata.size,
                displayed_filename=url.rpartition("/")[2],
                tqdm_class=bar,
            )
        with partial.open("rb") as file:
            is_intact = hashlib.file_digest(file, "sha256").hexdigest() == digest
        if not is_intact:
            partial.unlink()
            raise errors.FileMetadataError("a file arrived damaged, and was deleted")
        partial.rename(blob)


@contextlib.contextmanager
def open_download(url: str, token: str | None, timeout_s: float) -> Iterator[IO[bytes]]:
    """Transfers little more than is read."""
    headers = request_headers(token)
    with utils.get_session().stream(
        "GET", url, headers=headers, timeout=timeout_s, follow_redirects=True
    ) as response:
        if response.is_error:
            response.read()
        utils.hf_raise_for_status(response)
        yield io.BufferedReader(_Chunks(response.iter_bytes(io.DEFAULT_BUFFER_SIZE)))


class _ReportingBar(contextlib.AbstractContextManager["_ReportingBar"]):
    """As much of a tqdm bar as the library uses."""

    def __init__(
        self, report: ReportProgress, digest: str, *, desc: str, total: int, initial: int, **_: Any
    ) -> None:
        self._report = report
        self._progress = Progress(desc, digest, initial, total)
        self.update(0)

    def update(self, num_bytes: int) -> None:
        self._progress = self._progress._replace(num_bytes=self._progress.num_bytes + num_bytes)
        self._report(self._progress)

    def __exit__(self, *exception: object) -> None:
        pass


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._unread or next(self._chunks, b"")
        taken, self._unread = chunk[: len(buffer)], chunk[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)
