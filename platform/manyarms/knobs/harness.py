"""The knobs to tune and how to measure them, from an experiment file or from A-Tune's files."""

from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np

from manyarms.core.imports import Reference
from manyarms.errors import SettingError, as_setting_error
from manyarms.knobs.commands import Control, Setting, as_text
from manyarms.knobs.settings import KnobsSettings, MetricSettings
from manyarms.knobs.shell import variable_name
from manyarms.knobs.system import System
from manyarms_models.knobs import Config, EngineName, Knob, KnobSpace, magnitude

_BASELINE_DRAWS = 200


@dataclass
class Harness:
    """The knobs, their commands and the metrics."""

    knobs: dict[str, Knob] = field(default_factory=dict)
    controls: dict[str, Control] = field(default_factory=dict)
    """The `get` and `set` commands of each knob that is set on the system."""
    metrics: dict[str, MetricSettings] = field(default_factory=lambda: {"value": MetricSettings()})
    defaults: Config = field(default_factory=dict)
    """The baseline value of each knob that has no `get` command."""
    invented: list[str] = field(default_factory=list)
    """The knobs for which the experiment gives no default, so that their first value is used."""
    constraints: list[str] = field(default_factory=list)
    only_if: dict[str, str] = field(default_factory=dict)
    sources: list[tuple[str, str, str, str]] = field(default_factory=list)
    """A-Tune's `depend_on` relations, as (knob, target, value, name).

    While the target has that value, `$name` in the knob's command is replaced by the name.
    """
    multiples: dict[str, str] = field(default_factory=dict)
    """A-Tune's `multiple` relations: maps a knob to the knob whose value it is multiplied by."""
    benchmark: str | None = None
    objective: Reference | None = None
    stop: str | None = None
    start: str | None = None
    trials: int = 50
    engine: EngineName = "bandit"
    random_starts: int = 10
    lacks: list[str] = field(default_factory=list)
    """Messages about what is missing. Loading only warns of them, but a run cannot start."""

    @classmethod
    def of(cls, settings: KnobsSettings) -> "Harness":
        harness = cls(benchmark=settings.benchmark, stop=settings.stop, start=settings.start)
        if settings.objective:
            harness.objective = Reference("objective", settings.objective, settings.folder)
            harness.objective.load()
        harness.knobs = {name: knob.domain() for name, knob in settings.knobs.items()}
        variables: dict[str, str] = {}
        for name, knob in settings.knobs.items():
            if knob.only_if:
                harness.only_if[name] = knob.only_if
                with as_setting_error(f"knobs.{name}.only_if"):
                    KnobSpace(harness.knobs, only_if=harness.only_if)
            if settings.benchmark and (twin := variables.setdefault(variable_name(name), name)) != name:
                raise SettingError(
                    "knobs", f"{twin} and {name} would both be {variable_name(name)}. Rename one."
                )
            if knob.set or knob.restart:
                harness.controls[name] = Control(knob.get, knob.set or "", knob.restart)
            if knob.get is None and knob.has_default:
                harness.defaults[name] = knob.default
            elif knob.get is None:
                harness.defaults[name] = (knob.range or knob.options or [0])[0]
                harness.invented.append(name)
        harness.metrics = settings.effective_metrics()
        return harness

    def settings_for(self, config: Config) -> dict[str, Setting]:
        """Return the value that each knob's `set` command receives for this configuration."""
        values = {name: as_text(value) for name, value in config.items()}
        names = {knob: name for knob, target, value, name in self.sources if values.get(target) == value}
        for knob, target in self.multiples.items():
            if knob in config:
                values[knob] = str(int((magnitude(config[knob]) or 0) * (magnitude(config.get(target)) or 0)))
        return {knob: Setting(value, names.get(knob, "")) for knob, value in values.items()}

    def baseline(self, system: System | None) -> Config:
        """Return the baseline configuration: the system's current values, or else the defaults.

        A current value that is neither one of the knob's values nor a number is set once, to check that it
        can be restored.
        """
        values = dict(self.defaults)
        for name, original in system.originals.items() if system else ():
            if self.controls[name].get is not None:
                values[name] = _typed(self.knobs[name], self.controls[name], original.value)
            if system and self.knobs[name].code(values[name]) is None and magnitude(original.value) is None:
                system.check_restorable(name)
        return self._allowed({name: values[name] for name in self.knobs})

    def _allowed(self, config: Config) -> Config:
        """Adjust the knobs without an explicit default as little as needed to meet the constraints."""
        space = KnobSpace(self.knobs, self.constraints, self.only_if)
        free = [name for name in self.invented if any(name in rule.names for rule in space.constraints)]
        rules = [rule for rule in space.constraints if not rule.names.isdisjoint(free)]

        def holds(candidate: Config) -> bool:
            active = space.active(config | candidate)
            return all(rule.holds(active) for rule in rules if rule.names <= active.keys())

        if holds({}):
            return config
        fixed = {name: [config[name]] for rule in rules for name in rule.names}
        failure = SettingError(
            "constraints", f"no baseline was found that meets them. Give {free[0]} a default."
        )
        try:
            choices = KnobSpace(
                fixed | {name: self.knobs[name] for name in free}, [rule.text for rule in rules]
            )
        except ValueError:
            raise failure from None
        start = np.array([choices.point({name: config[name] for name in choices.names})])
        rng = np.random.default_rng(0)
        draws = chain(choices.projected(start.repeat(16, axis=0), rng), choices.anything(rng))
        allowed = (point for point in draws if holds(choices.config(point)))
        if not (found := list(islice(allowed, _BASELINE_DRAWS))):
            raise failure
        moves = choices.positions(np.array(found, float)) - choices.positions(start)
        distances = np.square(moves).sum(axis=1)
        return config | choices.config(found[distances.argmin()])


def _typed(knob: Knob, control: Control, reading: str) -> Any:
    """Convert the output of `get` to the matching knob value, or return the text if none matches."""
    number = knob.code(magnitude(reading.removesuffix(control.unit)))
    same = (value for value in knob.samples() if as_text(value) == reading)
    alike = (value for value in knob.samples() if control.shows(reading, Setting(as_text(value))))
    in_range = [] if number is None or knob.value(number) is None else [knob.value(number)]
    return next(chain(same, in_range, alike), reading)
