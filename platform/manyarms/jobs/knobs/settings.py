"""The keys of a knobs experiment."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from manyarms.errors import SettingError, as_setting_error
from manyarms.experiment.settings import Block, Count, FilePath, JobSettings, OneOrMany
from manyarms.jobs.knobs.control import Control
from manyarms.jobs.knobs.substitution import VALUE_VARIABLE
from manyarms_models.knobs import EngineName, Goal, Knob, Options, Range

MAX_TRIALS = 100_000


class KnobSettings(Block):
    range: tuple[int | float, int | float] | None = None
    step: int | float | None = None
    log: bool | None = None
    options: list[int | float | bool | str] | None = None
    ordered: bool | None = None
    get: str | None = None
    set: str | None = None
    default: int | float | bool | str | None = None
    restart: bool = False
    only_if: str | None = None

    @model_validator(mode="after")
    def _one_domain_and_a_way_back(self) -> Self:
        self.require_one_of("range", "options")
        if self.range is None:
            self.forbid("step", "log", because="only a range takes it")
        else:
            self.forbid("ordered", because="a range is always ordered")
        if self.set is None:
            self.forbid("get", because="a knob without set is only passed to the benchmark")
        elif self.get is None and self.default is None:
            raise SettingError(
                "get", "it is missing, so the original value could not be put back. Give get or default."
            )
        elif "$value" not in self.set and VALUE_VARIABLE not in self.set:
            raise SettingError("set", "it must hold $value, where the value goes.")
        domain = self.domain()
        if self.set is not None:
            with as_setting_error("set"):
                Control(self.get, self.set, self.restart).require_safe(domain, self.default)
        return self

    def domain(self) -> Knob:
        if self.range is None:
            return Options(self.options or [], ordered=self.ordered)
        return Range(*self.range, self.step, log=self.log)


class MetricSettings(Block):
    goal: Goal = "minimize"
    pattern: str | None = None
    command: str | None = None
    weight: float = Field(1.0, ge=0)
    min: float | None = None
    max: float | None = None

    @field_validator("pattern")
    @classmethod
    def _has_one_group(cls, pattern: str | None) -> str | None:
        try:
            groups = 1 if pattern is None else re.compile(pattern).groups
        except re.error as error:
            raise ValueError(f"it is no regular expression: {error}.") from None
        if groups != 1:
            raise ValueError(r"it must have one group, around the number, as in 'seconds=(\S+)'.")
        return pattern


class ATuneSettings(Block):
    server: OneOrMany[FilePath] = Field(default_factory=list)
    client: FilePath | None = None
    catalogue: FilePath | None = None
    disk: OneOrMany[str] = Field(default_factory=list)
    network: OneOrMany[str] = Field(default_factory=list)


class KnobsSettings(JobSettings):
    checkpoint_seconds: float = Field(0, ge=0)
    device: Literal["auto", "cpu", "cuda"] = "cpu"
    trials: Count | None = None
    engine: EngineName | None = None
    random_starts: int | None = Field(None, ge=0, le=MAX_TRIALS)
    knobs: dict[str, KnobSettings] = Field(default_factory=dict)
    constraints: list[str] = Field(default_factory=list)
    benchmark: str | None = None
    objective: str | None = None
    metrics: dict[str, MetricSettings] = Field(default_factory=dict)
    stop: str | None = None
    start: str | None = None
    atune: ATuneSettings | None = None
    timeout: float | None = Field(None, gt=0, le=1e6)
    read_back: bool = True
    independent: bool = False
    apply: bool = False
    finalists: Count | None = None
    repeats: int | None = Field(None, ge=0)
    max_failures: Count = 10

    @model_validator(mode="after")
    def _one_harness(self) -> Self:
        self.require_one_of("benchmark", "objective", "atune")
        if self.workers and not self.independent:
            raise SettingError(
                "workers",
                "trials share one system, so they run one at a time. If not, set independent: true.",
            )
        if self.repeats == 1:
            raise SettingError("repeats", "one measurement gives no interval; use 2 or more, or 0 for none.")
        if self.atune is not None:
            self.forbid("knobs", "metrics", "stop", "start", because="A-Tune's files give it")
        elif not self.knobs:
            raise SettingError("knobs", "it is missing; name one or more, such as level: {range: [1, 9]}.")
        sets = self.atune is not None or any(knob.set or knob.restart for knob in self.knobs.values())
        if self.independent and sets:
            raise SettingError(
                "independent", "trials that set knobs on one system would disturb each other. Remove it."
            )
        for name, knob in self.knobs.items():
            if knob.restart and not (self.stop or self.start):
                raise SettingError(f"knobs.{name}.restart", "it needs the commands stop and start.")
        if self.benchmark is not None and not self.metrics:
            raise SettingError(
                "metrics", r"it is missing; add one, such as seconds: {pattern: 'seconds=(\S+)'}."
            )
        for name, metric in self.metrics.items():
            given = (metric.pattern is not None) + (metric.command is not None)
            if given != (self.objective is None):
                advice = (
                    "give either a pattern or a command."
                    if self.benchmark
                    else "the objective returns it, so it takes no pattern or command."
                )
                raise SettingError(f"metrics.{name}", advice)
        if self.metrics and not any(metric.weight for metric in self.metrics.values()):
            raise SettingError("metrics", "one at least must have a weight above 0.")
        return self
