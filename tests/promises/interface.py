"""The public interface, as one line for each name, command and flag.

`interface.txt` lists those that a released manual shows, which later releases must keep.
"""

import importlib
import inspect
from pathlib import Path

import gymnasium
import typer

from manyarms.cli import app

PINNED = Path(__file__).with_suffix(".txt")
MODULES = ("manyarms", "manyarms.envs", "manyarms.interop.flower", "manyarms_models.rllib")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("manyarms")


def _members(name, cls):
    bases = [base for base in cls.__mro__ if is_ours(base)]
    return [f"{name}.{member}" for base in bases for member in (*vars(base), *inspect.get_annotations(base))]


def _lines():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            if isinstance(thing := getattr(module, name), type):
                yield from _members(f"{module.__name__}.{name}", thing)
    yield from (f"env {name}" for name in gymnasium.registry if name.startswith("manyarms/"))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"$ manyarms {name} {' '.join(p.metavar for p in command.params if p.required)}"
        yield from (
            f"$ manyarms {name} ... {flag}" for p in command.params if not p.required for flag in p.opts
        )


def current():
    return set(_lines())


def pinned():
    return set(PINNED.read_text().splitlines())
