"""The knobs job."""

import logging
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from manyarms.core.bundle import local_path
from manyarms.core.files import write_atomically
from manyarms.core.job import Metrics, Result, Reversible, Tunable
from manyarms.distributed.actors import run_tasks, user_code
from manyarms.errors import InputError, RunError, SettingError, as_setting_error
from manyarms.knobs.atune import from_atune
from manyarms.knobs.harness import Harness
from manyarms.knobs.measuring import CutShort, Measurement, Meter, UnitChecker, variables_for
from manyarms.knobs.quantities import same_unit
from manyarms.knobs.report import REPORTER, format_readings
from manyarms.knobs.scoring import BASELINE, Scoring, Trial, read_trials
from manyarms.knobs.settings import KnobsSettings
from manyarms.knobs.shell import DiskFull, Shell, TrialFailed
from manyarms.knobs.study import Budget, Study
from manyarms.knobs.system import System
from manyarms.knobs.verdict import conclude
from manyarms_models.knobs import KnobTuner, SpaceExhausted
from manyarms_models.state import State

logger = logging.getLogger(__name__)

_DEFAULT_TIMEOUT = 3600.0
_DEFAULT_WORKERS = 2


class KnobsJob(Tunable[KnobsSettings], Reversible):
    """Tunes a system: measures the baseline, searches, re-measures the best trials, and restores it."""

    settings_type = KnobsSettings
    unit = "trial"
    objectives: ClassVar = {"improvement": "max"}
    reporter = REPORTER

    def __init__(self, settings: KnobsSettings) -> None:
        harness = from_atune(settings.atune) if settings.atune else Harness.of(settings)
        harness.constraints += settings.constraints
        super().__init__(_with_defaults(settings, harness))
        self.total = settings.trials or harness.trials
        self._harness = harness
        self._scoring = Scoring(harness.metrics)
        self._budget = Budget(self.total, self.settings, has_targets=bool(self._scoring.targets))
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
        self._earlier: list[Trial] = []
        self._earlier_units: dict[Path, dict[str, str]] = {}
        # One earlier run may have started from another, so skip duplicates.
        for folder in settings.start_from:
            known = {repr((trial.config, trial.readings)) for trial in self._earlier}
            self._earlier += [t for t in self._trials_in(folder) if repr((t.config, t.readings)) not in known]
        knobs = {name: knob.describe() for name, knob in harness.knobs.items()}
        self.fingerprint = repr((knobs, harness.controls))
        self.description = f"{len(harness.knobs):,} knob(s); to {self._scoring.goal} {self._scoring.name}"
        self._system: System | None = None
        self._study: Study | None = None

    @property
    def finished(self) -> bool:
        return self._study is not None and self._study.finished

    def check_objective(self, metric: str, by: float) -> None:
        if self._harness.controls:
            raise SettingError(
                "tune", "a grid's trials would all set knobs on one system. Run them one by one."
            )

    def start(self, state: State | None) -> None:
        if self._harness.lacks:
            raise InputError("\n".join(self._harness.lacks))
        state = state or {}
        earlier, logged = read_trials(self.folder)[:2] if state else (self._earlier, [])
        self._study = Study(self._new_tuner(self.settings.engine), self._scoring, self._budget, earlier)
        self._units = UnitChecker(self._harness.metrics, state.get("units"))
        if state:
            self._study.restore(state, logged)
            self._budget.set_state(state["timing"])
        self.done = len(self._study.trials)
        self._conclusion: Result | None = None
        self._failures_in_a_row = 0
        self._probed = False
        if self._harness.controls:
            self._system = System.recorded(self.folder) if state else self._record_system()
        self._baseline = self._study.trials[0].config if self.done else self._harness.baseline(self._system)

    def step(self) -> Metrics:
        """Measure the next configuration, or one configuration per worker if trials are independent."""
        study = self._study
        assert study is not None
        probe = not self._probed and 2 * self._failures_in_a_row >= self.settings.max_failures
        trials = study.next_trials(self._baseline, max(1, self.settings.workers), probe=probe)
        began = time.monotonic()
        outcomes = self._measure_on_ray(trials) if self.settings.workers else list(map(self._measure, trials))
        seconds = (time.monotonic() - began) / max(1, len(trials))
        done = [self._record(study, *pair, seconds) for pair in zip(trials, outcomes, strict=True)]
        self.done = len(study.trials)

        best = study.best or study.trials[0]
        baseline = study.trials[0].value or 0.0
        gain = max(0.0, self._scoring.sign * ((best.value or 0.0) - baseline))
        label = "nearest" if self._scoring.shortfall(best.readings or {}) else "best"
        self.status = f"{label} so far: {format_readings(best.readings or {}, self._units.units)}"
        row = {"trial": self.done, "improvement": self._scoring.relative(gain, baseline), **self._measured()}
        row["trials"] = [trial.to_json() for trial in done]
        if self.done == BASELINE and study.earlier:
            row["earlier_trials"] = [trial.to_json() for trial in study.earlier]
        return row | (self._concluded(study) if self.finished else {})

    def get_state(self) -> State | None:
        if self._study is None or not self._study.trials:
            return None
        return self._study.get_state() | {
            "units": self._units.get_state(),
            "timing": self._budget.get_state(),
        }

    def result(self) -> Result:
        """Restore the system or apply the winner, and then return the result."""
        study = self._study
        assert study is not None
        conclusion = self._concluded(study)
        unconfirmed = (
            self.settings.repeats == 0 and conclusion["best_config"] != conclusion["baseline_config"]
        )
        applies = self.settings.apply and (conclusion["improved"] or unconfirmed) and self._system is not None
        if self._system is not None and applies:
            best = study.runs[conclusion["finalists"][0]["trial"]][0].config
            try:
                self._system.apply(self._harness.settings_for(best), variables_for(best, self.done + 1))
            except TrialFailed as failure:
                raise RunError(
                    f"The winner could not be applied: {failure.reason}.\n{failure.output}"
                ) from None
            self._system.release()
            self._system = None
        self.close()
        return {
            "data": self.description,
            **self._measured(),
            "trial_count": len(study.trials),
            "failed_trials": sum(trial.error is not None for trial in study.trials),
            "slow_trials": sum(trial.slow for trial in study.trials),
            "earlier_trial_count": len(study.earlier),
            "earlier_failed_trials": sum(trial.readings is None for trial in study.earlier),
            **conclusion,
            "warnings": self._units.warnings,
            "system": "tuned" if applies else "restored" if self._harness.controls else "untouched",
        }

    def artifacts(self) -> dict[str, Any]:
        assert self._study is not None
        return {"tuner.safetensors": self._study.tuner}

    def close(self) -> None:
        system = self._system
        self._system = None
        if system is not None:
            system.restore()

    @staticmethod
    def undo(folder: Path) -> dict[str, str]:
        return System.recorded(folder).restore()

    def _new_tuner(self, engine: Any) -> KnobTuner:
        return KnobTuner(
            self._harness.knobs,
            goal=self._scoring.goal,
            engine=engine,
            constraints=self._harness.constraints,
            only_if=self._harness.only_if,
            random_starts=self.settings.random_starts or 0,
            seed=self.settings.seed,
        )

    def _trials_in(self, folder: Path) -> list[Trial]:
        try:
            earlier, own, self._earlier_units[folder] = read_trials(folder)
        except (InputError, OSError) as error:
            raise SettingError("start_from", str(error)) from None
        if own[0].config.keys().isdisjoint(self._harness.knobs):
            raise SettingError("start_from", f"{folder} tuned none of these knobs.")
        if missing := self._scoring.weighted.keys() - (own[0].readings or {}).keys():
            raise SettingError("start_from", f"{folder} did not measure {', '.join(sorted(missing))}.")
        # A repeat that was cut short only ran out of time, so it is no evidence of a slow configuration.
        return [trial for trial in (*earlier, *own) if not trial.slow or trial.phase == "search"]

    def _record_system(self) -> System:
        harness = self._harness
        options = {"stop": harness.stop, "start": harness.start, "read_back": self.settings.read_back}
        may_be_empty = [name for name, knob in harness.knobs.items() if knob.code("") is not None]
        return System.record(
            self.folder, harness.controls, harness.defaults, self._shell, options, may_be_empty
        )

    def _measure(self, trial: Trial) -> Measurement | TrialFailed:
        system = self._system
        try:
            if system is not None:
                settings = system.originals if trial.is_baseline else self._harness.settings_for(trial.config)
                system.apply(settings, variables_for(trial.config, trial.number))
            return self._meter.measure(trial.config, trial.number, self._budget.time_limit(trial.phase))
        except TrialFailed as failure:
            if system is not None and trial.phase != "baseline":
                system.may_be_down()
            return failure

    def _measure_on_ray(self, trials: list[Trial]) -> list[Measurement | TrialFailed]:
        calls = [
            partial(
                self._meter.measure_in_task, user_code(), t.config, t.number, self._budget.time_limit(t.phase)
            )
            for t in trials
        ]
        outcomes: list[Measurement | TrialFailed] = []
        for outcome in run_tasks(calls, self.settings.worker_resources(self.settings.workers)):
            if isinstance(outcome, SettingError):
                raise outcome
            outcomes.append(TrialFailed("its process died") if outcome is None else outcome)
        return outcomes

    def _record(
        self, study: Study, trial: Trial, outcome: Measurement | TrialFailed, seconds: float
    ) -> Trial:
        if isinstance(outcome, Measurement):
            try:
                outcome = self._units.comparable(outcome)
            except TrialFailed as failure:
                outcome = failure
        if isinstance(outcome, Measurement) and trial.number == BASELINE:
            self._require_earlier_units(outcome)
        if isinstance(outcome, Measurement):
            self._probed = trial.phase == "probe"
            self._failures_in_a_row *= self._probed  # a successful baseline probe does not reset the count
            trial = study.record(replace(trial, readings=outcome.readings))
        elif isinstance(outcome, CutShort) and trial.number != BASELINE:
            trial = study.record(replace(trial, slow=True))
        else:
            self._count_failure(study, trial, outcome)
            trial = study.record(replace(trial, error=outcome.reason))
        benchmark = outcome.seconds if isinstance(outcome, Measurement) else None
        is_best = None if study.best and study.best.number < 0 else trial is study.best
        self._budget.count_trial(seconds, benchmark, is_baseline=trial.is_baseline, is_best=is_best)
        ending = trial.readings or trial.error or "cut short"
        logger.info("Trial %d (%s) of %s: %s", trial.number, trial.phase, trial.config, ending)
        return trial

    def _require_earlier_units(self, baseline: Measurement) -> None:
        for folder, units in self._earlier_units.items():
            for name, quantity in baseline.quantities.items():
                if quantity.value and not same_unit(units.get(name, quantity.unit), quantity.unit):
                    then, now = (unit or "no unit" for unit in (units[name], quantity.unit))
                    raise SettingError("start_from", f"{name} had {then} in {folder}, and has {now} now.")

    def _count_failure(self, study: Study, trial: Trial, failure: TrialFailed) -> None:
        """Save a failed trial's output to a log, and raise `RunError` if the run cannot continue."""
        if isinstance(failure, DiskFull):
            raise RunError(f"In trial {trial.number}, {failure.reason}. Make room, or set TMPDIR.")
        if isinstance(failure, CutShort):
            raise SettingError("max_seconds", "it is too short for even one run of the baseline. Raise it.")
        log = self.folder / "failures" / f"{trial.number:04d}.log"
        log.parent.mkdir(exist_ok=True)
        write_atomically(
            log, f"{trial.config}\n{failure.reason}\n\n{failure.output}".encode(errors="replace")
        )
        self._failures_in_a_row += 1
        if study.depends_on(trial) or self._failures_in_a_row >= self.settings.max_failures:
            what = (
                "the baseline fails"
                if trial.is_baseline
                else f"{self._failures_in_a_row} trials in a row failed"
            )
            ending = failure.output.strip()[-1000:]
            raise RunError(
                f"The run cannot go on: {what}. In trial {trial.number}, {failure.reason}; "
                f"see {log}\n{ending}".strip()
            )

    def _measured(self) -> dict[str, Any]:
        """Describe the metrics and the goal, for a row of `metrics.jsonl` or for the result."""
        units = self._units.units
        metrics = [
            {"name": name, "goal": m.goal, "weight": m.weight, "unit": units[name], "target": m.target}
            for name, m in self._harness.metrics.items()
        ]
        return {"figure": self._scoring.name, "goal": self._scoring.goal, "metrics": metrics}

    def _concluded(self, study: Study) -> Result:
        self._conclusion = self._conclusion or conclude(study)
        return self._conclusion


def _with_defaults(settings: KnobsSettings, harness: Harness) -> KnobsSettings:
    trials = settings.trials or harness.trials
    defaults: dict[str, Any] = {"trials": trials, "engine": settings.engine or harness.engine}
    if settings.random_starts is None:
        defaults["random_starts"] = min(harness.random_starts, trials // 4)
    if "workers" not in settings.model_fields_set:
        defaults["workers"] = _DEFAULT_WORKERS * settings.independent
    return settings.model_copy(update=defaults)
