"""Halving over configurations, each of which is a group of trials that differ only in seed."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from manyarms.core.search import TuneSettings
from manyarms.tune.budgets import milestones
from manyarms.tune.outcomes import WORST_SCORE, Outcome, row_at, trial_folder
from manyarms.tune.plan import GridPlan


def seed_groups(plan: GridPlan) -> list[list[int]]:
    """The indices of each configuration's trials. Empty unless `seed` is a grid of several values."""
    if plan.trials[0].point.ranges.get("seed", ("",))[0] != "grid_search":
        return []
    groups = defaultdict(list)
    for index, trial in enumerate(plan.trials):
        groups[json.dumps(trial.point.varied | {"seed": None}, default=str)].append(index)
    return list(groups.values()) if len(groups) < len(plan.trials) else []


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
        """Whether that trial passes the rung, or `None` while it is undecided."""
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
        """A trial has ended, so that its group must not wait for it. At a rung that it missed it is worst."""
        for level in self._rungs:
            self.report(index, level, WORST_SCORE)

    def recall(self, plan: GridPlan, grid: Path) -> None:
        """Keep to the decisions that the trials' folders show, since a resumed grid has a new order."""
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
            ranked = sorted(sorted(running), key=means.__getitem__, reverse=True)
            for place, group in enumerate(ranked):
                self._kept[level].setdefault(group, place < math.ceil(len(ranked) / self._tune.reduction))
            running = [group for group in ranked if self._kept[level][group]]
