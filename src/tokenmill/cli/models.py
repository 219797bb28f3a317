"""`tokenmill pull`, `list` and `ps`."""

import os
import sys
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import typer

from tokenmill.cli.terminal import printable
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import format_bytes
from tokenmill.core.server_config import ListenerConfig

_DownloadDir = Annotated[
    str | None,
    typer.Option(envvar="TOKENMILL_DOWNLOAD_DIR", help="Default: Hugging Face's own cache."),
]
_UNITS_S = {"year": 365 * 86_400, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_FOR_EVER_S = 20 * _UNITS_S["year"]
_TIMEOUT_S = 30


def pull(
    model: Annotated[str, typer.Argument(help="A hub id: owner/name, or owner/name:Q4_K_M.")],
    revision: Annotated[str | None, typer.Option(help="Hub branch, tag or commit.")] = None,
    hf_token: Annotated[
        str | None, typer.Option(envvar="TOKENMILL_HF_TOKEN", help="Default: $HF_TOKEN.")
    ] = None,
    download_dir: _DownloadDir = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Also download the model's own code.")
    ] = False,
) -> None:
    """Download a model from Hugging Face. If interrupted, it resumes."""
    from tokenmill.cli.download_progress import showing_progress
    from tokenmill.loader import pull as loader

    config = ModelConfig(
        model=model,
        revision=revision,
        hf_token=hf_token,
        download_dir=download_dir,
        trust_remote_code=trust_remote_code,
    )
    with showing_progress() as report:
        size_bytes = loader.pull(config, report)
    print(printable(f"Pulled {model}: {format_bytes(size_bytes)}."))


def list_models(
    is_all: Annotated[
        bool, typer.Option("--all", help="Also those that cannot run, each with the cause.")
    ] = False,
    download_dir: _DownloadDir = None,
) -> None:
    """List the models in Hugging Face's cache and in Ollama's store."""
    from tokenmill.checkpoints.downloaded import list_downloaded
    from tokenmill.loader.examine import summarize_model

    rows, refusals = [["NAME", "PARAMS", "FORMAT", "SIZE", "FROM", "MODIFIED"]], []
    for model in list_downloaded(download_dir):
        try:
            summary = summarize_model(ModelConfig(model=str(model.path)))
        except LoadError as error:
            refusals.append([f"{model.name} cannot run. {error}"])
            continue
        facts = [summary.parameter_size, summary.quantization, format_bytes(summary.size_bytes)]
        age = _format_duration(time.time() - model.modified_at)
        rows.append([model.name, *facts, model.store, f"{age} ago"])
    _print_table(rows)
    if is_all:
        _print_table(refusals)
    elif refusals:
        print(f"Not listed, as they cannot run: {len(refusals)}. See --all.", file=sys.stderr)
    if len(rows) == 1:
        print("To download a model, run: tokenmill pull owner/name", file=sys.stderr)


def ps(
    url: Annotated[
        str | None, typer.Argument(help="Default: this machine, at $TOKENMILL_PORT or 8000.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="TOKENMILL_API_KEY", help="For a server that needs one.")
    ] = None,
) -> None:
    """List the models that a running server has in memory."""
    import httpx2

    url = url or f"127.0.0.1:{os.environ.get('TOKENMILL_PORT') or ListenerConfig.port}"
    url = ("" if "://" in url else "http://") + url.rstrip("/").removesuffix("/v1")
    headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
    rows = [["NAME", "WEIGHTS", "DEVICE", "CONTEXT", "UNLOADS"]]
    try:
        response = httpx2.get(f"{url}/api/ps", headers=headers, timeout=_TIMEOUT_S)
        for model in response.raise_for_status().json()["models"]:
            left_s = datetime.fromisoformat(model["expires_at"]).timestamp() - time.time()
            rows.append(
                [
                    str(model["name"]),
                    format_bytes(model["size"]),
                    "GPU" if model["size_vram"] else "CPU",
                    str(model["context_length"]),
                    "never" if left_s > _FOR_EVER_S else f"in {_format_duration(left_s)}",
                ]
            )
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise LoadError(
            f"Cannot list the loaded models at {url}: {cause}. Start `tokenmill serve`, or check "
            "the URL and --api-key."
        ) from error
    _print_table(rows)


def _format_duration(seconds: float) -> str:
    unit = next((unit for unit, length_s in _UNITS_S.items() if seconds >= length_s), "second")
    count = max(round(seconds / _UNITS_S[unit]), 0)
    return f"{count} {unit}{'s' * (count != 1)}"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """One line for each row, however narrow the terminal, so that names can be copied whole."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
