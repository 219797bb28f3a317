"""Downloads a checkpoint from the Hugging Face hub, or finds it in the cache."""

import contextlib
import logging
import re
import threading
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple, TypeVar

import httpx2
from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
    utils,
)

from tokenmill.checkpoints.checkpoint import WEIGHTS_FILE, WEIGHTS_INDEX_FILE, Checkpoint
from tokenmill.checkpoints.resume import download_blob
from tokenmill.config import ModelConfig
from tokenmill.errors import LoadError

logger = logging.getLogger(__name__)
T = TypeVar("T")

_SMALL_FILES = {
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
# A cached model waits this long to hear whether its branch has moved.
_CACHED_PATIENCE_S = 0.5
_REQUEST_TIMEOUT_S = 10
_RETRY_DELAYS_S = (0.5, 1, 2, 4)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class _Listing(NamedTuple):
    commit: str
    files: frozenset[str]


class HubModel:
    def __init__(self, config: ModelConfig) -> None:
        self._repo_id = config.model
        self._revision = config.revision or constants.DEFAULT_REVISION
        self._cache_dir = Path(config.download_dir or constants.HF_HUB_CACHE).expanduser()
        self._needs_weights = config.load_format != "dummy"

    def fetch(self, vet: Callable[[Checkpoint], object]) -> Checkpoint:
        try:
            cached = self._find_cached()
            if cached is None:
                return self._download(_with_retries(self._list_files), vet)
            # Another program may have cached the weights without the files beside them.
            looks_whole = (cached.folder / "tokenizer.json").exists()
            patience_s = _CACHED_PATIENCE_S if looks_whole else _REQUEST_TIMEOUT_S
            try:
                return self._download(self._list_files_within(patience_s), vet)
            except (OSError, httpx2.HTTPError) as error:
                logger.info("Using the cached copy of %s: %s.", self._repo_id, _cause(error))
                return cached
        except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
            raise LoadError(self._explain(error)) from error

    def _find_cached(self) -> Checkpoint | None:
        config_path = try_to_load_from_cache(
            self._repo_id, "config.json", self._cache_dir, self._revision
        )
        if not isinstance(config_path, str):
            return None
        folder = Path(config_path).parent
        checkpoint = Checkpoint(folder, commit=folder.name)
        needed = checkpoint.weight_files() if self._needs_weights else []
        return checkpoint if all((folder / name).exists() for name in needed) else None

    def _list_files(self) -> _Listing:
        # Not through HfApi, whose import alone is a tenth of the time to start.
        utils.validate_repo_id(self._repo_id)
        revision = urllib.parse.quote(self._revision, safe="")
        response = utils.get_session().get(
            f"{constants.ENDPOINT}/api/models/{self._repo_id}/revision/{revision}",
            headers=utils.build_hf_headers(library_name="tokenmill"),
            timeout=_REQUEST_TIMEOUT_S,
        )
        utils.hf_raise_for_status(response)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            info = response.json()
            if re.fullmatch("[0-9a-f]{40}", info["sha"]):
                return _Listing(info["sha"], frozenset(f["rfilename"] for f in info["siblings"]))
        raise errors.FileMetadataError(f"{constants.ENDPOINT} does not answer as a hub does")

    def _list_files_within(self, patience_s: float) -> _Listing:
        answer: Future[_Listing] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._list_files())
            except Exception as error:
                answer.set_exception(error)

        # A thread, because no timeout of the client covers a name look-up that hangs.
        threading.Thread(target=ask, name="tokenmill-hub", daemon=True).start()
        if not wait([answer], patience_s).done:
            raise TimeoutError("the hub did not answer in time")
        return answer.result()

    def _download(self, listing: _Listing, vet: Callable[[Checkpoint], object]) -> Checkpoint:
        """Every file comes from one commit, even if the branch moves. Cached files cost nothing."""
        commit = listing.commit
        if "config.json" not in listing.files:
            raise LoadError(
                f"{self._repo_id} has no config.json. Name a model in Hugging Face's format."
            )
        checkpoint = Checkpoint(self._download_file("config.json", commit).parent, commit)
        vet(checkpoint)
        for name in sorted(_SMALL_FILES & listing.files):
            self._download_file(name, commit)
        if self._needs_weights:
            if not listing.files & {WEIGHTS_FILE, WEIGHTS_INDEX_FILE}:
                raise LoadError(
                    f"{self._repo_id} has no safetensors weights. Choose a model or a --revision "
                    "that has them."
                )
            if WEIGHTS_FILE not in listing.files:
                self._download_file(WEIGHTS_INDEX_FILE, commit)
            for name in checkpoint.weight_files():
                self._download_weights(name, checkpoint)
        # Last, so that an interrupted update leaves the branch on its whole, older copy.
        ref = checkpoint.folder.parents[1] / "refs" / self._revision
        if self._revision != commit and not (ref.exists() and ref.read_text() == commit):
            with contextlib.suppress(OSError):  # a read-only cache can still be served from
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)
        return checkpoint

    def _download_weights(self, name: str, checkpoint: Checkpoint) -> None:
        if (checkpoint.folder / name).exists():
            return
        commit, blobs = checkpoint.folder.name, checkpoint.folder.parents[1] / "blobs"
        url = hf_hub_url(self._repo_id, name, revision=commit)
        _with_retries(lambda: download_blob(url, blobs, _REQUEST_TIMEOUT_S))
        self._download_file(name, commit)

    def _download_file(self, name: str, commit: str) -> Path:
        path = _with_retries(
            lambda: hf_hub_download(self._repo_id, name, revision=commit, cache_dir=self._cache_dir)
        )
        return Path(path)

    def _explain(self, error: Exception) -> str:
        name = self._repo_id
        match error:
            case errors.GatedRepoError():
                return (
                    f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, then set "
                    "HF_TOKEN or run `hf auth login`."
                )
            case errors.RevisionNotFoundError():
                return f"{name} has no revision {self._revision!r}. Check --revision."
            case errors.RemoteEntryNotFoundError():
                return (
                    f"{name} lacks {Path(error.response.url.path).name} at revision "
                    f"{self._revision!r}. Name a model in Hugging Face's format."
                )
            case errors.HFValidationError():
                return f"{name!r} is neither a folder nor a hub id such as owner/name."
            case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
                return (
                    f"{name} is not a folder, and the hub does not offer it at revision "
                    f"{self._revision!r}. Check the name; for a private model, set HF_TOKEN."
                )
            case OSError(filename=str()):
                return f"Cannot store {name}: {error}. Choose another --download-dir."
        return (
            f"Cannot download {name} to {self._cache_dir}: {_cause(error)}. Check the connection "
            "and the free disk space, and run the command again: the download resumes."
        )


def _cause(error: Exception) -> str:
    first_line = str(error.__cause__ or error).strip().partition("\n")[0]
    return first_line.rstrip(".") or type(error).__name__


def _with_retries(call: Callable[[], T]) -> T:
    for delay_s in _RETRY_DELAYS_S:
        try:
            return call()
        except (OSError, httpx2.HTTPError) as error:
            if not _is_passing(error):
                raise
            logger.warning("The hub failed (%s); retrying in %g s.", type(error).__name__, delay_s)
            time.sleep(delay_s)
    return call()


def _is_passing(error: BaseException | None) -> bool:
    if isinstance(error, errors.LocalEntryNotFoundError):
        return _is_passing(error.__cause__)
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in _PASSING_STATUSES
    return isinstance(error, httpx2.TransportError)
