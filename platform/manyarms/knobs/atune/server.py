"""A-Tune's server files: what can be changed."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from manyarms.knobs.atune.document import Entry
from manyarms.knobs.atune.domains import Domain
from manyarms.knobs.control import Control, Setting, as_text
from manyarms.knobs.settings import ATuneSettings
from manyarms.knobs.substitution import VALUE_VARIABLE
from manyarms_models.knobs import Config, Knob, magnitude

_INFO_KEYS = (
    "desc",
    "get",
    "set",
    "needrestart",
    "type",
    "dtype",
    "scope",
    "step",
    "items",
    "options",
    "ref",
    "skip",
    "except",
)
_RELATIONS = ("less", "greater", "rely_on", "depend_on", "multiple")
_SETS_ITS_OWN = re.compile(r"(?:^|[;&|(\n])\s*value=")
"""In such a command, `${value}` is the shell's variable."""


@dataclass
class Server:
    knobs: dict[str, Knob] = field(default_factory=dict)
    controls: dict[str, Control] = field(default_factory=dict)
    constraints: list[str] = field(default_factory=list)
    only_if: dict[str, str] = field(default_factory=dict)
    lacks: list[str] = field(default_factory=list)
    _sources: list[tuple[str, str, str, str]] = field(default_factory=list)
    """(knob, target, value, name): while the target has that value, `$name` is that name."""
    _multiples: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, files: list[Entry], settings: ATuneSettings) -> "Server":
        server = cls()
        relations = []
        catalogue: dict[str, Entry] = {}
        for entry in Entry.read(settings.catalogue).entries("object") if settings.catalogue else ():
            catalogue.setdefault(entry.text("name", required=True), entry)
        for entry in itertools.chain.from_iterable(file.entries("object") for file in files):
            entry.warn_of_unknown(("name", "info", "relationships"))
            name = entry.text("name", required=True)
            info = catalogue.get(name, entry).entry("info")
            if name in catalogue and entry.entry("info"):
                entry.warn("info", f"{name}: the catalogue's entry replaces this info, as in A-Tune.")
            if info is None:
                cause = "is not in the catalogue" if settings.catalogue else "needs atune.catalogue"
                server.lacks.append(f"{entry.place('name')}: {name} has no info, and {cause}.")
            elif name in server.knobs:
                entry.warn("name", f"{name} is there twice; the first one is used.")
            elif info.text("skip").lower() != "true":
                server._add(name, info, {"{disk}": settings.disk, "{network}": settings.network})
                relations += [(name, relation) for relation in entry.entries("relationships")]
        for name, relation in relations:
            server._relate(name, relation)
        return server

    def settings_for(self, config: Config) -> dict[str, Setting]:
        values = {name: as_text(value) for name, value in config.items()}
        names = {knob: name for knob, target, value, name in self._sources if values.get(target) == value}
        for knob, target in self._multiples.items():
            if knob in config:
                values[knob] = str(int((magnitude(config[knob]) or 0) * (magnitude(config.get(target)) or 0)))
        return {knob: Setting(value, names.get(knob, "")) for knob, value in values.items()}

    def _add(self, name: str, info: Entry, devices: Mapping[str, list[str]]) -> None:
        info.warn_of_unknown(_INFO_KEYS)
        get = info.text("get", required=True)
        command = info.text("set", required=True)
        numbers = info.numbers("scope"), info.number("step"), info.numbers("items")
        domain = Domain(
            info.text("type"), info.text("dtype"), *numbers, info.texts("options"), info.text("ref")
        )
        try:
            knob = domain.knob(lambda key, message: info.warn(key, f"{name}: {message}"))
        except (ArithmeticError, ValueError) as error:
            raise info.error("type", f"{name}: {error}") from None
        for key, message in _irregularities(info, command):
            info.warn(key, f"{name}: {message}")
        if not _SETS_ITS_OWN.search(command):
            command = command.replace("${value}", "$value")
        if "$value" not in command and VALUE_VARIABLE not in command:
            self.lacks.append(f"{info.place('set')}: {name} could not be put back, as its set has no $value.")
        variants = {name: (get, command)}
        for mark, known in devices.items():
            if mark in get + command and not known:
                self.lacks.append(
                    f"{info.place('get')}: {name} has {mark}, but atune.{mark[1:-1]} names no device."
                )
            elif mark in get + command:
                variants = {
                    f"{own}-{device}" if len(known) > 1 else own: (
                        read.replace(mark, device),
                        write.replace(mark, device),
                    )
                    for own, (read, write) in variants.items()
                    for device in known
                }
        for own, commands in variants.items():
            self.knobs[own] = knob
            self.controls[own] = Control(*commands, restart=info.text("needrestart") == "true", pasted=True)
            try:
                self.controls[own].require_safe(knob)
            except ValueError as error:
                self.lacks.append(f"{info.place('set')}: {own}: {error}")

    def _relate(self, name: str, relation: Entry) -> None:
        kind = relation.text("type")
        target = relation.text("target", required=True)
        value = relation.text("value")
        if kind not in _RELATIONS:
            raise relation.error("type", f"a relationship's type is one of {', '.join(_RELATIONS)}.")
        if target not in self.knobs or name not in self.knobs:
            self.lacks.append(
                f"{relation.place('target')}: {name} or its target {target} is not a knob that is tuned."
            )
        elif kind in ("less", "greater"):
            self.constraints.append(f"`{name}` {'<=' if kind == 'less' else '>='} `{target}`")
        elif kind == "rely_on":
            self.only_if[name] = " and ".join(
                filter(None, (self.only_if.get(name), f"`{target}` == {value!r}"))
            )
        elif kind == "depend_on":
            relation.warn("type", f"{name}: what is set under $name cannot be read, so it is NOT put back.")
            self._sources.append((name, target, value, relation.text("src_name")))
        else:
            self._multiples[name] = target


def _irregularities(info: Entry, command: str) -> Iterator[tuple[str, str]]:
    if info.is_null("items"):
        yield "items", "items is empty."
    if not info.text("needrestart"):
        yield "needrestart", "there is no needrestart, so it causes no restart."
    if "${value}" in command and not _SETS_ITS_OWN.search(command):
        yield "set", "${value} is not replaced in A-Tune, which loses the value. Here it is read as $value."
    if unit := re.search(r"\$value(\w+)", command):
        yield "set", f"{unit[0]} is the value followed by {unit[1]}."
    if info.text("except"):
        yield "except", "except is ignored, since only this machine is tuned."
