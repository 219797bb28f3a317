"""Downloads a checkpoint from the Hugging Face hub, or finds it in the cache."""

import contextlib
import logging
import re
import threading
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import httpx2
from huggingface_hub import constants, errors, hf_hub_download, hf_hub_url, utils

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.selection import Files, Needs, ReportProgress, select
from tokenmill.checkpoints.transfers import download_blob, open_download, request_headers
from tokenmill.checkpoints.vocabularies import choose_vocabulary_files
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError

if TYPE_CHECKING:
    from tokenmill.checkpoints.gguf.header import Header

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A cached model waits this long to hear whether its branch has moved.
_CACHED_PATIENCE_S = 0.5
_REQUEST_TIMEOUT_S = 10
_RETRY_DELAYS_S = (0.5, 1, 2, 4)
_MAX_RATE_LIMIT_WAIT_S = 300  # the length of the hub's window
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class _Listing(NamedTuple):
    commit: str
    files: frozenset[str]


class HubModel:
    def __init__(
        self, repo_id: str, config: ModelConfig, report: ReportProgress | None = None
    ) -> None:
        self._report = report
        self._repo_id = repo_id
        self._revision = config.revision or constants.DEFAULT_REVISION
        self._token = config.hf_token
        self._cache_dir = Path(config.download_dir or constants.HF_HUB_CACHE).expanduser()
        self._storage = self._cache_dir / f"models--{repo_id.replace('/', '--')}"

    def fetch(self, needs: Needs) -> Checkpoint:
        try:
            utils.validate_repo_id(self._repo_id)
            cached = self._find_cached(needs)
            if needs.is_offline and cached is None:
                raise LoadError(f"{self._repo_id} has not been downloaded.")
            if needs.is_offline and cached:
                return cached
            if cached is None:
                return self._download(_with_retries(self._list_files), needs)
            # Another program may have cached the weights without the files beside them.
            names = Files.list_folder(cached.folder)
            looks_whole = "config.json" not in names or choose_vocabulary_files(names)
            patience_s = _CACHED_PATIENCE_S if looks_whole else _REQUEST_TIMEOUT_S
            try:
                return self._download(self._list_files_within(patience_s), needs)
            except (OSError, httpx2.HTTPError) as error:
                logger.info("Using the cached copy of %s: %s.", self._repo_id, _cause(error))
                return cached
        except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
            raise LoadError(self._explain(error)) from error

    def _find_cached(self, needs: Needs) -> Checkpoint | None:
        ref = self._storage / "refs" / self._revision
        commit = ref.read_text() if ref.is_file() else self._revision
        folder = self._storage / "snapshots" / commit
        files = Files(self._repo_id, folder, Files.list_folder(folder), commit)
        with contextlib.suppress(LoadError):  # something is missing
            return select(files, replace(needs, vet=lambda checkpoint: None))
        return None

    def _list_files(self) -> _Listing:
        # Not through HfApi, whose import alone is a tenth of the time to start.
        revision = urllib.parse.quote(self._revision, safe="")
        response = utils.get_session().get(
            f"{constants.ENDPOINT}/api/models/{self._repo_id}/revision/{revision}",
            headers=request_headers(self._token),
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

    def _download(self, listing: _Listing, needs: Needs) -> Checkpoint:
        """Every file comes from one commit, even if the branch moves. Cached files cost nothing."""
        commit = listing.commit
        folder = self._storage / "snapshots" / commit
        files = _HubFiles(self._repo_id, folder, listing, self._token, self._report)
        checkpoint = select(files, needs)
        # Last, so that an interrupted update leaves the branch on its whole, older copy. So does
        # an update that takes no weights.
        ref = self._storage / "refs" / self._revision
        moves = not ref.exists() or (needs.weights and ref.read_text() != commit)
        if self._revision != commit and moves and folder.exists():
            with contextlib.suppress(OSError):  # a read-only cache can still be served from
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)
        return checkpoint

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
                cure = "Check the name; for a private model, set HF_TOKEN."
                if "/" not in name:  # such as one of Ollama's library
                    cure = "Give a hub id such as owner/name, or a name from `tokenmill list`."
                return (
                    f"{name} is not a folder, and the hub does not offer it at revision "
                    f"{self._revision!r}. {cure}"
                )
            case _ if (reset_s := _rate_limit_reset_s(error)) is not None:
                return (
                    f"Cannot download {name}: the hub's rate limit resets in {reset_s} s. Run the "
                    "command again then, or set HF_TOKEN for a higher limit."
                )
            case OSError(filename=str()):
                return f"Cannot store {name}: {error}. Choose another --download-dir."
        return (
            f"Cannot download {name} to {self._cache_dir}: {_cause(error)}. Check the connection "
            "and the free disk space, and run the command again: the download resumes."
        )


class _HubFiles(Files):
    """Those of one commit, whose `folder` is in the cache."""

    def __init__(
        self,
        repo_id: str,
        folder: Path,
        listing: _Listing,
        token: str | None,
        report: ReportProgress | None,
    ) -> None:
        super().__init__(repo_id, folder, listing.files, listing.commit)
        self._token = token
        self._report = report

    def fetch(self, name: str, is_large: bool = False) -> None:
        if (self.folder / name).exists():
            return
        storage = self.folder.parents[1]
        if is_large:
            url = hf_hub_url(self.origin, name, revision=self.commit)
            blobs = storage / "blobs"
            _with_retries(
                lambda: download_blob(url, blobs, self._token, _REQUEST_TIMEOUT_S, self._report)
            )
        _with_retries(
            lambda: hf_hub_download(
                self.origin, name, revision=self.commit, cache_dir=storage.parent, token=self._token
            )
        )

    def read_header(self, path: Path) -> "Header":
        from tokenmill.checkpoints.gguf.header import parse_header

        url = hf_hub_url(
            self.origin, path.relative_to(self.folder).as_posix(), revision=self.commit
        )

        def read() -> "Header":
            with open_download(url, self._token, _REQUEST_TIMEOUT_S) as stream:
                return parse_header(stream, path)

        return _with_retries(read)


def _cause(error: Exception) -> str:
    first_line = str(error.__cause__ or error).strip().partition("\n")[0]
    return first_line.rstrip(".") or type(error).__name__


def _with_retries(call: Callable[[], T]) -> T:
    for delay_s in _RETRY_DELAYS_S:
        try:
            return call()
        except (OSError, httpx2.HTTPError) as error:
            reset_s = _rate_limit_reset_s(error) or 0
            if not _is_passing(error) or reset_s > _MAX_RATE_LIMIT_WAIT_S:
                raise
            delay_s += reset_s
            logger.warning("The hub failed (%s); retrying in %g s.", type(error).__name__, delay_s)
            time.sleep(delay_s)
    return call()


def _is_passing(error: BaseException | None) -> bool:
    if isinstance(error, errors.LocalEntryNotFoundError):
        return _is_passing(error.__cause__)
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in _PASSING_STATUSES
    return isinstance(error, httpx2.TransportError)


def _rate_limit_reset_s(error: BaseException | None) -> int | None:
    if isinstance(error, errors.LocalEntryNotFoundError):
        return _rate_limit_reset_s(error.__cause__)
    if not isinstance(error, errors.HfHubHTTPError) or error.response.status_code != 429:
        return None
    if limit := utils.parse_ratelimit_headers(error.response.headers):
        return limit.reset_in_seconds
    retry_after = error.response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else None
