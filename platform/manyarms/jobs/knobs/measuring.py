"""One run of the benchmark or the objective, as a reading for each metric."""

import math
import multiprocessing
import os
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from manyarms.experiment.bundle import FileBundle
from manyarms.experiment.imports import Reference
from manyarms.jobs.knobs.control import as_text
from manyarms.jobs.knobs.settings import MetricSettings
from manyarms.jobs.knobs.shell import Shell, TrialFailed, end_group, variable_name
from manyarms.runtime.actors import install_bundle
from manyarms.runtime.watchdog import group_ending_with_us
from manyarms_models.knobs import Config

Readings = dict[str, float]


def variables_for(config: Config, number: int) -> dict[str, str]:
    """What every command of a trial finds in its environment."""
    knobs = {variable_name(name): as_text(value) for name, value in config.items()}
    return knobs | {"ITERATION": str(number)}


@dataclass(frozen=True)
class Meter:
    metrics: dict[str, MetricSettings]
    shell: Shell
    benchmark: str | None
    objective: Reference | None
    objective_timeout: float | None

    def measure(self, config: Config, number: int) -> Readings:
        """Raises `TrialFailed`."""
        found: Mapping[str, Any]
        if self.objective is None:
            variables = variables_for(config, number)
            output = self.shell.run("the benchmark", self.benchmark or "", variables, may_linger=False)
            found = {name: self._extract(name, output, variables) for name in self.metrics}
        else:
            found = self._call(self.objective.load(), config)
            output = ""
        return {name: self._valid(name, found.get(name), output) for name in self.metrics}

    def measure_elsewhere(self, code: FileBundle, config: Config, number: int) -> Readings | TrialFailed:
        """As a Ray task."""
        install_bundle(code)
        try:
            return self.measure(config, number)
        except TrialFailed as failure:
            return failure

    def _extract(self, name: str, output: str, variables: Mapping[str, str]) -> Any:
        metric = self.metrics[name]
        if metric.pattern is not None:
            return next(reversed(re.findall(metric.pattern, output, re.MULTILINE)), None)
        try:
            return self.shell.run_on(f"the command of {name}", metric.command or "", output, variables)
        except TrialFailed as failure:
            raise TrialFailed(failure.reason, output + failure.output) from None

    def _call(self, objective: Callable[..., Any], config: Config) -> Mapping[str, Any]:
        if self.objective_timeout is None:
            answer = _guarded(objective, config)
        else:
            answer = _in_a_child(objective, config, self.objective_timeout)
        if isinstance(answer, TrialFailed):
            raise answer
        return answer if isinstance(answer, Mapping) else {next(iter(self.metrics)): answer}

    def _valid(self, name: str, found: Any, output: str) -> float:
        metric = self.metrics[name]
        try:
            value = float(found)
        except (TypeError, ValueError):
            value = math.nan
        if not math.isfinite(value):
            raise TrialFailed(
                f"found no {name}" if found is None else f"{name} is {found!r:.80}, not a number", output
            )
        if metric.min is not None and value < metric.min:
            raise TrialFailed(f"{name} is {value:g}, under its min of {metric.min:g}", output)
        if metric.max is not None and value > metric.max:
            raise TrialFailed(f"{name} is {value:g}, over its max of {metric.max:g}", output)
        return value


def _guarded(objective: Callable[..., Any], config: Config) -> Any:
    try:
        return objective(dict(config))
    except (Exception, SystemExit) as error:
        return TrialFailed(f"the objective raised {error!r:.200}", traceback.format_exc())


def _in_a_child(objective: Callable[..., Any], config: Config, timeout: float) -> Any:
    """Only a process can be stopped on time, together with whatever it started."""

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
                if receiver.poll(timeout)
                else TrialFailed(f"the objective took over {timeout:g} s")
            )
    except EOFError:
        return TrialFailed("the objective's process died")
    finally:
        end_group(child.pid)
        child.kill()
        child.join()
