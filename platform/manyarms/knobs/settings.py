"""The keys of a knobs experiment."""

import ast
import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from manyarms.core.files import to_json
from manyarms.core.folder import RunFolder
from manyarms.core.settings import Block, Count, FilePath, JobSettings, OneOrMany, locate
from manyarms.errors import SettingError, as_setting_error
from manyarms.knobs.commands import VALUE_VARIABLE, Control, could_run_output
from manyarms.knobs.quantities import Quantity, format_quantity, parse_quantity
from manyarms_models.knobs import EngineName, Goal, Knob, Options, Range, plain

MAX_TRIALS = 100_000
_COST_WORDS = re.compile(r"cost|delay|drop|err|fail|fault|latenc|loss|miss(?!ion)|time|^(m?s|sec|seconds)$")
_GAIN_WORDS = re.compile(
    r"accura|bandwidth|efficien|flops|goodput|precision|recall|reward|score|speed|success|th?r(ough)?put"
    r"|(?<![a-z])(auc|bw|f1|hits?|i?ops|rate|tpmc?|[kmg]?(bit|[bfpqrt])ps)(?![a-z])"
    r"|(/|per[ _]?)(s|secs?|second|min|minute|h|hour)(?![a-z])"
)


def _run_folder(path: Path, info: ValidationInfo) -> Path:
    """Locate an earlier run's folder, and mark only its `metrics.jsonl` to be sent to other machines."""
    return locate(RunFolder(path).metrics, info).parent


def _survives_json(value: Any) -> bool:
    try:
        return bool(json.loads(to_json(value)) == value)
    except TypeError:
        return False


def _as_keys(described: dict[str, Any]) -> dict[str, Any]:
    """Convert what `Knob.describe` returns to the keys of an experiment."""
    if "range" in described:
        return _as_keys(described["range"]) | {"options": _as_keys(described["options"])["options"]}
    if "low" in described:
        return {"range": [described["low"], described["high"]]} | {k: described[k] for k in ("step", "log")}
    values = described.get("values") or list(map(ast.literal_eval, described["literals"]))
    return {"options": values, "ordered": described["ordered"]}


class KnobSettings(Block):
    """The settings of one knob. A plain list is short for `options`."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")  # an option may be .inf

    range: tuple[int | float, int | float] | None = None
    """The lowest and the highest value, both included. Integers step by 1, and floats are continuous."""
    step: int | float | None = None
    """The distance between a range's values."""
    log: bool | None = None
    """Search on a log scale. On by default if the upper bound is at least 1,000 times the lower."""
    options: list[Any] | None = None
    """The values to choose from. Beside a `range`, they are special values such as `-1` or `auto`."""
    ordered: bool | None = None
    """Whether the options' order matters. By default numbers, sizes and times are ordered by magnitude."""
    get: str | None = None
    """A command that prints the current value, as one line."""
    set: str | None = None
    """A command that sets the knob to `$value`. Without it, commands get the value only in `KNOB_NAME`."""
    default: bool | Any = None
    """The baseline value if there is no `get`. By default the first value that the constraints allow."""
    restart: bool = False
    """Whether changing the knob needs a restart, with the commands `stop` and `start`."""
    only_if: str | None = None
    """A condition on other knobs. Where it does not hold, this knob keeps its original value."""

    @model_validator(mode="before")
    @classmethod
    def _a_list_is_options(cls, given: Any) -> Any:
        """Accept a plain list as the options, and from Python any knob that `KnobTuner` accepts."""
        if isinstance(given, range | tuple | np.ndarray):
            given = list(given)
        if isinstance(given, Knob):
            given = _as_keys(given.describe())
        return plain({"options": given} if isinstance(given, list) else given)

    @property
    def has_default(self) -> bool:
        """Whether a default is given. `default: null` counts only if null is an option."""
        return self.default is not None or (
            "default" in self.model_fields_set and None in (self.options or ())
        )

    @model_validator(mode="after")
    def _one_domain_and_a_way_back(self) -> Self:
        if self.range is None:
            self.require_one_of("range", "options")
            self.forbid("step", "log", because="only a range takes it")
        else:
            self.forbid("ordered", because="a range is always ordered")
        for value in (*(self.options or ()), self.default):
            if value not in (math.inf, -math.inf) and not _survives_json(value):
                raise SettingError(
                    "options", f"{value!r} cannot be stored as JSON. Give a name for it, in quotes."
                )
        if self.set is None:
            self.forbid("get", because="a knob without set is only passed to the benchmark")
        elif self.get is None and not self.has_default:
            raise SettingError(
                "get", "it is missing, so the original value could not be put back. Give get or default."
            )
        elif "$value" not in self.set and VALUE_VARIABLE not in self.set:
            raise SettingError("set", "the command must hold $value, where the value goes.")
        domain = self.domain()
        if self.set is not None:
            with as_setting_error("set"):
                Control(self.get, self.set, self.restart).require_safe(domain, self.default)
        return self

    def domain(self) -> Knob:
        """Build the knob's set of values."""
        if self.range is None:
            return Options(self.options or [], ordered=self.ordered)
        numbers = Range(*self.range, self.step, log=self.log)
        return numbers.with_options(self.options) if self.options else numbers


class MetricSettings(Block):
    """The settings of one metric.

    A bound in the worse direction is a target to meet. A reading past a bound in the better direction is
    taken as impossible, and fails the trial.
    """

    goal: Goal = "minimize"
    """Which way is better. It is required if the name, pattern or unit suggests that higher is better."""
    pattern: str | None = None
    """A regular expression with one group. Its last match in the benchmark's output is the reading."""
    command: str | None = None
    """In place of `pattern`, a command that prints the reading. The benchmark's output is in `$out`."""
    weight: float = Field(1.0, ge=0)
    """The metric's weight in the score. It is 0 by default for a metric with a bound and no goal."""
    min: float | str | None = None
    """A lower bound, with the metric's unit if it has one."""
    max: float | str | None = None
    """An upper bound, such as `50ms`."""

    @property
    def target(self) -> float | None:
        """The bound to meet, in the base unit: `max` when minimising, and `min` when maximising."""
        bound = _quantity(self.max if self.goal == "minimize" else self.min)
        return None if bound is None else bound.value

    @property
    def unit(self) -> str:
        """The unit of its bounds, if they have one."""
        return next(
            (bound.unit for bound in map(_quantity, (self.min, self.max)) if bound and bound.unit), ""
        )

    def impossible(self, reading: float) -> str | None:
        """Explain why the reading is too good to be true, or return `None`."""
        minimizes = self.goal == "minimize"
        bound = _quantity(self.min if minimizes else self.max)
        if bound is None or (reading >= bound.value if minimizes else reading <= bound.value):
            return None
        side = "under its min" if minimizes else "over its max"
        return (
            f"{format_quantity(reading, bound.unit)}, {side} of {format_quantity(bound.value, bound.unit)}, "
            f"which marks a reading as impossible when the goal is to {self.goal}"
        )

    def require_goal(self, name: str, printed: str = "") -> None:
        """Raise `SettingError` if the goal was left out, and the metric looks like one to maximise.

        `printed` is the text around a reading, such as its unit.
        """
        if "goal" in self.model_fields_set or not self.weight or _COST_WORDS.search(name.lower()):
            return
        words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", f"{name} {self.pattern or ''} {printed}").lower()
        if self._has_only_a_floor or _GAIN_WORDS.search(words):
            raise SettingError(
                f"metrics.{name}",
                "it has no goal, and higher may be better here. Add goal: maximize or goal: minimize.",
            )

    @property
    def is_condition(self) -> bool:
        """Whether the metric is only a constraint: it has a bound, but no explicit goal or weight.

        `min: 0` does not count as a bound here, because it only validates the readings.
        """
        has_aim = "goal" in self.model_fields_set or ("weight" in self.model_fields_set and self.weight)
        return not has_aim and (self.max is not None or self._has_only_a_floor)

    def as_condition(self) -> Self:
        """Return a copy that acts only as a constraint, with no weight in the score."""
        return self.model_copy(update={"weight": 0.0, "goal": "maximize" if self.max is None else "minimize"})

    @property
    def _has_only_a_floor(self) -> bool:
        floor = _quantity(self.min)
        return self.max is None and floor is not None and floor.value > 0

    @field_validator("min", "max")
    @classmethod
    def _is_a_quantity(cls, bound: float | str | None) -> float | str | None:
        if bound is not None and _quantity(bound) is None:
            raise ValueError(f"{bound!r} is not a number. Write it as in 50, 50ms or 2GiB.")
        return bound

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        low, high = map(_quantity, (self.min, self.max))
        if low and high and low.value > high.value:
            raise SettingError("min", "min is above max, so no reading could meet both.")
        if could_run_output(self.command or ""):
            raise SettingError(
                "command", "the command could run $out as shell code. Pipe it into a filter instead."
            )
        return self

    @field_validator("pattern")
    @classmethod
    def _has_one_group(cls, pattern: str | None) -> str | None:
        try:
            groups = 1 if pattern is None else re.compile(pattern).groups
        except re.error as error:
            raise ValueError(f"the pattern is not a valid regular expression: {error}.") from None
        if groups != 1:
            raise ValueError(r"the pattern must have one group, around the number, as in 'seconds=(\S+)'.")
        return pattern


def _quantity(bound: float | str | None) -> Quantity | None:
    return parse_quantity(bound) if isinstance(bound, str) else None if bound is None else Quantity(bound)


class ATuneSettings(Block):
    """The paths of A-Tune's files, and the devices that their commands refer to."""

    server: OneOrMany[FilePath] = Field(default_factory=list)
    """One server file or a list. The first gives the workload's commands."""
    client: FilePath | None = None
    """The client file: the benchmark, the evaluations, and defaults for `trials` and the engine."""
    catalogue: FilePath | None = None
    """A file such as `tuning_params_all.yaml`, whose entries complete or replace knobs of the same name."""
    disk: OneOrMany[str] = Field(default_factory=list)
    """The devices to put in place of `{disk}`. With several, each gets its own knob, `NAME-DEVICE`."""
    network: OneOrMany[str] = Field(default_factory=list)
    """The devices to put in place of `{network}`, in the same way as for `disk`."""


class KnobsSettings(JobSettings):
    """The keys of `job: knobs`."""

    checkpoint_seconds: float = Field(0, ge=0)
    """The minimum time between checkpoints. At 0, a checkpoint follows every trial."""
    device: Literal["auto", "cpu", "cuda"] = "cpu"
    """The device that each independent trial reserves on the cluster."""
    trials: Count | None = None
    """All runs of the benchmark: the baseline, the search and the confirmation runs. 50 by default."""
    engine: EngineName | None = None
    """How the next trial is chosen. `bandit` by default."""
    random_starts: int | None = Field(None, ge=0, le=MAX_TRIALS)
    """Trials before the engine's model takes over. By default 10, or a quarter of `trials` if fewer."""
    knobs: dict[str, KnobSettings] = Field(default_factory=dict)
    """The knobs, by name. A plain list stands for a knob's `options`."""
    constraints: OneOrMany[str] = Field(default_factory=list)
    """Conditions that every trial meets, such as `workers * buffer <= 4096`."""
    benchmark: str | None = None
    """The command whose output holds the metrics."""
    objective: str | None = None
    """In place of `benchmark`, a `module:function` from a configuration to a number or a dict of them."""
    metrics: dict[str, MetricSettings] = Field(default_factory=dict)
    """What to measure, by name."""
    stop: str | None = None
    """A command that stops the system."""
    start: str | None = None
    """A command that starts the system, and returns once it is ready."""
    atune: ATuneSettings | None = None
    """A-Tune's files, in place of `knobs`, `benchmark` and `metrics`."""
    timeout: float | None = Field(None, gt=0, le=1e6)
    """The time limit of each command, 3,600 s by default. If set, an `objective` also gets it, in a fork."""
    read_back: bool = True
    """Check each `set` with its `get`."""
    independent: bool = False
    """Whether trials share no system, so that `workers` of them (2 by default) run at once on Ray."""
    apply: bool = False
    """Leave the best configuration applied at the end, if it beats the baseline."""
    finalists: Count | None = None
    """How many of the best trials are measured again. At 50 trials 2, or 3 if a metric has a target."""
    repeats: int | None = Field(None, ge=0)
    """How often each finalist is re-measured. By default, in 1/4 of the trials, or 1/3 with a target."""
    max_failures: Count = 10
    """The run stops after this many failed trials in a row."""
    start_from: OneOrMany[Annotated[Path, AfterValidator(_run_folder)]] = Field(default_factory=list)
    """The folder of an earlier run to learn from, or a list of them."""
    max_seconds: float | None = Field(None, gt=0, le=2e6)
    """A limit on the whole run's time."""
    cutoff: float | None = Field(None, gt=1)
    """Stop a benchmark that has run this many times as long as the best trial's."""

    def resolved(self) -> dict[str, Any]:
        """Return the settings as a file would hold them, with null options but without implicit goals."""
        resolved = super().resolved()
        for name, knob in self.knobs.items():
            resolved["knobs"][name] |= {"options": knob.options} if knob.options else {}
            resolved["knobs"][name] |= {"default": knob.default} if knob.has_default else {}
        for name, metric in self.metrics.items():
            for key in {"goal", "weight"} - metric.model_fields_set:
                del resolved["metrics"][name][key]
        return resolved

    def effective_metrics(self) -> dict[str, MetricSettings]:
        """Return the metrics. If any metric is optimised, those with only a bound become constraints."""
        metrics = self.metrics or {"value": MetricSettings()}
        if any(metric.weight and not metric.is_condition for metric in metrics.values()):
            metrics = {name: m.as_condition() if m.is_condition else m for name, m in metrics.items()}
        for name, metric in metrics.items():
            metric.require_goal(name)
        return metrics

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
                raise SettingError(f"knobs.{name}.restart", "a restart needs the commands stop and start.")
        if self.benchmark is not None and not self.metrics:
            raise SettingError(
                "metrics",
                r"it is missing; add one, such as seconds: {goal: minimize, pattern: 'seconds=(\S+)'}.",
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
            raise SettingError("metrics", "at least one metric must have a weight above 0.")
        return self
