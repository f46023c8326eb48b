"""Write `docs/settings.md`, the reference of experiment keys, from the settings' own docstrings."""

import ast
import functools
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from manyarms.core.kinds import KINDS, job_type
from manyarms.core.search import TuneSettings
from manyarms.core.settings import JobSettings

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
_INTRODUCTION = """\
# Settings

<!-- `make docs` writes this page from the docstrings of the settings. Edit those. -->

These are the keys of an [experiment](experiments.md). A dotted key such as `policy.kind` stands for
`policy: {kind: ...}`. Any value may be a [range](tune.md).
"""


class Setting(NamedTuple):
    key: str
    default: str
    meaning: str


def page() -> str:
    shared = list(settings_of(JobSettings))
    sections = {"Every job": shared, "`tune`": list(settings_of(TuneSettings, "tune."))}
    for kind in KINDS:
        own = [each for each in settings_of(job_type(kind).settings_type) if each not in shared]
        sections[f"`job: {kind}`"] = [each for each in own if each.key != "job"]
    lines = [_INTRODUCTION]
    for title, settings in sections.items():
        lines += [f"## {title}\n", "| key | default | meaning |", "|---|---|---|"]
        lines += [f"| `{key}` | {default} | {meaning} |" for key, default, meaning in settings]
        lines.append("")
    return "\n".join(lines)


def settings_of(model: type[BaseModel], prefix: str = "") -> Iterator[Setting]:
    """Yield each key that holds a value, and each block that has a description of its own."""
    for name, field in model.model_fields.items():
        described = (_descriptions(cls).get(name) for cls in model.__mro__ if issubclass(cls, BaseModel))
        meaning = " ".join((field.description or next(filter(None, described), "")).split())
        meaning = meaning.replace("|", "\\|")
        if block := _block_in(field.annotation):
            if meaning:
                yield Setting(prefix + name, "", meaning)
            by_name = "NAME." if get_origin(field.annotation) is dict else ""
            yield from settings_of(block, f"{prefix}{name}.{by_name}")
            continue
        if meaning and (choices := _choices(field.annotation)) and any(c not in meaning for c in choices):
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        default = "required" if field.is_required() else _text(field.get_default())
        yield Setting(prefix + name, default, meaning)


@functools.cache
def _descriptions(cls: type) -> dict[str, str]:
    """Read the docstrings under a class's fields, and the `name: text` entries of its own docstring."""
    entries = re.findall(r"^( +)(\w+): (.*(?:\n\1 +.*)*)", cls.__doc__ or "", re.MULTILINE)
    found = {name: text for _, name, text in reversed(entries)}
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except OSError:  # `block_of` made it
        return found
    assert isinstance(definition, ast.ClassDef)
    for statement, following in pairwise(definition.body):
        match statement, following:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found


def _block_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_block_in, get_args(annotation))), None)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [choice for choice in get_args(annotation) if isinstance(choice, str)]
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _text(default: Any) -> str:
    value = to_jsonable_python(default, fallback=lambda _: None)
    if value in (None, [], {}, ""):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
