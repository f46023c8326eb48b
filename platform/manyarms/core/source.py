"""An experiment before validation, with the file and line of each value for error messages."""

import copy
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from manyarms.core.paths import user_path, without_password
from manyarms.core.settings import JobSettings
from manyarms.core.yaml_files import DEEPEST, parse_yaml, read_yaml
from manyarms.errors import InputError, SettingError, did_you_mean

_S = TypeVar("_S", bound=JobSettings)
_B = TypeVar("_B", bound=BaseModel)
KeyPath = tuple[str, ...]

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


@dataclass(frozen=True)
class Source:
    values: dict[str, Any]
    file: Path | None = None
    places: dict[KeyPath, str] = field(default_factory=dict)
    beside: Path = field(default_factory=Path.cwd)
    """The folder of the experiment file. It is absolute, since a trial may run in another directory."""
    files: set[Path] = field(default_factory=set)
    """The input files that validation has found in the experiment or its trials. Workers get copies."""

    @classmethod
    def of(cls, experiment: str | PathLike[str] | Mapping[str, Any]) -> "Source":
        if isinstance(experiment, Mapping):
            return cls(_plain(experiment))
        if not isinstance(experiment, str | PathLike):
            raise InputError(f"An experiment is a file's path or a dict, not {type(experiment).__name__}.")
        file = user_path(experiment)
        document = read_yaml(file)
        if not isinstance(document.value, dict):
            raise InputError(f"{file}: an experiment file must be a mapping of keys, such as `job: bandit`.")
        places = {path: f"{file}, line {line}" for path, line in document.lines.items()}
        return cls(_plain(document.value), file, places, file.parent.resolve())

    @property
    def name(self) -> str:
        return self.file.stem if self.file else str(self.values.get("job"))

    @property
    def folder(self) -> Path:
        """Where relative paths start, and where the user's modules are looked for first."""
        return Path(os.path.normpath(self.beside / user_path(str(self.values.get("folder") or "."))))

    def overridden(self, overrides: Mapping[str, Any]) -> "Source":
        """Return a copy with the values at these dotted keys replaced."""
        values = copy.deepcopy(self.values)
        places = dict(self.places)
        for key, value in overrides.items():
            block = values
            path = KeyPath()
            rest = key
            while rest not in block and "." in rest and not _takes_dotted_name(block, rest):
                head, _, rest = rest.partition(".")
                path += (head,)
                if block.get(head) is None:
                    block[head] = {}
                    places[path] = f"--set {key}"
                block = block[head]
                if not isinstance(block, dict):
                    raise InputError(f"--set {key}: {'.'.join(path)} is one value and has no keys.")
            block[rest] = _plain(value)
            path += (rest,)
            places = {inner: place for inner, place in places.items() if inner[: len(path)] != path}
            places[path] = f"--set {key}"
        return replace(self, values=values, places=places)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Source":
        """Return a copy with these values, by dotted key, wherever the experiment gives none."""
        return self.overridden({key: value for key, value in defaults.items() if not self._gives(key)})

    def _gives(self, key: str) -> bool:
        value: Any = self.values
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value is not None

    def settings(self, schema: type[_S]) -> _S:
        return replace(self, values=self.values | {"folder": self.folder}).validated(schema)

    def validated(self, schema: type[_B]) -> _B:
        try:
            return schema.model_validate(self.values, context={"folder": self.folder, "files": self.files})
        except ValidationError as invalid:
            # A misspelt key is the likeliest cause of whatever else is wrong, so it comes first.
            errors = sorted(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
            message = "\n".join(self._explain(error, schema) for error in errors[:10])
            raise InputError(_without_passwords(message)) from None

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add the file and line to a `SettingError`."""
        try:
            yield
        except SettingError as error:
            raise InputError(f"{self.place(tuple(error.key.split('.')))}: {error}") from None

    def place(self, path: KeyPath) -> str:
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path) or str(self.file or "experiment")

    def _explain(self, error: ErrorDetails, schema: type[BaseModel]) -> str:
        path = tuple(map(str, error["loc"]))
        key = ".".join(path)
        place = self.place(path)
        given = "empty" if error["input"] is None else _SHORT.repr(error["input"])
        match error["type"]:
            case "extra_forbidden" | "invalid_key":
                return f"{place}: unknown key {key}. {_key_advice(path[-1], _keys_at(schema, path[:-1]))}"
            case "path_type":
                return f"{place}: {key} is {given}; it must be a file's path. Put a number in quotes."
            case "int_parsing" | "float_parsing":
                return f"{place}: {key} is {given}; it must be a plain number, such as 10000 or 1e4."
            case "int_type" | "float_type" if isinstance(error["input"], list | dict):
                return (
                    f"{place}: {key} is {given}; it must be one number, or a range such as "
                    "{grid_search: [1, 2]}."
                )
            case "missing":
                return f"{place}: {key} is missing; add it."
            case "value_error":
                cause = error["ctx"]["error"]
                if isinstance(cause, SettingError):
                    path = path + tuple(cause.key.split("."))
                    cause = cause.problem
                return ": ".join(filter(None, (self.place(path), ".".join(path), str(cause))))
            case "model_type" | "dict_type":
                return f"{place}: {key} is {given}; it must be a mapping, {{key: value, ...}}."
        return f"{place}: {key} is {given}; {error['msg'].replace('Input should', 'it must')}."


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` assignments, whose values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(
                f"--set {_without_passwords(assignment)}: write KEY=VALUE, such as policy.alpha=0.5."
            )
        overrides[key.strip()] = parse_yaml(value, f"--set {key}").value
    return overrides


def _without_passwords(message: str) -> str:
    return re.sub(r"postgres(ql)?://\S*", lambda address: without_password(address[0]), message)


def _takes_dotted_name(block: dict[str, Any], key: str) -> bool:
    """Tell whether a dotted key is one name rather than a path, as in a FedEx space with dotted names."""
    return key.partition(".")[0] not in block and any("." in str(name) for name in block)


def _plain(value: Any, depth: int = 0) -> Any:
    """Make a deep copy in plain Python types, in which YAML aliases no longer share objects."""
    if depth > DEEPEST:
        raise InputError(f"experiment: values are nested more than {DEEPEST} deep, or hold themselves.")
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def _key_advice(name: str, known: list[str]) -> str:
    head, dot, rest = name.partition(".")
    if name.isdigit():
        return "If it ends a number, write that with a decimal point and no commas."
    if "\u00a0" in name:
        return "It holds non-breaking spaces; use plain ones."
    if name.partition(":")[0] in known:
        return "Put a space after the colon."
    if dot and head in known:
        return f"Write it as {head}: {{{rest}: ...}}."
    return did_you_mean(name, known)


def _keys_at(schema: type[BaseModel], path: KeyPath) -> list[str]:
    for name in path:
        annotation = schema.model_fields[name].annotation if name in schema.model_fields else schema
        options = (annotation, *get_args(annotation))
        schema = next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), schema)
    return list(schema.model_fields)
