"""Tune's schedulers, set to the rungs that trials report."""

from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, HyperBandScheduler, TrialScheduler
from ray.tune.search import BasicVariantGenerator

from manyarms.core.search import TuneSettings
from manyarms.distributed.ray_internals import SingleBracket
from manyarms.tune.seed_groups import GroupHalving


def scheduler_for(settings: TuneSettings, trials: int, halving: GroupHalving | None) -> TrialScheduler | None:
    """`halving` decides for a grid whose trials are compared in groups."""
    if halving is not None:
        return _GroupScheduler(halving, settings.concurrency or trials)
    options = {
        "time_attr": "level",
        "metric": "score",
        "mode": "max",
        "max_t": settings.levels[-1],
        "reduction_factor": settings.reduction,
    }
    if settings.scheduler == "asha":
        return ASHAScheduler(grace_period=1, **options)
    if settings.scheduler == "sha":
        return _SuccessiveHalving(trials, settings.rungs, settings.concurrency or trials, **options)
    return None


class PatientSearch(BasicVariantGenerator):
    """Tune ends idle actors once its search has no new trial to give, though paused ones may be about to go
    on. This search lasts as long as its trials."""

    def __init__(self, concurrency: int | None, complete: Callable[[dict[str, Any]], bool]) -> None:
        """`complete` may add to a trial's config before it is queued, or give false to end the search."""
        super().__init__(max_concurrent=concurrency or 0)
        self._complete = complete
        self._given: list[Trial] = []

    def next_trial(self) -> Trial | None:
        trial = None if super().is_finished() else super().next_trial()
        if trial and not self._complete(trial.config):
            self.set_finished()
            return None
        self._given += [trial] if trial else []
        return trial

    def is_finished(self) -> bool:
        return super().is_finished() and all(trial.is_finished() for trial in reversed(self._given))

    def get_state(self) -> bool:
        return False  # Tune's way of saying that there is nothing to save


class _SuccessiveHalving(SingleBracket, HyperBandScheduler):
    """Synchronous successive halving, with at most `concurrency` trials running."""

    def __init__(self, trials: int, rungs: int, concurrency: int, **options: Any) -> None:
        super().__init__(**options)
        self.trials = trials
        self.rungs = rungs
        self._concurrency = concurrency

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        action = super().on_trial_result(tune_controller, trial, result)
        if action == TrialScheduler.PAUSE:
            # Tune counts a paused trial against its limit, and would never start those that it waits for.
            tune_controller.search_alg.on_trial_complete(trial.trial_id)
        return action

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trial = super().choose_trial_to_run(tune_controller)
        is_full = _busy(tune_controller) >= self._concurrency
        return None if trial and trial.status == Trial.PAUSED and is_full else trial


class _GroupScheduler(FIFOScheduler):
    """Pauses a trial at a rung until its group is decided on.

    A paused trial is then always started again. It repeats its report at once, and is told the decision.
    """

    def __init__(self, halving: GroupHalving, concurrency: int) -> None:
        super().__init__()
        self._halving = halving
        self._concurrency = concurrency
        self._waiting: dict[Trial, int] = {}
        """The rung at which each paused trial stands."""

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        self._halving.report(trial.config["index"], result["level"], result["score"])
        goes_on = self._halving.goes_on(trial.config["index"], result["level"])
        if goes_on is not None:
            return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP
        self._waiting[trial] = result["level"]
        tune_controller.search_alg.on_trial_complete(trial.trial_id)  # so that it takes no place
        return TrialScheduler.PAUSE

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        self._halving.retire(trial.config["index"])

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        if trial.status == Trial.PENDING or not trial.should_recover():  # otherwise Tune starts it again
            self._halving.retire(trial.config["index"])

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        for trial, level in self._waiting.items():
            decided = self._halving.goes_on(trial.config["index"], level) is not None
            if decided and trial.status == Trial.PAUSED:
                if _busy(tune_controller) >= self._concurrency:
                    break
                del self._waiting[trial]
                return trial
        return None  # Tune starts pending trials by itself


def _busy(tune_controller: Any) -> int:
    return sum(trial.status in (Trial.PENDING, Trial.RUNNING) for trial in tune_controller.get_trials())
