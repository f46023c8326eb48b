"""Safe YAML without surprising conversions: `1e-3` is a number, and `no` and `010` stay strings."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from manyarms.core.text import decode, read_bytes
from manyarms.errors import InputError

_MAX_BYTES = 2**22
_MAX_VALUES = 1_000_000
DEEPEST = 64

_DIGITS = r"(?:0|[1-9][0-9_]*)"
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?(?:(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|\.inf)|\.nan",
    "merge": r"<<",
}
_RESOLVERS = [(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{p})\Z")) for tag, p in _PLAIN_SCALARS.items()]


class PlainLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar = {None: _RESOLVERS}  # type: ignore[misc]


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes any string which `PlainLoader` or a standard loader would read as another type."""

    yaml_implicit_resolvers: ClassVar = yaml.SafeDumper.yaml_implicit_resolvers | {None: _RESOLVERS}  # type: ignore[misc]

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        inline = not any(isinstance(item, dict | list) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=inline)


_Dumper.add_representer(list, _Dumper.represent_list)


@dataclass(frozen=True)
class Document:
    value: Any
    lines: dict[tuple[str, ...], int]
    """The line of each key, by its path."""


def yaml_text(path: Path) -> str:
    return decode(read_bytes(path, _MAX_BYTES), path)


def read_yaml(path: Path, loader_type: type[PlainLoader] = PlainLoader) -> Document:
    return parse_yaml(yaml_text(path), str(path), loader_type)


def parse_yaml(text: str, origin: str, loader_type: type[PlainLoader] = PlainLoader) -> Document:
    with _explaining_errors(text, origin):
        loader = loader_type(text)
        root = loader.get_single_node()
        if root is None:
            return Document(None, {})
        lines = _key_lines(root)
        return Document(loader.construct_document(root), lines)


def compose_leniently(text: str, origin: str) -> yaml.Node | None:
    """Parse another program's YAML into nodes. Keys may repeat, but the size limits still apply."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    with _explaining_errors(text, origin):
        depth = 0
        for event in yaml.parse(text, loader):  # composing recurses in C, and would crash if too deep
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST:
                raise RecursionError
        if (root := yaml.compose(text, loader)) is not None:
            deque(_keys(root), maxlen=0)
        return root


@contextmanager
def _explaining_errors(text: str, origin: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = str(error.problem)
        found = text[mark.index :][:1] if mark else ""
        if found == "\t":
            problem = "YAML does not allow a tab here; use spaces"
        elif found == "`":
            problem = "YAML does not allow a backtick here; remove the lines that fence a block of code"
        elif ":\u00a0" in text:
            line = text[: text.index(":\u00a0")].count("\n") + 1
            where = f"{origin}, line {line}"
            problem = "a non-breaking space follows the colon; use a plain one"
        elif "constructor for the tag" in problem:
            problem = f"the tag {problem.rpartition(' ')[2]} is not allowed; write plain values"
        elif "another document" in problem:
            problem = "--- starts a second document here, and a file holds one; remove it"
        elif "escape" in problem:
            problem = "in double quotes a backslash is an escape; use single quotes"
        elif "mapping values are not allowed" in problem:
            problem += "; check the indentation, and put quotes around a value that holds a colon"
        raise InputError(f"{where}: {problem}.") from None
    except RecursionError:
        raise InputError(f"{origin}: values are nested more than {DEEPEST} deep.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: not valid YAML: {error}") from None


def dump_yaml(value: Any) -> str:
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
    if len(text.encode(errors="replace")) > _MAX_BYTES:  # it could not be read again
        raise InputError(f"The settings take more than {_MAX_BYTES // 2**20} MiB as YAML, the limit.")
    return text


def _key_lines(root: yaml.Node) -> dict[tuple[str, ...], int]:
    lines: dict[tuple[str, ...], int] = {}
    for path, key in _keys(root):
        if path in lines:
            problem = f"{'.'.join(path)} is already set on line {lines[path]}; keep one"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        lines[path] = key.start_mark.line + 1
    return lines


def _keys(root: yaml.Node) -> Iterator[tuple[tuple[str, ...], yaml.Node]]:
    """Yield every key with its path, with aliases expanded. Refuse a document that is too large or deep."""
    pending: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
    values = characters = 0
    while pending:
        path, node = pending.pop()
        if len(path) > DEEPEST:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        else:
            values += len(node.value)
        if values > _MAX_VALUES or characters > _MAX_BYTES:
            limit = f"{_MAX_VALUES:,} values" if values > _MAX_VALUES else f"{_MAX_BYTES // 2**20} MiB"
            raise yaml.MarkedYAMLError(problem=f"it holds more than {limit}, aliases expanded")
        if isinstance(node, yaml.SequenceNode):
            pending += [((*path, str(index)), item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, item in node.value:
                inner = (*path, key.value if isinstance(key, yaml.ScalarNode) else "?")
                characters += len(inner[-1])
                yield inner, key
                pending.append((inner, item))
