"""What is tuned and how it is measured, whether an experiment says so itself or through A-Tune's files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from manyarms.errors import SettingError, as_setting_error
from manyarms.experiment.imports import Reference
from manyarms.jobs.knobs.control import Control, Setting, as_text
from manyarms.jobs.knobs.settings import KnobsSettings, MetricSettings
from manyarms.jobs.knobs.shell import variable_name
from manyarms.jobs.knobs.substitution import could_run_output
from manyarms_models.knobs import Config, EngineName, Knob, KnobSpace


def plain_settings(config: Config) -> dict[str, Setting]:
    return {name: Setting(as_text(value)) for name, value in config.items()}


@dataclass(frozen=True)
class Harness:
    knobs: dict[str, Knob]
    controls: dict[str, Control]
    """For the knobs that are set on the system."""
    metrics: dict[str, MetricSettings]
    defaults: Config = field(default_factory=dict)
    """The baseline of each knob that cannot be read."""
    constraints: list[str] = field(default_factory=list)
    only_if: dict[str, str] = field(default_factory=dict)
    settings_for: Callable[[Config], Mapping[str, Setting]] = plain_settings
    benchmark: str | None = None
    objective: Reference | None = None
    stop: str | None = None
    start: str | None = None
    trials: int = 50
    engine: EngineName = "bandit"
    random_starts: int = 10
    lacks: list[str] = field(default_factory=list)
    """What only a run needs, and is not there."""

    @classmethod
    def of(cls, settings: KnobsSettings) -> "Harness":
        objective = (
            Reference("objective", settings.objective, settings.folder) if settings.objective else None
        )
        if objective:
            objective.load()
        for name, metric in settings.metrics.items():
            if could_run_output(metric.command or ""):
                raise SettingError(
                    f"metrics.{name}.command",
                    "it could run $out as shell code. Pipe it into a filter instead.",
                )
        knobs = settings.knobs
        defaults: dict[str, Any] = {}
        variables: dict[str, str] = {}
        domains = {name: knob.domain() for name, knob in knobs.items()}
        conditions: dict[str, str] = {}
        for name, knob in knobs.items():
            if knob.only_if:
                conditions[name] = knob.only_if
                with as_setting_error(f"knobs.{name}.only_if"):
                    KnobSpace(domains, only_if=conditions)
            if settings.benchmark and (twin := variables.setdefault(variable_name(name), name)) != name:
                raise SettingError(
                    "knobs", f"{twin} and {name} would both be {variable_name(name)}. Rename one."
                )
            if knob.get is None:
                defaults[name] = (
                    (knob.options or knob.range or [0])[0] if knob.default is None else knob.default
                )
        return cls(
            knobs=domains,
            controls={
                name: Control(knob.get, knob.set or "", knob.restart)
                for name, knob in knobs.items()
                if knob.set or knob.restart
            },
            metrics=settings.metrics or {"value": MetricSettings()},
            defaults=defaults,
            only_if=conditions,
            benchmark=settings.benchmark,
            objective=objective,
            stop=settings.stop,
            start=settings.start,
        )
