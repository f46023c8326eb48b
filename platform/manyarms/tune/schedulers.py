"""Successive halving as a Tune scheduler. Tune's own cannot keep a configuration's seeds together."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import BasicVariantGenerator

from manyarms.core.search import TuneSettings
from manyarms.tune.leaderboard import WORST_SCORE, Outcome, row_at, trial_folder
from manyarms.tune.plan import GridPlan, milestones


def seed_groups(plan: GridPlan) -> list[list[int]]:
    """Return the indices of the trials that are judged together. Unless `seed` is a grid, each is alone."""
    if plan.trials[0].point.ranges.get("seed", ("",))[0] != "grid_search":
        return [[index] for index in range(len(plan.trials))]
    groups = defaultdict(list)
    for index, trial in enumerate(plan.trials):
        groups[json.dumps(trial.point.varied | {"seed": None}, default=str)].append(index)
    return list(groups.values())


class GroupHalving:
    """Decides at each rung whether a group goes on, by the mean score of all its seeds.

    `asha` decides once the group's own seeds have arrived, against the groups that came before. `sha` waits
    for every group that is still in the running.

    Args:
        tune: The scheduler, its rungs and its reduction.
        groups: The indices of each group's trials.
    """

    def __init__(self, tune: TuneSettings, groups: Sequence[Sequence[int]]) -> None:
        self._tune = tune
        self._groups = groups
        self._group_of = {index: group for group, members in enumerate(groups) for index in members}
        self._rungs = tune.levels[:-1]
        self._scores: dict[int, dict[int, float]] = {level: {} for level in self._rungs}
        self._means: dict[int, dict[int, float]] = {level: {} for level in self._rungs}
        self._kept: dict[int, dict[int, bool]] = {level: {} for level in self._rungs}

    def goes_on(self, index: int, level: int) -> bool | None:
        """Tell whether that trial passes the rung, or return `None` while that is undecided."""
        return self._kept[level].get(self._group_of[index]) if level in self._kept else True

    def report(self, index: int, level: int, score: float) -> None:
        """Take a trial's score at a rung, with higher as better. Only its first counts."""
        if level not in self._scores or index in self._scores[level]:
            return
        scores = self._scores[level]
        scores[index] = score
        group = self._group_of[index]
        members = self._groups[group]
        stopped = any(self._kept[rung].get(group) is False for rung in self._rungs if rung < level)
        if not stopped and all(member in scores for member in members):
            mean = sum(scores[member] / len(members) for member in members)
            if self._tune.scheduler == "asha":
                earlier = list(self._means[level].values())
                cutoff = np.quantile(earlier, 1 - 1 / self._tune.reduction) if earlier else -math.inf
                self._kept[level].setdefault(group, bool(mean >= cutoff))
            self._means[level][group] = mean
            if self._tune.scheduler == "sha":
                self._halve()

    def retire(self, index: int) -> None:
        """Note that a trial has ended, and give it the worst score at every rung that it missed."""
        for level in self._rungs:
            self.report(index, level, WORST_SCORE)

    def recall(self, plan: GridPlan, grid: Path) -> None:
        """Reload the decisions from the trials' folders, since a resumed grid runs in another order."""
        unit = plan.job_type.unit
        for index, trial in enumerate(plan.trials):
            if not trial_folder(grid, trial).metrics.exists():
                continue
            outcome = Outcome.read(grid, **trial.listing)
            group = self._group_of[index]
            for level, amount in zip(self._rungs, milestones(plan.tune, trial.total), strict=False):
                if (row := row_at(outcome.rows, unit, amount)) and row is not outcome.rows[-1]:
                    self._kept[level][group] = True
            if outcome.status == "stopped":
                self._kept[self._rungs[outcome.comparisons_passed]].setdefault(group, False)

    def _halve(self) -> None:
        running: Iterable[int] = range(len(self._groups))
        for level in self._rungs:
            means = self._means[level]
            if not all(group in means for group in running):
                return
            # Decisions from before a resume stand, and they break ties.
            kept = self._kept[level]
            order = {group: (means[group], kept.get(group, 0.5), -group) for group in running}
            ranked = sorted(order, key=order.__getitem__, reverse=True)
            for place, group in enumerate(ranked):
                kept.setdefault(group, place < math.ceil(len(ranked) / self._tune.reduction))
            running = [group for group in ranked if kept[group]]


class PatientSearch(BasicVariantGenerator):
    """A search that lasts until all its trials have ended.

    Tune ends idle actors once its search has no new trial, even if paused trials are about to continue.
    """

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


class HalvingScheduler(FIFOScheduler):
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
        tune_controller.search_alg.on_trial_complete(trial.trial_id)  # or it counts against the concurrency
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
                statuses = (each.status for each in tune_controller.get_trials())
                if sum(status in (Trial.PENDING, Trial.RUNNING) for status in statuses) >= self._concurrency:
                    break
                del self._waiting[trial]
                return trial
        return None  # Tune starts pending trials by itself
