"""The public interface, as one line for each thing that a program may rely on.

`python -m tests.promises.interface` adds new lines to `interface.txt`, and never takes one out.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

import gymnasium
import typer

from manyarms.cli import app
from manyarms.jobs import KINDS
from tests.schema import keys_of

PINNED = Path(__file__).with_suffix(".txt")
MODULES = ("manyarms", "manyarms.envs", "manyarms.interop.flower", "manyarms_models.rllib")
_NOT_THE_CALLERS = ("self", "cls", "_ray_trace_ctx")  # Ray adds the last to any class that becomes an actor


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("manyarms")


def _signature(name, function):
    """The required parameters share a line, since one more of them is a break."""
    signature = inspect.signature(function)
    required = []
    for place, parameter in enumerate(
        p for p in signature.parameters.values() if p.name not in _NOT_THE_CALLERS
    ):
        by_place = f"{place}: " if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
        if parameter.default is not parameter.empty:
            yield f"{name}(..., {by_place}{parameter.name}={parameter.default!r})"
        else:
            required.append(by_place + str(parameter.replace(annotation=parameter.empty)))
    yield f"{name}({', '.join(required)})"
    returned = signature.return_annotation
    if isinstance(returned, type) and is_ours(returned):
        yield from (f"{name}().{field}" for field in _fields(returned))


def _fields(record):
    if dataclasses.is_dataclass(record):
        return [field.name for field in dataclasses.fields(record) if not field.name.startswith("_")]
    return getattr(record, "_fields", ())


def _class(name, cls):
    yield name
    yield from (f"{name}.{field}" for field in _fields(cls))
    if issubclass(cls, Exception):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-3])
    members = {member for base in filter(is_ours, cls.__mro__) for member in vars(base)}
    if "__init__" in members:
        yield from _signature(name, cls.__init__)
    for member in (member for member in members if not member.startswith("_")):
        if inspect.isfunction(found := getattr(cls, member)) or inspect.ismethod(found):
            yield from _signature(f"{name}.{member}", found)
        else:
            yield f"{name}.{member}"


def _choices(annotation):
    inner = get_args(annotation)
    return inner if get_origin(annotation) is Literal else [each for part in inner for each in _choices(part)]


def _lines():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            yield from (_class if isinstance(thing, type) else _signature)(f"{module.__name__}.{name}", thing)
    yield from (f"env {name}" for name in gymnasium.registry if name.startswith("manyarms/"))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"$ manyarms {name} {' '.join(p.metavar for p in command.params if p.required)}"
        yield from (
            f"$ manyarms {name} ... {flag}" for p in command.params if not p.required for flag in p.opts
        )
    for kind in KINDS:
        for key, field in keys_of(kind).items():
            yield f"job {kind}: {key}"
            yield from (f"job {kind}: {key}: {choice}" for choice in _choices(field.annotation))


def current():
    return set(_lines())


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | current())))
