"""Running the benchmark or the objective once, and reading each metric from it."""

import copy
import math
import multiprocessing
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any

from manyarms.core.bundle import FileBundle
from manyarms.core.imports import Reference
from manyarms.distributed.actors import install_bundle
from manyarms.distributed.watchdog import group_ending_with_us
from manyarms.errors import SettingError
from manyarms.knobs.commands import as_text
from manyarms.knobs.quantities import Quantity, format_quantity, parse_quantity, same_unit
from manyarms.knobs.scoring import Readings
from manyarms.knobs.settings import MetricSettings
from manyarms.knobs.shell import Shell, TimedOut, TrialFailed, end_group, variable_name
from manyarms_models.knobs import Config
from manyarms_models.state import State

_CUT_BEFORE = re.compile(r"(?:(?<![^\s=:])-)?(?:\d+\.)?\d*$")
_CUT_AFTER = re.compile(r"\d*(?:\.\d+)?(?:[eE][-+]?\d+)?")
_UNCLEAR_BEFORE = re.compile(r"(?:\d[,:']|\d(?:h|m|min))$")
_UNCLEAR_AFTER = re.compile(r"[,'_]\d{3}(?!\d)|,\d\d?(?![\d,])|:\d\d|(?:h|m|min)\d")
_ADVICE = r"Make the group take the whole figure with its unit, as (\S+) does."


class CutShort(TrialFailed):
    """The measurement was stopped before its `timeout`: it was too slow to win, or time ran out."""


@dataclass(frozen=True)
class Measurement:
    quantities: dict[str, Quantity]
    seconds: float
    output: str = ""
    unit_words: dict[str, str | None] = field(default_factory=dict)
    """For a metric whose pattern takes a bare number: the word after it, which may be its unit."""

    @property
    def readings(self) -> Readings:
        return {name: quantity.value for name, quantity in self.quantities.items()}


def variables_for(config: Config, number: int) -> dict[str, str]:
    """Return the environment variables that every command of a trial gets."""
    knobs = {variable_name(name): as_text(value) for name, value in config.items()}
    return knobs | {"ITERATION": str(number)}


@dataclass(frozen=True)
class Meter:
    """Measures a configuration that has already been applied to the system."""

    metrics: dict[str, MetricSettings]
    shell: Shell
    benchmark: str | None
    objective: Reference | None
    objective_timeout: float | None

    def measure(self, config: Config, number: int, limit: float) -> Measurement:
        """Measure once. Raise `CutShort` after `limit` seconds, and `TrialFailed` if it goes wrong."""
        timeout = self.shell.timeout if self.objective is None else self.objective_timeout or math.inf
        seconds = max(0.001, min(limit, timeout))
        objective = self.objective.load() if self.objective else None
        variables = {} if objective else variables_for(config, number)
        began = time.monotonic()
        try:
            if objective:
                found = self._call(objective, config, seconds)
                quantities = {name: self._quantity(name, found.get(name), "") for name in self.metrics}
                return Measurement(quantities, time.monotonic() - began)
            shell = replace(self.shell, timeout=seconds)
            output = shell.run("the benchmark", self.benchmark or "", variables, may_linger=False)
        except TimedOut as failure:
            raise CutShort(failure.reason) if limit < timeout else failure from None
        return self._read(output, variables, time.monotonic() - began)

    def measure_in_task(
        self, code: FileBundle, config: Config, number: int, limit: float
    ) -> Measurement | TrialFailed | SettingError:
        """Measure in a Ray task, and return an error instead of raising it."""
        install_bundle(code)
        try:
            return self.measure(config, number, limit)
        except (TrialFailed, SettingError) as failure:
            return failure

    def _read(self, output: str, variables: Mapping[str, str], seconds: float) -> Measurement:
        quantities = {}
        unit_words = {}
        for name, metric in self.metrics.items():
            found = None
            if metric.pattern is None:
                try:
                    found = self.shell.run_on(
                        f"the command of {name}", metric.command or "", output, variables
                    )
                except TrialFailed as failure:
                    raise type(failure)(failure.reason, output + failure.output) from None
            elif matches := [m for m in re.finditer(metric.pattern, output, re.MULTILINE) if m[1]]:
                found, unit_words[name] = _whole_figure(name, matches[-1])
            quantities[name] = self._quantity(name, found, output)
        return Measurement(quantities, seconds, output, unit_words)

    def _call(self, objective: Callable[..., Any], config: Config, seconds: float) -> Mapping[str, Any]:
        if seconds == math.inf:
            answer = _guarded(objective, config)
        elif self.objective_timeout is None and threading.current_thread() is threading.main_thread():
            answer = _with_alarm(objective, config, seconds)
        else:
            answer = _in_a_child(objective, config, seconds)
        if isinstance(answer, TrialFailed):
            raise answer
        return answer if isinstance(answer, Mapping) else {next(iter(self.metrics)): answer}

    def _quantity(self, name: str, found: Any, output: str) -> Quantity:
        quantity = parse_quantity(found) if isinstance(found, str) else None
        if quantity is None:
            with suppress(TypeError, ValueError, RuntimeError):
                quantity = Quantity(float(found.item() if hasattr(found, "item") else found))
        if quantity is None or not math.isfinite(quantity.value):
            raise TrialFailed(
                f"found no {name}" if found is None else f"{name} is {found!r:.80}, not a number", output
            )
        return quantity


def _guarded(objective: Callable[..., Any], config: Config) -> Any:
    try:
        return objective(copy.deepcopy(config))
    except (Exception, SystemExit) as error:
        return TrialFailed(f"the objective raised {error!r:.200}", traceback.format_exc())


class _Alarm(BaseException):
    """Interrupts an objective. It is not an `Exception`, so `except Exception` there does not catch it."""


def _with_alarm(objective: Callable[..., Any], config: Config, seconds: float) -> Any:
    """Call the objective in this process, so that its caches survive, with SIGALRM as the time limit."""

    def ring(*_: object) -> None:
        raise _Alarm

    before = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            return _guarded(objective, config)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Alarm:
        return TimedOut(f"the objective took over {seconds:g} s")
    finally:
        signal.signal(signal.SIGALRM, before)


def _in_a_child(objective: Callable[..., Any], config: Config, seconds: float) -> Any:
    """Call the objective in a forked process, so that it can be killed along with its subprocesses."""

    def work(sender: Connection) -> None:
        os.setsid()
        sender.send(_guarded(objective, config))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work, args=(sender,))
    child.start()
    sender.close()
    assert child.pid is not None
    try:
        with receiver, group_ending_with_us(child.pid):
            return (
                receiver.recv()
                if receiver.poll(seconds)
                else TimedOut(f"the objective took over {seconds:g} s")
            )
    except EOFError:
        return TrialFailed("the objective's process died")
    finally:
        end_group(child.pid)
        child.kill()
        child.join()


class UnitChecker:
    """Keeps each metric's readings comparable, by checking their units against the first reading's."""

    def __init__(self, metrics: Mapping[str, MetricSettings], state: State | None = None) -> None:
        self._metrics = metrics
        units = {name: metric.unit for name, metric in metrics.items() if metric.unit}
        fresh: State = {"units": units, "dropped": {}, "commas": {}, "warnings": {}}
        self._seen = copy.deepcopy(state) if state else fresh

    @property
    def units(self) -> dict[str, str]:
        return {name: self._seen["units"].get(name, "") for name in self._metrics}

    @property
    def warnings(self) -> list[str]:
        return list(self._seen["warnings"].values())

    def comparable(self, measurement: Measurement) -> Measurement:
        """Return the measurement with each reading in the unit of the earlier ones.

        Raises:
            TrialFailed: If a reading's unit cannot be converted to the earlier unit.
            SettingError: If the experiment leaves it unclear what a reading or a bound means.
        """
        quantities = dict(measurement.quantities)
        for name, quantity in quantities.items():
            left_out = measurement.unit_words.get(name)
            self._metrics[name].require_goal(name, f"{quantity.unit} {left_out or ''}")
            self._check_unit(name, quantity)
            if left_out is not None and quantity.value:
                quantities[name] = quantity._replace(value=quantity.value * self._factor(name, left_out))
            if fault := self._metrics[name].impossible(quantities[name].value):
                raise TrialFailed(f"{name} is {fault}", measurement.output)
        return replace(measurement, quantities=quantities)

    def get_state(self) -> State:
        return copy.deepcopy(self._seen)

    def _check_unit(self, name: str, quantity: Quantity) -> None:
        if not (quantity.value or quantity.unit):  # a bare 0 suits every unit
            return
        if name not in self._seen["units"]:
            self._require_clear_bounds(name, quantity)
        unit = self._seen["units"].setdefault(name, quantity.unit)
        if not same_unit(unit, quantity.unit):
            source = "its bound is" if self._metrics[name].unit else "it was"
            shown = format_quantity(quantity.value, quantity.unit)
            raise TrialFailed(f"{name} is {shown}, but {source} {f'in {unit}' if unit else 'a plain number'}")
        if quantity.comma and self._seen["commas"].setdefault(name, quantity.comma) != quantity.comma:
            raise SettingError(
                f"metrics.{name}",
                "a comma marks decimals in one reading, and may mark thousands in another. "
                "Run the benchmark with LC_ALL=C.",
            )

    def _require_clear_bounds(self, name: str, quantity: Quantity) -> None:
        """Refuse a bound without a unit that seems to be in the printed unit rather than the base unit."""
        metric = self._metrics[name]
        for key, bound in (("min", metric.min), ("max", metric.max)):
            if isinstance(bound, float) and bound and quantity.unit and quantity.value:
                ratio = abs(bound / quantity.value)
                if abs(math.log(ratio * quantity.scale)) < abs(math.log(ratio)):
                    raise SettingError(
                        f"metrics.{name}.{key}",
                        f"it means {bound:g} {quantity.unit}, but {name} is printed in another unit. "
                        "Give the bound its unit, as in 50ms or 2GiB.",
                    )

    def _factor(self, name: str, word: str) -> float:
        """Return the factor that converts a reading in the unit `word` to the first reading's unit.

        This applies when the metric's pattern captures the number without its unit.
        """
        first = self._seen["dropped"].setdefault(name, [word])[0]
        then, now = (parse_quantity(f"1 {each}") or Quantity(1.0) for each in (first, word))
        if then.scale == now.scale:
            return 1.0
        if then.unit and now.unit and not same_unit(then.unit, now.unit):
            raise TrialFailed(f"{name} is in {word}, but it was in {first}")
        note = f"metrics.{name}: its unit changes, so readings were converted to {first or 'plain numbers'}."
        self._seen["warnings"][name] = note
        return now.scale / then.scale


def _whole_figure(name: str, match: re.Match[str]) -> tuple[str, str | None]:
    """Extend a pattern's captured group to the full number, and return it with the word after it.

    The word may be a unit. It is `None` if the captured text does not end in a digit.
    """
    start, end = match.span(1)
    figure = match[1]
    before = match.string[max(0, start - 40) : start] if start == match.start() else ""
    rest = match.string[end : end + 40]
    if figure[:1].isdigit() and (cut := _CUT_BEFORE.search(before)):
        figure = cut[0] + figure
    if not figure[-1:].isdigit():
        return figure, None
    if end == match.end() and (cut := _CUT_AFTER.match(rest)):
        figure += cut[0]
        rest = rest[cut.end() :]
    if _UNCLEAR_BEFORE.search(before) or (end == match.end() and _UNCLEAR_AFTER.match(rest)):
        line = match.string[max(0, start - 12) : end + 12].strip()
        raise SettingError(
            f"metrics.{name}.pattern", f"the pattern reads {figure} out of {line!r}. {_ADVICE}"
        )
    return figure, re.split(r"[^\w/]|\d", rest.lstrip(" \t"))[0]
