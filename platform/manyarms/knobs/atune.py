"""Reading openEuler A-Tune's server and client files."""

import itertools
import re
import warnings
from collections.abc import Collection, Iterator
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Self, get_args

import yaml

from manyarms.core.yaml_files import compose_leniently, yaml_text
from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms.knobs.atune_optimizer import Domain
from manyarms.knobs.commands import VALUE_VARIABLE, Control, could_run_output
from manyarms.knobs.harness import Harness
from manyarms.knobs.settings import ATuneSettings, MetricSettings
from manyarms_models.knobs import EngineName

_DOMAIN_KEYS = ("type", "dtype", "scope", "step", "items", "options", "ref")
_INFO_KEYS = ("desc", "get", "set", "needrestart", "skip", "except", *_DOMAIN_KEYS)
_RELATIONS = ("less", "greater", "rely_on", "depend_on", "multiple")
_SETS_ITS_OWN = re.compile(r"(?:^|[;&|(\n])\s*value=")
"""Matches a command that assigns `value` itself, so that `${value}` is the shell's own variable."""
_SERVER_KEYS = ("project", "maxiterations", "startworkload", "stopworkload", "object")
_CLIENT_KEYS = ("project", "engine", "iterations", "random_starts", "benchmark", "evaluations")
_UNUSED_PREFIXES = ("feature_", "split_count", "eval_fluctuation", "history_path")
_GOALS: dict[str, Any] = {"positive": "minimize", "negative": "maximize"}


class Entry:
    """A YAML mapping that remembers its file and line numbers, for error messages.

    As in A-Tune, scalars are read as text, and the last value of a repeated key wins.
    """

    def __init__(self, path: Path, node: yaml.Node | None, what: str) -> None:
        self.path = path
        self.line = node.start_mark.line + 1 if node else 1
        self.lines: dict[str, int] = {}
        self._values: dict[str, yaml.Node] = {}
        if not isinstance(node, yaml.MappingNode):
            raise self.error(None, f"{what} must be a mapping of keys to values.")
        for key, value in node.value:
            name = str(key.value)
            earlier = self.lines.get(name)
            self._values[name] = value
            self.lines[name] = key.start_mark.line + 1
            if earlier:
                self.warn(name, f"{name} is also on line {earlier}; this one wins. Is a dash missing?")
        if merged := self.entry("<<"):
            del self.lines["<<"]
            self.lines = merged.lines | self.lines
            self._values = merged._values | self._values

    @classmethod
    def read(cls, path: Path) -> Self:
        text = yaml_text(path)
        entry = cls(path, compose_leniently(text, str(path)), "the file")
        if "\r\n" in text:
            entry.warn(None, "lines end in CRLF, and are read as if they did not.")
        return entry

    def place(self, key: str | None = None) -> str:
        return f"{self.path}, line {self.lines.get(key or '', self.line)}"

    def warn(self, key: str | None, message: str) -> None:
        warnings.warn(f"{self.place(key)}: {message}", stacklevel=1)

    def error(self, key: str | None, message: str) -> InputError:
        return InputError(f"{self.place(key)}: {message}")

    def warn_of_unknown(self, known: Collection[str]) -> None:
        for key in self.lines:
            if key not in known:
                self.warn(key, f"the key {key} is ignored, as in A-Tune. {did_you_mean(key, known)}")

    def value(self, key: str) -> yaml.Node | None:
        """Return a key's node, or `None` if the key is absent or null."""
        node = self._values.get(key)
        return None if node is None or node.tag.endswith(":null") else node

    def text(self, key: str, *, required: bool = False) -> str:
        """Return a key's text, which is empty if the key is absent or null."""
        text = node.value if (node := self.value(key)) else ""
        if not isinstance(text, str) or (required and not text):
            raise self.error(key, f"{key} is required, and must be a single value.")
        return text

    def flag(self, key: str) -> bool:
        """Read true or false in any of YAML's spellings. An absent key is false."""
        meaning = yaml.SafeLoader.bool_values.get(self.text(key).strip().lower() or "false")
        if meaning is None:
            self.warn(key, f"{key} is neither true nor false, so it is taken as false, as in A-Tune.")
        return bool(meaning)

    def texts(self, key: str) -> list[str]:
        nodes = self._items(key)
        if not all(isinstance(node, yaml.ScalarNode) for node in nodes):
            raise self.error(key, f"{key} must be a list of plain values.")
        return [node.value for node in nodes]

    def number(self, key: str) -> Decimal | None:
        return self._decimal(key, text) if (text := self.text(key)) else None

    def numbers(self, key: str) -> list[Decimal]:
        return [self._decimal(key, text) for text in self.texts(key) if text]

    def entry(self, key: str) -> "Entry | None":
        return Entry(self.path, node, key) if (node := self.value(key)) else None

    def entries(self, key: str) -> list["Entry"]:
        return [Entry(self.path, node, f"each item of {key}") for node in self._items(key)]

    def _items(self, key: str) -> list[yaml.Node]:
        if (node := self.value(key)) and not isinstance(node, yaml.SequenceNode):
            raise self.error(key, f"{key} must be a list.")
        return node.value if node else []

    def _decimal(self, key: str, text: str) -> Decimal:
        try:
            if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 300:
                return number
        except InvalidOperation:
            pass
        raise self.error(key, f"{key} holds {text!r}, which is not a number.")


def from_atune(settings: ATuneSettings) -> Harness:
    """Read A-Tune's files into a harness.

    Anything missing that only a run needs is listed in the harness's `lacks` instead of raising an error.
    """
    if not settings.server and settings.client is None:
        raise SettingError("atune", "give a server file and a client file.")
    servers = list(map(Entry.read, settings.server))
    for server in servers:
        if "object" not in server.lines:
            raise server.error(
                None, "the key object, which lists the knobs, is missing. Is this a client file?"
            )
        server.warn_of_unknown(_SERVER_KEYS)
    harness = Harness()
    _add_knobs(harness, servers, settings)
    if not harness.knobs and not harness.lacks:
        harness.lacks.append("atune.server gives no knob to tune.")
    if servers:
        harness.stop = servers[0].text("stopworkload")
        harness.start = servers[0].text("startworkload")
    if settings.client is None:
        harness.lacks.append("There is no atune.client, which says how to measure.")
    else:
        _add_client(harness, Entry.read(settings.client), servers)
    return harness


def _add_knobs(harness: Harness, servers: list[Entry], settings: ATuneSettings) -> None:
    relations = []
    catalogue: dict[str, Entry] = {}
    for entry in Entry.read(settings.catalogue).entries("object") if settings.catalogue else ():
        catalogue.setdefault(entry.text("name", required=True), entry)
    for entry in itertools.chain.from_iterable(server.entries("object") for server in servers):
        entry.warn_of_unknown(("name", "info", "relationships"))
        name = entry.text("name", required=True)
        info = catalogue.get(name, entry).entry("info")
        if name in catalogue and entry.value("info"):
            entry.warn("info", f"{name}: the catalogue's entry replaces this info, as in A-Tune.")
        if info is None:
            cause = "is not in the catalogue" if settings.catalogue else "needs atune.catalogue"
            harness.lacks.append(f"{entry.place('name')}: {name} has no info, and {cause}.")
        elif name in harness.knobs:
            entry.warn("name", f"{name} is there twice; the first one is used.")
        elif not info.flag("skip"):
            _add_knob(harness, name, info, settings)
            relations += [(name, relation) for relation in entry.entries("relationships")]
    for name, relation in relations:
        _add_relation(harness, name, relation)


def _add_knob(harness: Harness, name: str, info: Entry, settings: ATuneSettings) -> None:
    info.warn_of_unknown(_INFO_KEYS)
    get = info.text("get", required=True)
    command = info.text("set", required=True)
    numbers = info.numbers("scope"), info.number("step"), info.numbers("items")
    domain = Domain(info.text("type"), info.text("dtype"), *numbers, info.texts("options"), info.text("ref"))
    try:
        knob = domain.knob(lambda key, message: info.warn(key, f"{name}: {message}"))
    except (ArithmeticError, ValueError) as error:
        raise info.error("type", f"{name}: {error}") from None
    for key, message in _irregularities(info, command):
        info.warn(key, f"{name}: {message}")
    if not _SETS_ITS_OWN.search(command):
        command = command.replace("${value}", "$value")
    if "$value" not in command and VALUE_VARIABLE not in command:
        harness.lacks.append(f"{info.place('set')}: {name} could not be put back, as its set has no $value.")
    variants = {name: (get, command)}
    for kind, devices in (("disk", settings.disk), ("network", settings.network)):
        if (mark := f"{{{kind}}}") not in get + command:
            continue
        if not devices:
            harness.lacks.append(f"{info.place('get')}: {name} has {mark}, but atune.{kind} names no device.")
        variants = {
            f"{own}-{device}" if len(devices) > 1 else own: (
                read.replace(mark, device),
                write.replace(mark, device),
            )
            for own, (read, write) in variants.items()
            for device in devices or [mark]
        }
    for own, commands in variants.items():
        harness.knobs[own] = knob
        harness.controls[own] = Control(*commands, restart=info.flag("needrestart"), pasted=True)
        try:
            harness.controls[own].require_safe(knob)
        except ValueError as error:
            harness.lacks.append(f"{info.place('set')}: {own}: {error}")


def _add_relation(harness: Harness, name: str, relation: Entry) -> None:
    kind = relation.text("type")
    target = relation.text("target", required=True)
    value = relation.text("value")
    if kind not in _RELATIONS:
        raise relation.error("type", f"a relationship's type is one of {', '.join(_RELATIONS)}.")
    if target not in harness.knobs or name not in harness.knobs:
        harness.lacks.append(f"{relation.place('target')}: {name} or its target {target} is not tuned.")
    elif kind in ("less", "greater"):
        harness.constraints.append(f"`{name}` {'<=' if kind == 'less' else '>='} `{target}`")
    elif kind == "rely_on":
        earlier = f"{harness.only_if[name]} and " if name in harness.only_if else ""
        harness.only_if[name] = f"{earlier}`{target}` == {value!r}"
    elif kind == "depend_on":
        relation.warn("type", f"{name}: what is set under $name cannot be read, so it is NOT put back.")
        harness.sources.append((name, target, value, relation.text("src_name")))
    else:
        harness.multiples[name] = target


def _irregularities(info: Entry, command: str) -> Iterator[tuple[str, str]]:
    if "items" in info.lines and not info.value("items"):
        yield "items", "items is empty."
    if not info.text("needrestart"):
        yield "needrestart", "there is no needrestart, so it causes no restart."
    if "${value}" in command and not _SETS_ITS_OWN.search(command):
        yield "set", "${value} is not replaced in A-Tune, which loses the value. Here it is read as $value."
    if unit := re.search(r"\$value(\w+)", command):
        yield "set", f"{unit[0]} is the value followed by {unit[1]}."
    if info.text("except"):
        yield "except", "except is ignored, since only this machine is tuned."


def _add_client(harness: Harness, client: Entry, servers: list[Entry]) -> None:
    harness.benchmark = client.text("benchmark", required=True)
    unused = [key for key in client.lines if key.startswith(_UNUSED_PREFIXES)]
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
    if engine in get_args(EngineName):
        harness.engine = engine
    else:
        client.warn("engine", f"there is no engine {engine} here, so bandit is used.")
    iterations = int(client.number("iterations") or 0)
    if iterations < 1:
        raise client.error("iterations", "iterations is required, and must be 1 or more.")
    if servers and 0 < (most := int(servers[0].number("maxiterations") or 0)) < iterations:
        client.warn("iterations", f"the server allows {most} iterations, so that many are run.")
        iterations = most
    harness.trials = iterations + 1  # A-Tune does not count the baseline
    if (starts := client.number("random_starts")) is not None:
        harness.random_starts = max(0, int(starts))
    harness.metrics = _metrics(client)


def _metrics(client: Entry) -> dict[str, MetricSettings]:
    metrics = {}
    evaluations = client.entries("evaluations")
    for evaluation in evaluations:
        name = evaluation.text("name", required=True)
        info = evaluation.entry("info")
        if info is None or name in metrics:
            raise evaluation.error("name", f"{name} must appear once, with an info block.")
        info.warn_of_unknown(("get", "type", "weight", "threshold"))
        command = info.text("get", required=True)
        weight = float(info.number("weight") or 0)
        if info.text("type") not in _GOALS or weight < 0:
            raise info.error(
                "type", "type is positive (smaller is better) or negative, and weight is 0 or more."
            )
        if could_run_output(command):
            raise info.error("get", "get could run $out as shell code. Pipe it into a filter instead.")
        if info.number("threshold"):
            info.warn("threshold", "threshold is not enforced, here or in A-Tune.")
        metrics[name] = MetricSettings(
            goal=_GOALS[info.text("type")], command=command, weight=weight if len(evaluations) > 1 else 1
        )
    if not any(metric.weight for metric in metrics.values()):
        raise client.error(
            "evaluations", "give at least one evaluation. If there are several, give at least one a weight."
        )
    return metrics
