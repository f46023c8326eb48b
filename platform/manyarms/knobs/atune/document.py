"""A-Tune's YAML, read as A-Tune reads it: scalars are text, a repeated key's last value wins."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Self

import yaml

from manyarms.core.yaml_files import compose_leniently, yaml_text
from manyarms.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Entry:
    """A mapping, and where it stands."""

    path: Path
    line: int
    fields: dict[str, yaml.Node]
    lines: dict[str, int]

    @classmethod
    def read(cls, path: Path) -> Self:
        text = yaml_text(path)
        entry = cls.of(path, compose_leniently(text, str(path)), "the file")
        if "\r\n" in text:
            entry.warn(None, "lines end in CRLF, and are read as if they did not.")
        return entry

    @classmethod
    def of(cls, path: Path, node: yaml.Node | None, what: str) -> Self:
        line = node.start_mark.line + 1 if node else 1
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{path}, line {line}: {what} must be a mapping of keys to values.")
        entry = cls(path, line, {}, {})
        for key, value in node.value:
            name = str(key.value)
            earlier = entry.lines.get(str(key.value))
            entry.fields[name] = value
            entry.lines[name] = key.start_mark.line + 1
            if earlier:
                entry.warn(name, f"{name} is also on line {earlier}; this one wins. Is a dash missing?")
        return entry

    def place(self, key: str | None = None) -> str:
        return f"{self.path}, line {self.lines.get(key or '', self.line)}"

    def warn(self, key: str | None, message: str) -> None:
        warnings.warn(f"{self.place(key)}: {message}", stacklevel=1)

    def error(self, key: str | None, message: str) -> InputError:
        return InputError(f"{self.place(key)}: {message}")

    def warn_of_unknown(self, known: Collection[str]) -> None:
        for key in self.fields:
            if key not in known:
                self.warn(key, f"the key {key} is ignored, as in A-Tune. {did_you_mean(key, known)}")

    def is_null(self, key: str) -> bool:
        return key in self.fields and self.fields[key].tag.endswith(":null")

    def text(self, key: str, *, required: bool = False) -> str:
        """Empty where it is absent or null."""
        text = "" if key not in self.fields or self.is_null(key) else self.fields[key].value
        if not isinstance(text, str) or (required and not text):
            raise self.error(key, f"{key} must be there, with one value.")
        return text

    def texts(self, key: str) -> list[str]:
        nodes = self._items(key)
        if not all(isinstance(node, yaml.ScalarNode) for node in nodes):
            raise self.error(key, f"{key} must be a list of plain values.")
        return [node.value for node in nodes]

    def number(self, key: str) -> Decimal | None:
        return self._decimal(key, text) if (text := self.text(key)) else None

    def numbers(self, key: str) -> list[Decimal]:
        return [self._decimal(key, text) for text in self.texts(key) if text]

    def entry(self, key: str) -> Self | None:
        return (
            None if key not in self.fields or self.is_null(key) else self.of(self.path, self.fields[key], key)
        )

    def entries(self, key: str) -> list[Self]:
        return [self.of(self.path, node, f"each item of {key}") for node in self._items(key)]

    def _items(self, key: str) -> list[yaml.Node]:
        if key not in self.fields or self.is_null(key):
            return []
        if not isinstance(self.fields[key], yaml.SequenceNode):
            raise self.error(key, f"{key} must be a list.")
        return self.fields[key].value

    def _decimal(self, key: str, text: str) -> Decimal:
        try:
            if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 300:
                return number
        except InvalidOperation:
            pass
        raise self.error(key, f"{key} holds {text!r}, which is not a number.")
