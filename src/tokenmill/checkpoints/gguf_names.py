"""Chooses the GGUF file that `repo:Q4_K_M` means, and finds the parts of a split one."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import PurePosixPath

from tokenmill.core.errors import LoadError

_NAME = re.compile(r"(?P<stem>.+?)(?:-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<=[-._/])([IT]?Q\d\w*|B?F\d+|FP\d+|MXFP4\w*)$", re.IGNORECASE)

DEFAULT_TAG = "Q4_K_M"  # what a pull takes of several files, as in Ollama


def list_parts(name: str) -> list[str]:
    """All of them, from the name of any one."""
    found = _NAME.fullmatch(name)
    if not found or not int(found["count"] or 0):
        return [name]
    stem, count, suffix = found.groups()
    return [f"{stem}-{part + 1:05}-of-{count}{suffix}" for part in range(int(count))]


def list_tags(names: Collection[str]) -> dict[str, str]:
    """The models' files, each by its quantization, or by its whole name where that is shared."""
    by_stem = _models_by_stem(names)
    endings = {stem: end[0] if (end := _QUANTIZATION.search(stem)) else stem for stem in by_stem}
    counts = Counter(ending.upper() for ending in endings.values())
    return {
        ending if counts[ending.upper()] == 1 else stem: by_stem[stem]
        for stem, ending in endings.items()
    }


def list_projectors(names: Collection[str]) -> list[str]:
    """The files of vision towers, those in 16 bits first."""
    found = (name for name in names if re.search(r"mmproj[^/]*\.gguf$", name, re.IGNORECASE))
    return sorted(found, key=lambda name: ("f16" not in name.lower(), name))


def choose_file(
    origin: str, names: Collection[str], tag: str | None, default_tag: str | None = None
) -> str | None:
    """`tag` is how a file's name ends, in any case. None if there is neither a tag nor a file."""
    by_stem = _models_by_stem(names)
    if tag is None and default_tag in {each.upper() for each in list_tags(names)}:
        tag = default_tag
    if tag is None and not by_stem:
        return None
    wanted = found["stem"] if tag and (found := _NAME.fullmatch(tag)) else tag
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$" if wanted else "", re.IGNORECASE)
    matching = [wanted] if wanted in by_stem else sorted(filter(ending.search, by_stem))
    if len(matching) == 1:
        return by_stem[matching[0]]
    if not by_stem:
        raise LoadError(f"{origin} has no GGUF files. Leave out ':{tag}'.")
    fault = "several GGUF files" if matching else "no GGUF file"
    raise LoadError(
        f"{origin} has {fault}{f' for {tag}' if tag else ''}. Write {origin}:END, where END is how "
        f"just one of these names ends: {', '.join(matching or sorted(by_stem))}."
    )


def _models_by_stem(names: Collection[str]) -> dict[str, str]:
    by_stem = {}
    # Longest first, so that a whole file takes the place of its own split copy.
    for name in sorted(names, key=lambda name: (len(name), name), reverse=True):
        found = _NAME.fullmatch(name)
        if found and not re.search("mmproj|^imatrix", PurePosixPath(name).name):
            by_stem[found["stem"]] = name
    return by_stem
