"""Reads the files of a folder, with errors that say what to do about a bad one."""

import json
from pathlib import Path
from typing import Any, BinaryIO

from tokenmill.checkpoints.json_types import find_wrong_type
from tokenmill.core.errors import LoadError

_LFS_POINTER_START = b"version https://git-lfs"


class Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parsed: dict[str, dict[str, Any]] = {}

    def __contains__(self, name: object) -> bool:
        return self.find(str(name)) is not None

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        return path if path.exists() else None

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's top-level object, or an empty one if there is no such file. Parsed once."""
        if name not in self._parsed and (path := self.find(name)):
            content = parse_json(path)
            if not isinstance(content, dict):
                raise damaged(path, "it does not hold a JSON object")
            if fault := find_wrong_type(name, content):
                raise LoadError(f"In {path}, {fault}. Correct that file.")
            self._parsed[name] = content
        return self._parsed.get(name, {})


def open_file(path: Path) -> BinaryIO:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise LoadError(f"{path} is missing. Download or save it there.") from None
    except OSError as error:
        raise LoadError(f"Cannot open {path}: {error.strerror}.") from error
    if file.peek().startswith(_LFS_POINTER_START):
        file.close()
        raise LoadError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    return file


def read_file(path: Path) -> bytes:
    with open_file(path) as file:
        return file.read()


def parse_json(path: Path) -> Any:
    try:
        return json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> LoadError:
    return LoadError(f"Cannot read {path}: {cause}. Delete the file and download it again.")


def missing_extra(purpose: str, extra: str) -> LoadError:
    return LoadError(f'{purpose} needs the {extra} extra. Run `pip install ".[{extra}]"`.')
