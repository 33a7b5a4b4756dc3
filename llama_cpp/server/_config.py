"""Settings from a JSON or YAML file, with flags laid over them."""

import difflib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from .._errors import InvalidArgumentError
from .settings import ConfigFileSettings, ModelSettings, ServerSettings, Settings

_OF_ONE_MODEL = ("model", "model_alias")


def settings_from(path: str | None, flags: Mapping[str, Any]) -> ConfigFileSettings:
    """Flags win over the file, and the file over environment variables. A model's flag applies to every model."""
    content = _read(path) if path else {}
    for_models = {name: value for name, value in flags.items() if name in ModelSettings.model_fields}
    content |= {name: value for name, value in flags.items() if name in ServerSettings.model_fields}
    models = content.get("models") or [{}]
    if isinstance(models, list):
        shared = {name: value for name, value in for_models.items() if name not in _OF_ONE_MODEL}
        content["models"] = [
            model | (shared if index else for_models) if isinstance(model, dict) else model
            for index, model in enumerate(models)
        ]
    try:
        return ConfigFileSettings(**content)
    except ValidationError as error:
        problems = "".join(f"\n  {_explained(problem, bool(path))}" for problem in error.errors())
        raise InvalidArgumentError(f"The settings{f' in {path}' if path else ''} cannot be used:{problems}") from None


def _explained(problem: ErrorDetails, in_file: bool) -> str:
    """Never the value, which may be the API key."""
    steps = problem["loc"][2:] if not in_file and problem["loc"][:1] == ("models",) else problem["loc"]
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = f"unknown key{_hint(str(steps[-1]))}"
    elif problem["type"] == "string_type" and isinstance(problem["input"], (int, float)):
        message += "; put it in quotes"
    return f"{where if where.isprintable() else ascii(where)}: {message}" if where else message


def _hint(key: str) -> str:
    if key in Settings.model_fields:
        return "; it belongs " + ("at the top level" if key in ServerSettings.model_fields else "in an entry of models")
    similar = difflib.get_close_matches(key.lower(), ["models", *Settings.model_fields], n=1)
    return f"; did you mean {similar[0]}?" if similar else ""


def _read(path: str) -> dict[str, Any]:
    try:
        # Both parsers tell UTF-8 from UTF-16 by the byte order mark.
        with open(path, "rb") as file:
            if Path(path).suffix.lower() in (".yaml", ".yml"):
                content = yaml.load(file, _Loader)
            else:
                content = json.load(file, object_pairs_hook=_json_object)
    except FileNotFoundError:
        raise InvalidArgumentError(f"Config file {path} not found!") from None
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise InvalidArgumentError(f"The config file {path} is not plain text ({error}). Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InvalidArgumentError(f"The config file {path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise InvalidArgumentError(f'The config file {path} must hold a mapping with a list under "models".')
    models = content.get("models")
    for entry in (content, *(models if isinstance(models, list) else ())):
        for key in entry if isinstance(entry, dict) else ():
            # BaseSettings would take such a name for a keyword of its own.
            if not isinstance(key, str) or key.startswith("_"):
                raise InvalidArgumentError(f"The config file {path} has the unknown key {key!r}.")
    return content


def _check_unique(keys: Iterable[str]) -> None:
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is given twice")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _check_unique(key for key, _ in pairs)
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _check_unique(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<")
        return node
