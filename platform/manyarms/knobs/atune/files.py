"""Reading A-Tune's server and client files."""

import itertools
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Self, get_args

import yaml

from manyarms.core.yaml_files import compose_leniently, yaml_text
from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms.knobs.atune.optimizer import Domain
from manyarms.knobs.commands import VALUE_VARIABLE, Control, Setting, as_text, could_run_output
from manyarms.knobs.harness import Harness
from manyarms.knobs.settings import ATuneSettings, MetricSettings
from manyarms_models.knobs import Config, EngineName, Knob, magnitude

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
_SERVER_KEYS = ("project", "maxiterations", "startworkload", "stopworkload", "object")
_CLIENT_KEYS = ("project", "engine", "iterations", "random_starts", "benchmark", "evaluations")
_UNUSED_PREFIXES = ("feature_", "split_count", "eval_fluctuation", "history_path")
_GOALS: dict[str, Any] = {"positive": "minimize", "negative": "maximize"}


@dataclass(frozen=True)
class Entry:
    """A YAML mapping and its place. As in A-Tune, scalars are text, and a repeated key's last value wins."""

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
        """Return a key's text, which is empty if the key is absent or null."""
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


def from_atune(settings: ATuneSettings) -> Harness:
    if not settings.server and settings.client is None:
        raise SettingError("atune", "give a server file and a client file.")
    files = list(map(Entry.read, settings.server))
    for file in files:
        if "object" not in file.fields:
            raise file.error(None, "there is no object, the list of knobs. Is this a client file?")
        file.warn_of_unknown(_SERVER_KEYS)
    server = Server.of(files, settings)
    if not server.knobs and not server.lacks:
        server.lacks.append("atune.server gives no knob to tune.")
    harness = Harness(
        knobs=server.knobs,
        controls=server.controls,
        metrics={"value": MetricSettings()},
        constraints=server.constraints,
        only_if=server.only_if,
        settings_for=server.settings_for,
        stop=files[0].text("stopworkload") if files else None,
        start=files[0].text("startworkload") if files else None,
        lacks=server.lacks,
    )
    if settings.client is None:
        return replace(harness, lacks=[*server.lacks, "There is no atune.client, which says how to measure."])
    return _with_client(harness, Entry.read(settings.client), files)


def _with_client(harness: Harness, client: Entry, servers: list[Entry]) -> Harness:
    benchmark = client.text("benchmark", required=True)
    unused = [key for key in client.fields if key.startswith(_UNUSED_PREFIXES)]
    client.warn_of_unknown((*_CLIENT_KEYS, *unused))
    if unused:
        client.warn(
            unused[0], f"{', '.join(unused)}: not used. The engine learns which knobs matter as it goes."
        )
    projects = [name.strip() for name in client.text("project").split(",")]
    for server in servers:
        if server.text("project") not in projects:
            server.warn(
                "project", f"the client's project is {client.text('project')}; the file is used anyway."
            )
    engine: Any = client.text("engine") or "bandit"
    if engine not in get_args(EngineName):
        client.warn("engine", f"there is no engine {engine} here, so bandit is used.")
        engine = "bandit"
    iterations = int(client.number("iterations") or 0)
    starts = client.number("random_starts")
    if iterations < 1:
        raise client.error("iterations", "iterations must be there, and 1 or more.")
    if servers and 0 < (most := int(servers[0].number("maxiterations") or 0)) < iterations:
        client.warn("iterations", f"the server allows {most} iterations, so that many are run.")
        iterations = most
    return replace(
        harness,
        metrics=_metrics(client),
        benchmark=benchmark,
        trials=iterations + 1,  # A-Tune does not count the baseline
        engine=engine,
        random_starts=harness.random_starts if starts is None else max(0, int(starts)),
    )


def _metrics(client: Entry) -> dict[str, MetricSettings]:
    metrics = {}
    evaluations = client.entries("evaluations")
    for evaluation in evaluations:
        name = evaluation.text("name", required=True)
        info = evaluation.entry("info")
        if info is None or name in metrics:
            raise evaluation.error("name", f"{name} must be there once, with its info.")
        info.warn_of_unknown(("get", "type", "weight", "threshold"))
        command = info.text("get", required=True)
        weight = float(info.number("weight") or 0)
        if info.text("type") not in _GOALS or weight < 0:
            raise info.error(
                "type", "type is positive (smaller is better) or negative, and weight is 0 or more."
            )
        if could_run_output(command):
            raise info.error("get", "it could run $out as shell code. Pipe it into a filter instead.")
        if info.number("threshold"):
            info.warn("threshold", "threshold is not enforced, here or in A-Tune.")
        metrics[name] = MetricSettings(
            goal=_GOALS[info.text("type")], command=command, weight=weight if len(evaluations) > 1 else 1
        )
    if not any(metric.weight for metric in metrics.values()):
        raise client.error("evaluations", "there must be an evaluation, and among several one with a weight.")
    return metrics
