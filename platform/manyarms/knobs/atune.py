"""openEuler A-Tune's server and client files, and the protocol of its optimisers."""

import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, get_args

import yaml

from manyarms.core.yaml_files import compose_leniently, yaml_text
from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms.knobs.commands import VALUE_VARIABLE, Control, Setting, as_text, could_run_output
from manyarms.knobs.harness import Harness
from manyarms.knobs.settings import ATuneSettings, MetricSettings
from manyarms_models.knobs import (
    Chain,
    Config,
    EngineName,
    Knob,
    KnobTuner,
    Options,
    Range,
    SpaceExhausted,
    magnitude,
)

Warn = Callable[[str, str], None]
"""(key, message)"""

_MAX_LISTED = 64
_INT32 = 2**31 - 1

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
class Domain:
    """The values of a knob, as A-Tune describes them."""

    type: str
    dtype: str
    scope: Sequence[Decimal]
    step: Decimal | None
    items: Sequence[Decimal]
    options: Sequence[str]
    ref: str

    def knob(self, warn: Warn) -> Knob:
        """Build the knob. Raise `ValueError` if it has no values."""
        if self.type not in ("discrete", "continuous") or self.dtype not in ("", "int", "float", "string"):
            raise ValueError("type must be discrete or continuous, and dtype int, float or string.")
        dtype = self.dtype
        if not dtype:
            whole = all(number % 1 == 0 for number in (*self.scope, self.step or 0))
            dtype = "string" if self.options else "int" if whole else "float"
            warn("type", f"there is no dtype, so it is taken to be {dtype}.")
        if dtype == "string":
            return self._texts(warn)
        if not self.scope and not self.items and self.options:
            warn("options", f"a knob of dtype {dtype} needs a scope; its options are used instead.")
            return self._texts(warn)
        if any(abs(bound) > _INT32 for bound in self.scope):
            warn("scope", "a bound is beyond 32 bits. It is exact here, and A-Tune rounds it.")
        number = int if dtype == "int" else float
        if self.type == "continuous":
            if len(self.scope) != 2:
                raise ValueError("a continuous knob's scope must hold two numbers.")
            return _noted(Range(*map(number, self.scope)), warn)
        return self._stepped(number, warn)

    def _stepped(self, number: Callable[[Decimal], float], warn: Warn) -> Knob:
        step = self.step or Decimal(0)
        if step < (1 if number is int else Decimal("1e-300")):
            step = Decimal(1 if number is int else "0.1")
            warn("step", f"there is no usable step, so it is {step}.")
        if len(self.scope) != 2 and self.scope:
            warn(
                "scope",
                "scope is read as (low, high) pairs, as A-Tune does. For a list of values, use items.",
            )
        parts = []
        for low, high in zip(self.scope[::2], self.scope[1::2], strict=False):
            steps, rest = divmod(high - low, step)
            if rest:
                warn(
                    "scope",
                    f"{high:f} is off the grid of steps, so the last value is {low + steps * step:f}.",
                )
            elif number is float and steps:
                steps -= 1  # A-Tune leaves out a float range's top
            parts.append(_noted(Range(number(low), number(low + steps * step), number(step)), warn))
        extra = [
            value for value in map(number, self.items) if all(part.code(value) is None for part in parts)
        ]
        parts += [Range(value, value) for value in dict.fromkeys(extra)]
        if not parts:
            raise ValueError("it has no values; give a scope.")
        if len(parts) > 1 and sum(part.size for part in parts) <= _MAX_LISTED:
            return Options(sorted({part.value(code) for part in parts for code in range(int(part.size))}))
        return parts[0] if len(parts) == 1 else Chain(parts)

    def _texts(self, warn: Warn) -> Knob:
        options = list(dict.fromkeys(self.options)) or self._scaled_references()
        knob = Options(options)
        if len(options) == 1:
            warn("options", "there is one option, so nothing to choose.")
        elif knob.ordered:
            warn("options", "these texts are numbers, so they are searched in order of size.")
        if any(not option.strip() for option in options):
            warn("options", "an option is empty.")
        if any(len(option.split()) > 1 for option in options):
            warn("options", "an option has spaces, so it is passed as one word.")
        return knob

    def _scaled_references(self) -> list[str]:
        """Make the options of a knob that lists none: the integers of `ref` times each multiplier."""
        numbers = list(map(int, re.findall(r"\d+", self.ref)))
        if len(self.scope) != 2 or not self.step or self.step < 0 or not numbers:
            raise ValueError("it has no options, nor a scope, step and ref to make them from.")
        count = int((self.scope[1] - self.scope[0]) / self.step) + 1
        if count > 10_000:
            raise ValueError("its scope and step give over 10,000 options.")
        factors = (self.scope[0] + n * self.step for n in range(count))
        return list(
            dict.fromkeys(" ".join(str(int(number * factor)) for number in numbers) for factor in factors)
        )


def _noted(knob: Range, warn: Warn) -> Range:
    if knob.log:
        warn("scope", "the range spans 1,000 times or more, so it is searched on a log scale.")
    if knob.step and knob.size > 1_000_000:
        warn("scope", f"the range has {knob.size:,} values.")
    return knob


def atune_optimizer(
    knobs: Sequence[Mapping[str, Any]], connection: Connection, max_eval: int, **options: Any
) -> Config | None:
    """Speak A-Tune's optimiser protocol on one end of a pipe.

    Each `{"param": ...}` gets comma-separated scores back, whose sum is minimised; any other reply is a
    failed trial. The last message is `{"finished": True, "param": ...}`, or an exception.

    Args:
        knobs: As A-Tune passes them: dicts of name, type, dtype, range, step, items, options and ref.
        connection: The optimiser's end of the pipe.
        max_eval: The most trials.
        **options: For `KnobTuner`, such as `engine` and `seed`.

    Returns:
        The best configuration, or `None` if an exception was sent.
    """
    try:
        tuner = KnobTuner({knob["name"]: _knob(knob) for knob in knobs}, **options)
        for _ in range(max_eval):
            try:
                config = tuner.ask()
            except SpaceExhausted:
                break
            connection.send({"param": config})
            tuner.tell(config, _score(connection.recv()))
        if tuner.best_config is None:
            raise RuntimeError("No trial succeeded.")
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        connection.send(error)
        return None
    connection.send({"finished": True, "param": tuner.best_config})
    return tuner.best_config


def _knob(given: Mapping[str, Any]) -> Knob:
    scope, items = (list(map(_decimal, given.get(key) or ())) for key in ("range", "items"))
    step = _decimal(given["step"]) if given.get("step") else None
    options = list(map(str, given.get("options") or ()))
    domain = Domain(
        given.get("type") or "discrete",
        given.get("dtype") or "",
        scope,
        step,
        items,
        options,
        str(given.get("ref") or ""),
    )
    return domain.knob(lambda _key, _message: None)


def _decimal(number: float | str) -> Decimal:
    """Recover the decimal from a float32, in which 0.1 arrives as 0.10000000149."""
    exact = Decimal(str(number))
    return exact if exact == exact.to_integral_value() else Decimal(f"{float(number):.7g}")


def _score(reply: object) -> float | None:
    try:
        return sum(map(float, str(reply).split(",")))
    except ValueError:
        return None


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
