"""The models that Ollama has downloaded. Its store is only ever read.

A manifest at manifests/HOST/NAMESPACE/MODEL/TAG lists a model's layers, which are files in blobs/.
"""

import contextlib
import json
import os
import re
from pathlib import Path

from tokenmill.checkpoints.folder import damaged, read_file

_DEFAULT_PREFIXES = ("registry.ollama.ai/", "library/")
_DEFAULT_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the second: systemd's
_LAYER_PREFIX = "application/vnd.ollama.image."


def list_manifests() -> dict[str, Path]:
    """By the names that `ollama list` shows."""
    own = os.environ.get("OLLAMA_MODELS")
    manifests: dict[str, Path] = {}
    for store in [own] if own else _DEFAULT_STORES:
        root = Path(os.path.expanduser(store), "manifests")  # noqa: PTH111 (it never raises)
        with contextlib.suppress(OSError):  # it may be another user's
            for path in sorted(root.glob("*/*/*/[!.]*")):
                name = path.parent.relative_to(root).as_posix()
                manifests.setdefault(f"{_shorten(name)}:{path.name}", path)
    return manifests


def find_manifest(name: str) -> Path | None:
    """`owner/name` without a tag always means the hub's."""
    if name.count("/") == 1 and ":" not in name:
        return None
    wanted = _shorten(name.casefold()) + ("" if ":" in name else ":latest")
    return next((path for own, path in list_manifests().items() if own.casefold() == wanted), None)


def is_manifest(path: Path) -> bool:
    return path.parts[-5:-4] == ("manifests",) and (path.parents[4] / "blobs").is_dir()


def read_layers(manifest: Path) -> dict[str, Path]:
    """By their kind, such as "model", "system" or "params"."""
    layers = {}
    try:
        for layer in json.loads(read_file(manifest))["layers"] or ():
            if not re.fullmatch("sha256:[0-9a-f]{64}", layer["digest"]):
                raise ValueError("a digest is no SHA-256")
            blob = manifest.parents[4] / "blobs" / layer["digest"].replace(":", "-")
            layers[str(layer["mediaType"]).removeprefix(_LAYER_PREFIX)] = blob
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(manifest, "it is not a manifest of Ollama's") from error
    return layers


def _shorten(name: str) -> str:
    host, namespace = _DEFAULT_PREFIXES
    return name.removeprefix(host).removeprefix(namespace)
