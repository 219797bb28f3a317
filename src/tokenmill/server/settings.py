"""One set of settings, from flags, `TOKENMILL_*` variables and a file, in that precedence."""

import contextlib
import dataclasses
import difflib
import json
import logging
import os
import re
import tomllib
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from tokenmill.core.adapters import split_lora_module
from tokenmill.core.config import SAMPLING_DEFAULTS, ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.server_config import HostingConfig, ListenerConfig, ServerConfig
from tokenmill.core.settings import SWITCH_WORDS, flag, suggest
from tokenmill.core.vllm.flags import FLAGS
from tokenmill.core.vllm.spelling import YAML_SUFFIXES

logger = logging.getLogger(__name__)

Values = dict[str, Any]
_Config = TypeVar("_Config", ListenerConfig, ServerConfig, HostingConfig)

GROUPS = (ListenerConfig, ServerConfig, HostingConfig, ModelConfig)
_TYPES = {f.name: f.type for group in GROUPS for f in dataclasses.fields(group) if f.metadata}
_SECRETS = {f.name for group in GROUPS for f in dataclasses.fields(group) if not f.repr}
_PER_MODEL = [f.name for group in (HostingConfig, ModelConfig) for f in dataclasses.fields(group)]
_NOT_SHARED = ("served_model_name", "alias", "revision", "lora_modules")
# In a file, these are relative to that file, where they start with ./ or ../ or exist beside it.
_PATHS = (
    "model", "tokenizer", "chat_template", "download_dir", "ssl_certfile", "ssl_keyfile",
    "api_key_file",
)  # fmt: skip

_PREFIX = "TOKENMILL_"
# Kubernetes sets these for every Service whose name starts with "tokenmill".
_SERVICE_LINK = re.compile(r"\w*_(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_\w+)=.*|\w*_PORT=tcp://.*")
_MAX_FILE_BYTES = 2**20
_WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    tuple: "a list of texts",
    Mapping: "a table, or a JSON object",
}


@dataclass(frozen=True)
class Settings:
    listener: ListenerConfig
    server: ServerConfig
    models: Sequence[tuple[ModelConfig, HostingConfig]]
    # Where there are none: the settings for each of the models on this machine.
    shared: tuple[ModelConfig, HostingConfig] | None = None


def read_settings(
    models: Sequence[str], flags: Values, path: str | os.PathLike[str] | None = None
) -> Settings:
    """`flags` holds only what was given. `models`, if any, choose among the file's and add to them.

    In the file, a model's own table outranks the top.
    """
    overrides = with_environment(flags)
    for name in overrides.keys() - {*_TYPES, *_PER_MODEL}:
        raise LoadError(f"There is no setting {name!r}. {suggest(name, _TYPES)}")
    path = path or os.environ.get(_PREFIX + "CONFIG")
    top, tables = _read_file(Path(path)) if path else ({}, [])
    if models := models or _split(os.environ.get(_PREFIX + "MODEL", "")):
        tables = [_table_for(name, tables) for name in models]
    shared = top | overrides
    listener, server = _build(ListenerConfig, shared), _build(ServerConfig, shared)
    if not tables:
        return Settings(listener, server, [], _for_downloaded_models(shared))
    if server.allow_pull:
        raise LoadError("--allow-pull is for a server that is started with no model. Name none.")
    for name in _NOT_SHARED:
        if len(tables) > 1 and name in shared:
            raise LoadError(
                f"{flag(name)} is for one model, and there are {len(tables)}. In a --config file, "
                f"put {name} in that model's [[models]] table."
            )
    hosted = []
    for table in tables:
        with _blaming(f"For {table['model']}" if len(tables) > 1 else None):
            hosted.append(_model_of(top | table | overrides))
    return Settings(listener, server, hosted)


def _for_downloaded_models(shared: Values) -> tuple[ModelConfig, HostingConfig]:
    for name in filter(shared.get, (*_NOT_SHARED, "keep_loaded", "tokenizer", "trust_remote_code")):
        raise LoadError(f"{flag(name)} is for a model that is named. Name one, or leave it out.")
    return _model_of(shared | {"model": ""})


def with_environment(flags: Values, own: Collection[str] = _TYPES.keys()) -> Values:
    """The flags, in their settings' types, over what the variables say. Empty ones are unset.

    Flags may be vLLM's. `own` are the settings that the caller has a use for.
    """
    flags = FLAGS.translate(flags, own, flag)
    values: Values = {}
    for variable, text in os.environ.items():
        if not variable.startswith(_PREFIX) or _SERVICE_LINK.fullmatch(f"{variable}={text}"):
            continue
        name = variable.removeprefix(_PREFIX).lower()
        if name not in _TYPES:
            _refuse_if_misspelt(variable, name)
        elif text.strip() and name not in flags:
            found = FLAGS.translate({name: _parse_text(name, text.strip())}, _TYPES, _variable_of)
            values |= {key: _convert(key, value, variable) for key, value in found.items()}
    for name, value in flags.items():
        values[name] = _convert(name, value, flag(name)) if name in _TYPES else value
    return values


def read_untyped(values: Values, splits_lists: bool = True) -> Values:
    """Reads text as a variable's is read. Other values and unknown names are left alone."""
    return values | {
        name: _parse_text(name, value)
        for name, value in values.items()
        if name in _TYPES and isinstance(value, str)
        if splits_lists or tuple not in _kinds_of(name)
    }


def _variable_of(name: str) -> str:
    return _PREFIX + name.upper()


def _refuse_if_misspelt(variable: str, name: str) -> None:
    """Others may be the user's own, such as TOKENMILL_URL in a client's script."""
    if name not in ("config", "model"):
        for nearest in difflib.get_close_matches(name, [*_TYPES, "config", "model"], 1, 0.75):
            raise LoadError(
                f"There is no setting {variable}. Did you mean {_PREFIX}{nearest.upper()}?"
            )
        logger.warning("%s is no setting, and is ignored.", variable)


def _parse_text(name: str, text: str) -> object:
    """Text that is not of the setting's type is left as it is, for `_convert` to refuse."""
    kinds = _kinds_of(name)
    if bool in kinds:
        return SWITCH_WORDS.get(text.lower(), text)
    if tuple in kinds:
        return _split(text)
    if str not in kinds and Mapping not in kinds:
        with contextlib.suppress(ValueError):
            return kinds[0](text)
    return text


def _split(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _kinds_of(name: str) -> list[Any]:
    annotation = _TYPES[name]
    options = get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    kinds = (get_origin(option) or option for option in options if option is not type(None))
    return [str if kind is Literal else kind for kind in kinds]


def _convert(name: str, value: object, origin: str) -> object:
    kinds = _kinds_of(name)
    if value is None and type(None) in get_args(_TYPES[name]):
        return None
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if Mapping in kinds and isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if tuple in kinds:
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str) for item in items):
            return tuple(items)
    elif (
        type(value) in kinds
        or (float in kinds and type(value) is int)
        or (Mapping in kinds and isinstance(value, Mapping))
    ):
        return value
    shown = "" if name in _SECRETS else f", not {value!r:.80}"
    raise LoadError(f"{origin} takes {_WANTED[kinds[0]]}{shown}.")


def _read_file(path: Path) -> tuple[Values, list[Values]]:
    """The settings for all models, and those of each."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise LoadError(f"{path} is over 1 MiB. Give --config a TOML or YAML file of settings.")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError:
        raise LoadError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return (_parse_yaml if path.suffix.lower() in YAML_SUFFIXES else _parse_toml)(text, path)


def _parse_yaml(text: str, path: Path) -> tuple[Values, list[Values]]:
    """As in vLLM, it has one model, and its paths are relative to the working folder."""
    from tokenmill.core.vllm.yaml_config import read_yaml  # its library is slow to import

    with _blaming(f"In {path}"):
        top = read_yaml(text)
        model = top.pop("model", None)
        if not isinstance(model, str | None) or "models" in top:
            raise LoadError("A YAML file names one model. For several, use a TOML file.")
        top = _check_table(read_untyped(top, splits_lists=False), None, also_known="model")
    return top, [{"model": model}] if model else []


def _parse_toml(text: str, path: Path) -> tuple[Values, list[Values]]:
    try:
        top = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid TOML: {error}.") from None
    with _blaming(f"In {path}"):
        top = _normalize_keys(top)
        tables = top.pop("models", [])
        if "model" in top:
            raise LoadError("Put each model under a line [[models]].")
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise LoadError('Write each model as a line [[models]], and model = "..." under it.')
        top = _check_table(top, path.parent)
    checked = []
    for number, table in enumerate(tables, 1):
        with _blaming(f"In {path}, model {number}"):
            checked.append(_check_model_table(_normalize_keys(table), path.parent))
    return top, checked


def _normalize_keys(table: Values) -> Values:
    """A key may be spelt as its flag or its variable is."""
    normal: Values = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in normal:
            raise LoadError(f"{name} is given twice. Keep one.")
        normal[name] = value
    return normal


def _check_model_table(table: Values, folder: Path) -> Values:
    model = table.pop("model", None)
    table = FLAGS.translate(table, _TYPES)
    for name in table.keys() & _TYPES.keys() - set(_PER_MODEL):
        raise LoadError(f"{name} is for the whole server. Move it above the first [[models]].")
    checked = _check_table(table, folder, also_known="model")
    if not isinstance(model, str) or not model.strip():
        raise LoadError('Add model = "..." with a hub id, a folder, a GGUF file or a URL.')
    if (located := _beside(folder, model)) != model:
        checked.setdefault("served_model_name", model)
    return checked | {"model": located}


def _check_table(table: Values, folder: Path | None, also_known: str = "models") -> Values:
    checked = {}
    for name, value in FLAGS.translate(table, _TYPES).items():
        if name in SAMPLING_DEFAULTS:
            raise LoadError(f"Write a sampling default as override_generation_config.{name} = ...")
        if name not in _TYPES:
            cure = suggest(name, [*_TYPES, also_known])
            raise LoadError(f"There is no setting {name!r:.80}. {cure}")
        value = _convert(name, value, name)
        if folder and name == "lora_modules" and isinstance(value, tuple):
            pairs = map(split_lora_module, value)
            value = tuple(f"{own}={_beside(folder, origin)}" for own, origin in pairs)
        elif folder and name == "allowed_lora_paths" and isinstance(value, tuple):
            value = tuple(_beside(folder, path) for path in value)
        checked[name] = _beside(folder, str(value)) if folder and name in _PATHS else value
    return checked


def _beside(folder: Path, text: str) -> str:
    # Unlike pathlib's, this function takes any text, such as a template, without raising.
    is_path = text.startswith(("./", "../")) or os.path.exists(folder / text)  # noqa: PTH110
    return str(folder.absolute() / text) if text and is_path else text


def _table_for(name: str, tables: Sequence[Values]) -> Values:
    for table in tables:
        if name in (table["model"], table.get("served_model_name"), *table.get("alias", ())):
            return table
    return {"model": name}


def _model_of(values: Values) -> tuple[ModelConfig, HostingConfig]:
    own = {f.name: values[f.name] for f in dataclasses.fields(ModelConfig) if f.name in values}
    return ModelConfig(**own), _build(HostingConfig, values)


def _build(group: type[_Config], values: Values) -> _Config:
    return group(**{f.name: values[f.name] for f in dataclasses.fields(group) if f.name in values})


@contextlib.contextmanager
def _blaming(place: str | None) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"{place}: {error}" if place else str(error)) from None
