"""The knobs job."""

import warnings
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from manyarms.errors import InputError, RunError, SettingError, as_setting_error
from manyarms.experiment.bundle import local_path
from manyarms.experiment.job import Metrics, Result, Reversible, Tunable
from manyarms.jobs.knobs.atune.harness import from_atune
from manyarms.jobs.knobs.campaign import Campaign, Trial, final_sizes
from manyarms.jobs.knobs.control import Control, Setting, as_text
from manyarms.jobs.knobs.harness import Harness
from manyarms.jobs.knobs.measuring import Meter, Readings, variables_for
from manyarms.jobs.knobs.report import REPORTER
from manyarms.jobs.knobs.scoring import Gain, Scoring
from manyarms.jobs.knobs.settings import KnobsSettings
from manyarms.jobs.knobs.shell import Shell, TrialFailed
from manyarms.jobs.knobs.system import System
from manyarms.runs.files import write_atomically
from manyarms.runtime.actors import user_code
from manyarms.runtime.tasks import run_tasks
from manyarms_models.knobs import Knob, KnobTuner, Options, SpaceExhausted, magnitude
from manyarms_models.state import State

_DEFAULT_TIMEOUT = 3600.0
_DEFAULT_WORKERS = 2


class KnobsJob(Tunable[KnobsSettings], Reversible):
    settings_type = KnobsSettings
    unit = "trial"
    objectives: ClassVar = {"improvement": "max"}
    reporter = REPORTER

    def __init__(self, settings: KnobsSettings) -> None:
        harness = self._harness = from_atune(settings.atune) if settings.atune else Harness.of(settings)
        self.total = settings.trials or harness.trials
        self._sizes = final_sizes(self.total, settings.finalists, settings.repeats)
        starts = (
            min(harness.random_starts, self.total // 4)
            if settings.random_starts is None
            else settings.random_starts
        )
        workers = (
            settings.workers
            if "workers" in settings.model_fields_set
            else _DEFAULT_WORKERS * settings.independent
        )
        resolved = {
            "trials": self.total,
            "engine": settings.engine or harness.engine,
            "random_starts": starts,
            "workers": workers,
        }
        super().__init__(settings.model_copy(update=resolved))
        self._scoring = Scoring(harness.metrics)
        self._shell = Shell(local_path(settings.folder), settings.timeout or _DEFAULT_TIMEOUT)
        self._meter = Meter(
            harness.metrics, self._shell, harness.benchmark, harness.objective, settings.timeout
        )
        for lack in harness.lacks:
            warnings.warn(f"{lack} A run needs it.", stacklevel=1)
        if harness.knobs:
            with as_setting_error("constraints"):
                try:
                    self._new_tuner("random").ask()
                except SpaceExhausted:
                    raise ValueError("no configuration was found that meets them all.") from None
        self.fingerprint = repr(
            ({name: knob.describe() for name, knob in harness.knobs.items()}, harness.controls)
        )
        self.description = f"{len(harness.knobs):,} knob(s); to {self._scoring.goal} {self._scoring.name}"
        self._system: System | None = None
        self._campaign: Campaign | None = None

    @property
    def finished(self) -> bool:
        return self._campaign is not None and self._campaign.finished

    def check_objective(self, metric: str, by: float) -> None:
        if self._harness.controls:
            raise SettingError(
                "tune", "a grid's trials would all set knobs on one system. Run them one by one."
            )

    def start(self, state: State | None) -> None:
        harness = self._harness
        settings = self.settings
        if harness.lacks:
            raise InputError("\n".join(harness.lacks))
        self._campaign = Campaign(
            self._new_tuner(str(settings.engine)), self._scoring, self.total, self._sizes, state
        )
        self.done = len(self._campaign.trials)
        self._failures_in_a_row = 0
        self._probed = False
        self._baseline = dict(harness.defaults)
        if harness.controls:
            options = {"stop": harness.stop, "start": harness.start, "read_back": settings.read_back}
            blank = [name for name, knob in harness.knobs.items() if knob.code("") is not None]
            self._system = (
                System.recorded(self.folder)
                if state
                else System.record(
                    self.folder, harness.controls, harness.defaults, self._shell, options, blank
                )
            )
            for name, original in self._system.originals.items():
                value = _typed(harness.knobs[name], harness.controls[name], original.value)
                self._baseline[name] = original.value if value is None else value
                if value is None and magnitude(original.value) is None:
                    self._system.check_restorable(name)
        self._baseline = {name: self._baseline[name] for name in harness.knobs}

    def step(self) -> Metrics:
        """Measure the next configuration, or with independent trials one for each worker."""
        assert self._campaign is not None
        probe = not self._probed and 2 * self._failures_in_a_row >= self.settings.max_failures
        trials = self._campaign.next_trials(self._baseline, max(1, self.settings.workers), probe=probe)
        outcomes = self._measure_on_ray(trials) if self.settings.workers else map(self._measure, trials)
        done = [self._record(trial, outcome) for trial, outcome in zip(trials, outcomes, strict=True)]
        self.done = len(self._campaign.trials)
        leader = next(iter(self._campaign.leaders()), self._campaign.trials[0])
        gain = self._scoring.sign * ((leader.value or 0.0) - (self._campaign.trials[0].value or 0.0))
        row: Metrics = {
            "trial": self.done,
            "improvement": self._relative(max(0.0, gain), self._campaign.trials[0].value or 0.0),
        }
        row |= {"figure": self._scoring.name, "goal": self._scoring.goal, "trials": list(map(asdict, done))}
        return row | (self._conclusion() if self.finished else {})

    def get_state(self) -> State | None:
        return None if self._campaign is None else self._campaign.get_state()

    def result(self) -> Result:
        """It also leaves the system as it is to stay, so that a result vouches for that."""
        assert self._campaign is not None
        conclusion = self._conclusion()
        trials = self._campaign.trials
        applies = self.settings.apply and conclusion["improved"] and self._system is not None
        if self._system is not None and applies:
            try:
                best = conclusion["best_config"]
                self._system.apply(self._harness.settings_for(best), variables_for(best, len(trials) + 1))
            except TrialFailed as failure:
                raise RunError(
                    f"The winner could not be applied: {failure.reason}.\n{failure.output}"
                ) from None
            self._system = None
        self.close()
        return {
            "data": self.description,
            "figure": self._scoring.name,
            "goal": self._scoring.goal,
            "trial_count": len(trials),
            "failed_trials": sum(trial.error is not None for trial in trials),
            **conclusion,
            "system": "tuned" if applies else "restored" if self._harness.controls else "untouched",
        }

    def artifacts(self) -> dict[str, Any]:
        assert self._campaign is not None
        return {"tuner.safetensors": self._campaign.tuner}

    def close(self) -> None:
        system = self._system
        self._system = None
        if system is not None:
            system.restore()

    @staticmethod
    def undo(folder: Path) -> dict[str, str]:
        return System.recorded(folder).restore()

    def _new_tuner(self, engine: Any) -> KnobTuner:
        harness = self._harness
        settings = self.settings
        rules: dict[str, Any] = {
            "constraints": harness.constraints + settings.constraints,
            "only_if": harness.only_if,
        }
        return KnobTuner(
            harness.knobs,
            goal=self._scoring.goal,
            engine=engine,
            random_starts=settings.random_starts or 0,
            seed=settings.seed,
            **rules,
        )

    def _measure(self, trial: Trial) -> Readings | TrialFailed:
        try:
            if self._system is not None:
                settings = (
                    self._system.originals if trial.is_baseline else self._harness.settings_for(trial.config)
                )
                self._system.apply(settings, variables_for(trial.config, trial.number))
            return self._meter.measure(trial.config, trial.number)
        except TrialFailed as failure:
            if self._system is not None and trial.phase != "baseline":
                self._system.may_be_down()
            return failure

    def _measure_on_ray(self, trials: list[Trial]) -> list[Readings | TrialFailed]:
        calls = [
            partial(self._meter.measure_elsewhere, user_code(), trial.config, trial.number)
            for trial in trials
        ]
        outcomes = run_tasks(calls, self.settings.worker_resources(self.settings.workers))
        return [TrialFailed("its process died") if outcome is None else outcome for outcome in outcomes]

    def _record(self, trial: Trial, outcome: Readings | TrialFailed) -> Trial:
        assert self._campaign is not None
        if not isinstance(outcome, TrialFailed):
            self._probed = trial.phase == "probe"
            self._failures_in_a_row *= self._probed  # a working baseline does not excuse the failures
            return self._campaign.record(trial, outcome, None)
        log = self.folder / "failures" / f"{trial.number:04d}.log"
        log.parent.mkdir(exist_ok=True)
        write_atomically(
            log, f"{trial.config}\n{outcome.reason}\n\n{outcome.output}".encode(errors="replace")
        )
        self._failures_in_a_row += 1
        if self._campaign.depends_on(trial) or self._failures_in_a_row >= self.settings.max_failures:
            what = (
                "the baseline fails"
                if trial.is_baseline
                else f"{self._failures_in_a_row} trials in a row failed"
            )
            ending = outcome.output.strip()[-1000:]
            raise RunError(
                f"The harness is broken: {what}. In trial {trial.number}, {outcome.reason}; "
                f"see {log}\n{ending}".strip()
            )
        return self._campaign.record(trial, None, outcome.reason)

    def _conclusion(self) -> Metrics:
        assert self._campaign is not None
        baseline, *finalists = self._campaign.standings()
        gain = finalists[0]["gain"] if finalists else asdict(Gain(0.0))
        improved = (gain["value"] if gain["low"] is None else gain["low"]) > 0
        best = finalists[0] if improved else baseline
        shares = self._campaign.shares(finalists[0]) if finalists else None
        low, high = shares or (self._relative(gain[end], baseline["value"]) for end in ("low", "high"))
        return {
            "improved": improved,
            "improvement": self._relative(gain["value"], baseline["value"]) if improved else 0.0,
            "improvement_low": low,
            "improvement_high": high,
            "best_config": best["config"],
            "best_value": best["value"],
            "best_readings": best["readings"],
            "baseline_config": baseline["config"],
            "baseline_value": baseline["value"],
            "baseline_readings": baseline["readings"],
            "finalists": finalists,
            "importance": self._campaign.tuner.importance(),
        }

    def _relative(self, gain: float | None, baseline: float) -> float | None:
        unit = 100 if self._scoring.combined else abs(baseline)
        return gain / unit if unit and gain is not None else None


def _typed(knob: Knob, control: Control, reading: str) -> Any:
    """The knob's value that `get` printed, or `None` if it has no such value."""
    if isinstance(knob, Options):
        same = (value for value in knob.values if as_text(value) == reading)
        alike = (value for value in knob.values if control.shows(reading, Setting(as_text(value))))
        return next(chain(same, alike), None)
    code = knob.code(magnitude(reading.removesuffix(control.unit)))
    return None if code is None else knob.value(code)
