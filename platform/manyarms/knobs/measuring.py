"""One run of the benchmark or the objective, as a reading for each metric."""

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
from manyarms.knobs.control import as_text
from manyarms.knobs.quantities import Quantity, parse_quantity
from manyarms.knobs.settings import MetricSettings
from manyarms.knobs.shell import Shell, TimedOut, TrialFailed, end_group, variable_name
from manyarms.knobs.trials import Readings
from manyarms_models.knobs import Config


class CutShort(TrialFailed):
    """The measurement was stopped before its `timeout`, since it could no longer win or time was up."""


@dataclass(frozen=True)
class Measurement:
    quantities: dict[str, Quantity]
    seconds: float
    surroundings: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    """For a metric with a pattern: the text before its group, in it, and after it."""

    @property
    def readings(self) -> Readings:
        return {name: quantity.value for name, quantity in self.quantities.items()}


def variables_for(config: Config, number: int) -> dict[str, str]:
    """What every command of a trial finds in its environment."""
    knobs = {variable_name(name): as_text(value) for name, value in config.items()}
    return knobs | {"ITERATION": str(number)}


@dataclass(frozen=True)
class Meter:
    """Measures a configuration that is already in place."""

    metrics: dict[str, MetricSettings]
    shell: Shell
    benchmark: str | None
    objective: Reference | None
    objective_timeout: float | None

    def measure(self, config: Config, number: int, limit: float) -> Measurement:
        """Raises `CutShort` after `limit` seconds, and `TrialFailed` if it goes wrong."""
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
    ) -> Measurement | TrialFailed:
        """As a Ray task, which returns its failure."""
        install_bundle(code)
        try:
            return self.measure(config, number, limit)
        except TrialFailed as failure:
            return failure

    def _read(self, output: str, variables: Mapping[str, str], seconds: float) -> Measurement:
        quantities = {}
        surroundings = {}
        for name, metric in self.metrics.items():
            found = None
            if metric.pattern is None:
                try:
                    found = self.shell.run_on(
                        f"the command of {name}", metric.command or "", output, variables
                    )
                except TrialFailed as failure:
                    raise type(failure)(failure.reason, output + failure.output) from None
            elif matches := list(re.finditer(metric.pattern, output, re.MULTILINE)):
                found = matches[-1][1]
                start, end = matches[-1].span(1)
                surroundings[name] = (output[max(0, start - 2) : start], found, output[end : end + 20])
            quantities[name] = self._quantity(name, found, output)
        return Measurement(quantities, seconds, surroundings)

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
        if fault := self.metrics[name].impossible(quantity.value):
            raise TrialFailed(f"{name} is {fault}", output)
        return quantity


def _guarded(objective: Callable[..., Any], config: Config) -> Any:
    try:
        return objective(copy.deepcopy(config))
    except (Exception, SystemExit) as error:
        return TrialFailed(f"the objective raised {error!r:.200}", traceback.format_exc())


class _Alarm(BaseException):
    """No `except Exception` in an objective stops it."""


def _with_alarm(objective: Callable[..., Any], config: Config, seconds: float) -> Any:
    """The objective stays in this process, with whatever it has cached here."""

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
    """Only a process can be stopped whatever it is doing, together with all that it started."""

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
