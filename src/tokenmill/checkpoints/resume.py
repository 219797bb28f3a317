"""Downloads a large file so that a later run can take up where this one stopped.

The hub's library resumes only within one call, and deletes what it has when that fails.
"""

import hashlib
import re
from pathlib import Path

import filelock
from huggingface_hub import errors, file_download, utils


def download_blob(url: str, blobs: Path, timeout_s: float) -> None:
    """Leaves the file in the cache's `blobs` folder, where the library will find it."""
    metadata = file_download.get_hf_file_metadata(url, timeout=timeout_s)
    digest = metadata.etag or ""
    if not re.fullmatch("[0-9a-f]{64}", digest):
        return  # without a SHA-256, pieces cannot be shown to fit together
    blob, partial = blobs / digest, blobs / f"{digest}.partial"
    blobs.mkdir(exist_ok=True)
    with filelock.FileLock(blobs.parent / f"{digest}.lock"):
        if blob.exists():
            return
        with partial.open("a+b") as file:
            file_download.http_get(
                url,
                file,
                resume_size=file.tell(),
                headers=utils.build_hf_headers(library_name="tokenmill"),
                expected_size=metadata.size,
                displayed_filename=url.rpartition("/")[2],
            )
        with partial.open("rb") as file:
            is_intact = hashlib.file_digest(file, "sha256").hexdigest() == digest
        if not is_intact:
            partial.unlink()
            raise errors.FileMetadataError("a file arrived damaged, and was deleted")
        partial.rename(blob)
