"""Tune's schedulers, set to the rungs that trials report."""

from typing import Any

from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, TrialScheduler
from ray.tune.schedulers.hyperband import _Bracket

from manyarms.experiment.search import TuneSettings


def scheduler_for(settings: TuneSettings, trials: int) -> TrialScheduler | None:
    options = {
        "time_attr": "budget",
        "metric": "score",
        "mode": "max",
        "max_t": settings.budgets[-1],
        "reduction_factor": settings.reduction,
    }
    if settings.scheduler == "asha":
        return ASHAScheduler(grace_period=1, **options)
    if settings.scheduler == "sha":
        return _SuccessiveHalving(trials, settings.rungs, **options)
    return None


class _SuccessiveHalving(HyperBandScheduler):
    """HyperBand with a single bracket that holds every trial, which is synchronous successive halving."""

    def __init__(self, trials: int, rungs: int, **options: Any) -> None:
        super().__init__(**options)
        self._trials, self._rungs = trials, rungs

    def _create_bracket(self, s: int) -> _Bracket:
        return _Bracket(self._time_attr, self._trials, 1, self._max_t_attr, self._eta, self._rungs)

    def _process_bracket(self, tune_controller: Any, bracket: _Bracket) -> str:
        if len(bracket._all_trials) < self._trials:  # Tune adds trials a few at a time
            return TrialScheduler.PAUSE
        try:
            return super()._process_bracket(tune_controller, bracket)
        finally:
            bracket.is_being_processed = False  # left set, it would wait for ever on a trial that is lost
