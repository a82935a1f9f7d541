"""Reads the command line and the TOML file. The command's help is in src/cli/main.c."""

import argparse
import dataclasses
import difflib
import math
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from carpool._arguments import size_in_bytes
from carpool._jobs import PRIORITIES
from carpool.serve._messages import Failure
from carpool.vllm._settings import Settings as PluginSettings

MAX_NAME_BYTES = 63  # a model's name is also its job's

# vLLM's options that would move a server out from behind the endpoint, and what to use instead.
RESERVED_OPTIONS = {
    "--host": "give it to 'carpool serve'",
    "--port": "give it to 'carpool serve'",
    "--api-key": "give it to 'carpool serve'",
    "--model": "give the model as NAME=MODEL",
    "--served-model-name": "give the model as NAME=MODEL",
    "--ssl-keyfile": "put a proxy with TLS in front of the endpoint",
    "--ssl-certfile": "put a proxy with TLS in front of the endpoint",
    "--uds": "the servers listen on private sockets",
    "--grpc": "the servers listen on private sockets",
    "--headless": "the servers listen on private sockets",
}


class UsageError(Failure):
    """An unknown or missing argument."""


@dataclass(frozen=True)
class Model:
    name: str
    model: str  # a folder, or a name on Hugging Face
    options: tuple[str, ...] = ()
    priority: int = 0
    device: str | None = None
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def option(self, *names: str) -> str | None:
        """The last value of one of vLLM's options: "" if it has none, None if it is absent."""
        found = None
        for word, following in zip(self.options, (*self.options[1:], ""), strict=False):
            name, equals, value = word.partition("=")
            if name.replace("_", "-") in names:
                found = value if equals else following
        return found

    @property
    def rank_count(self) -> int:
        """How many workers it has, each with a GPU. A size that is no number is left to vLLM."""
        sizes = (
            self.option("--tensor-parallel-size", "-tp") or "",
            self.option("--pipeline-parallel-size", "-pp") or "",
        )
        return math.prod(max(int(size), 1) for size in sizes if re.fullmatch(r"[0-9]{1,4}", size))


@dataclass(frozen=True)
class Settings:
    models: tuple[Model, ...]
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_request: int = 32 * 2**20
    verbose: bool = False


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError(f"must be a line of text, not {value!r}")
    return value


def _key(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise ValueError("must be printable ASCII, with no spaces, and not empty")
    return value


def _whole(value: Any, least: int, most: int, others: str = "") -> int:
    if isinstance(value, bool) or not re.fullmatch(r"[-+]?[0-9]{1,12}", str(value).strip()):
        raise ValueError(f"must be a whole number{others}, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"must be from {least} to {most}, not {value}")
    return int(value)


def _port(value: Any) -> int:
    return _whole(value, 0, 65535)


def _priority(value: Any) -> int:
    number = PRIORITIES.get(str(value).strip().lower(), value)
    return _whole(number, -(2**31), 2**31 - 1, ", high, normal or low")


def _device(value: Any) -> str:
    match = re.fullmatch(
        r"(?:host|cpu)(?::0)?|(cuda)(?::([0-9]{1,9}))?", str(value).strip().lower()
    )
    if not match:
        raise ValueError(f'must be "host" or such as "cuda:0", not {value!r}')
    return f"cuda:{int(match[2] or 0)}" if match[1] else "host"


def _word(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError(f"can hold only text and numbers, not {value!r}")
    return str(value)


def _options(value: Any) -> tuple[str, ...]:
    if not isinstance(value, str | list):
        raise ValueError(f'must be text such as "--dtype float32", or a list, not {value!r}')
    try:
        items = shlex.split(value.replace("\\\n", " ")) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"has a quotation that is not closed: {value!r}") from None
    words = tuple(map(_word, items))
    if words and not words[0].startswith("-"):
        raise ValueError(f"must begin with an option of vLLM's, not with {words[0]!r}")
    for word in words:
        name = word.partition("=")[0].replace("_", "-")
        if name in RESERVED_OPTIONS:
            raise ValueError(f"cannot have {name}: {RESERVED_OPTIONS[name]}")
        if name.startswith("--") and not name.isprintable():
            raise ValueError(f"has a character that only looks like a space, in {word!r}")
        if re.match(r"--\S+ ", name):
            raise ValueError(f"has an option and its value in one item, {word!r}: make them two")
    return words


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"must be a table, not {value!r}")
    return value


def _environment(value: Any) -> dict[str, str]:
    for name in _table(value):
        if not re.fullmatch(r"\w+", name):
            raise ValueError(f"cannot have a variable named {name!r}")
    environment = {name: _word(each) for name, each in value.items()}
    try:
        PluginSettings.from_environment(environment)
    except ValueError as error:
        raise ValueError(f"has a bad value: {error}") from None
    return environment


def _model_tables(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(each, dict) for each in value.values()):
        raise ValueError("must be one table for each model, each under a line [models.NAME]")
    return value


Readers = Mapping[str, Callable[[Any], Any]]
ENDPOINT_KEYS: Readers = {
    "host": _text,
    "port": _port,
    "api_key": _key,
    "max_request": size_in_bytes,
}
FILE_KEYS: Readers = {**ENDPOINT_KEYS, "options": _options, "models": _model_tables}
MODEL_KEYS: Readers = {
    "model": _text,
    "options": _options,
    "priority": _priority,
    "device": _device,
    "environment": _environment,
}


def _read(reader: Callable[[Any], Any], value: Any, what: str) -> Any:
    try:
        return reader(value)
    except ValueError as error:
        raise Failure(f"{what} {error}") from None


def _read_table(table: Mapping[str, Any], readers: Readers, where: str) -> dict[str, Any]:
    for key, value in table.items():
        if key in readers:
            continue
        if readers is MODEL_KEYS and key in FILE_KEYS:
            advice = "move it above the first [models.NAME]"
        elif readers is FILE_KEYS and key in MODEL_KEYS and not isinstance(value, dict):
            advice = "a model's settings go under a line [models.NAME]"
        elif close := difflib.get_close_matches(key.lower(), readers, 1):
            advice = f'did you mean "{close[0]}"?'
        elif readers is MODEL_KEYS and isinstance(value, dict):
            advice = 'a name with a dot needs quotes, as in [models."qwen2.5"]'
        else:
            advice = f"there are {', '.join(readers)}"
        raise Failure(f'{where} there is no setting "{key}"; {advice}')
    return {key: _read(readers[key], value, f"{where} {key}") for key, value in table.items()}


def _read_file(path: Path) -> tuple[dict[str, Any], list[Model]]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Failure(f"{path} is not UTF-8, which TOML requires; save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise Failure(f"{path} is not valid TOML: {error}") from None
    values = _read_table(document, FILE_KEYS, f"{path}:")
    models = []
    for name, table in values.pop("models", {}).items():
        fields = {"model": name, **_read_table(table, MODEL_KEYS, f"{path}: in [models.{name}],")}
        folder = path.parent / os.path.expanduser(fields["model"])
        if fields["model"].startswith((".", "~")) or os.path.exists(folder):
            fields["model"] = os.path.abspath(folder)
        models.append(Model(name, **fields))
    return values, models


def _model_of(word: str) -> Model:
    name, equals, model = word.partition("=")
    if not equals or os.path.exists(word):
        name = model = word
    return Model(name, os.path.expanduser(_read(_text, model, f'the model in "{word}"')))


def _check_names(models: Sequence[Model]) -> None:
    names = [model.name for model in models]
    for name in names:
        _read(_text, name, "a model's name")
        if name.startswith("-"):
            raise Failure(f'a model\'s name cannot begin with "-", as "{name}" does')
        if names.count(name) > 1:
            raise Failure(f'two models are named "{name}"; name each, as in NAME=MODEL')


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def read_settings(words: list[str]) -> Settings:
    """The command line wins over the file. For vLLM's options, a model's own win over both."""
    split = words.index("--") if "--" in words else len(words)
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--config", type=lambda text: Path(os.path.expanduser(text)))
    parser.add_argument("--verbose", action="store_true")
    for key in ENDPOINT_KEYS:
        parser.add_argument(f"--{key.replace('_', '-')}")
    given, unknown = parser.parse_known_intermixed_args(words[:split])
    if unknown:
        raise UsageError(f"'serve' has no option {unknown[0]}; vLLM's options go after --")

    values, models = _read_file(given.config) if given.config else ({}, [])
    if os.environ.get("VLLM_API_KEY") and "api_key" not in values:
        values["api_key"] = _read(_key, os.environ["VLLM_API_KEY"], "VLLM_API_KEY")
    for key, reader in ENDPOINT_KEYS.items():
        if (value := getattr(given, key)) is not None:
            values[key] = _read(reader, value, f"--{key.replace('_', '-')}")

    models += map(_model_of, given.models)
    if not models and given.config:
        raise Failure(f"{given.config} has no model; add a table such as [models.NAME]")
    if not models:
        raise UsageError("'serve' needs a model, or --config")
    _check_names(models)
    common = values.pop("options", ()) + _read(_options, words[split + 1 :], "what follows --")
    models = [dataclasses.replace(each, options=common + each.options) for each in models]
    return Settings(tuple(models), verbose=given.verbose, **values)
