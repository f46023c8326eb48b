"""Safe YAML that means what it looks like: `1e-3` is a number, and `no` and `010` stay as typed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from manyarms.experiment.errors import InputError
from manyarms.experiment.text import decode, read_bytes

_MOST_VALUES = 1_000_000
_DEEPEST = 64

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
    """Quotes text that either this loader or a stock one would take for something else."""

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


def read_yaml(path: Path) -> Document:
    return parse_yaml(decode(read_bytes(path), path), str(path))


def parse_yaml(text: str, origin: str, loader_type: type[PlainLoader] = PlainLoader) -> Document:
    with explaining_yaml_errors(text, origin):
        loader = loader_type(text)
        root = loader.get_single_node()
        if root is None:
            return Document(None, {})
        lines = _key_lines(root)
        return Document(loader.construct_document(root), lines)


@contextmanager
def explaining_yaml_errors(text: str, origin: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = str(error.problem)
        if r"'\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        elif ":\u00a0" in text:
            line = text[: text.index(":\u00a0")].count("\n") + 1
            where, problem = (
                f"{origin}, line {line}",
                "a non-breaking space follows the colon; use a plain one",
            )
        elif "constructor for the tag" in problem:
            problem = f"the tag {problem.rpartition(' ')[2]} is not allowed; write plain values"
        raise InputError(f"{where}: {problem}.") from None
    except RecursionError:
        raise InputError(f"{origin}: values are nested more than {_DEEPEST} deep.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: not valid YAML: {error}") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def _key_lines(root: yaml.Node) -> dict[tuple[str, ...], int]:
    """Walk the document with aliases expanded, refusing repeated keys and runaway size."""
    lines: dict[tuple[str, ...], int] = {}
    pending: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
    for _ in range(_MOST_VALUES):
        if not pending:
            return lines
        path, node = pending.pop()
        if len(path) > _DEEPEST:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            pending += [((*path, str(index)), item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, item in node.value:
                inner = (*path, key.value if isinstance(key, yaml.ScalarNode) else "?")
                if inner in lines:
                    problem = f"{'.'.join(inner)} is already set on line {lines[inner]}; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[inner] = key.start_mark.line + 1
                pending.append((inner, item))
    raise yaml.MarkedYAMLError(problem=f"it holds more than {_MOST_VALUES:,} values, aliases expanded")
