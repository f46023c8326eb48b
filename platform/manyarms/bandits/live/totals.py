"""A store's running counts and its lift over the baseline, which cost the same however long the log is."""

import json
import math
import sqlite3
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Self

from manyarms.bandits.live.queries import LoggedReward, read_settings
from manyarms_models.bandits.arms import Arm

_MIN_EVENTS_FOR_INTERVAL = 30
_QUANTILE = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Lift:
    """What the bandit earns beyond the caller's own order, since `baseline_share` was last changed.

    An event is one call of `rank` or `decide`, with all its slots. A reward that has yet to come counts as 0
    on both sides.

    Attributes:
        value: The bandit's mean reward for an event, less the baseline's.
        low: The lower end of its 95% interval. It is `None` until both sides have 30 events.
        high: The upper end.
        relative: `value` as a share of the baseline's mean, or `None` if that is 0.
        bandit: The bandit's mean.
        baseline: The baseline's mean.
        bandit_events: How many events the bandit has had.
        baseline_events: How many the baseline has had.
    """

    value: float
    low: float | None
    high: float | None
    relative: float | None
    bandit: float
    baseline: float
    bandit_events: int
    baseline_events: int


@dataclass(frozen=True)
class Status:
    """The counts of a store since it was made. Each slot of a ranking is a decision.

    Attributes:
        arms: The arms on offer now. A bandit over items has none.
        decisions: All that were made.
        rewarded: Those that got a reward within their window.
        defaulted: Those that took the default reward.
        waiting: Those that have neither yet.
        skipped: Rewards that were logged but not learnt, because their arm had been removed, or the bandit
            had been switched for one that cannot read their context.
        deferred: Decisions that were deferred and not activated. They do not wait.
        lift: The gain over the baseline, once both have had traffic.
    """

    arms: tuple[Arm, ...]
    decisions: int
    rewarded: int
    defaulted: int
    waiting: int
    skipped: int = field(default=0, compare=False)
    deferred: int = 0
    lift: Lift | None = None


@dataclass
class Totals:
    """They are saved with each snapshot, and brought up to date from the rows after it.

    Each list has the bandit's figure and then the baseline's, for the events from the id `compared_from` on.
    """

    last_id: int = 0
    decisions: int = 0
    rewards: int = 0
    defaulted: int = 0
    skipped: int = 0
    deferred: int = 0
    compared_from: int = 0
    events: list[int] = field(default_factory=lambda: [0, 0])
    deferred_events: list[int] = field(default_factory=lambda: [0, 0])
    sums: list[float] = field(default_factory=lambda: [0.0, 0.0])
    squares: list[float] = field(default_factory=lambda: [0.0, 0.0])

    @classmethod
    def read(cls, db: sqlite3.Connection) -> Self:
        """With every decision, and the rewards up to the snapshot."""
        if saved := read_settings(db).get("totals"):
            totals = cls(**json.loads(saved))
        else:  # version 1 kept none
            totals = cls()
            totals.rewards, totals.defaulted = db.execute(
                "SELECT count(*), coalesce(sum(defaulted), 0) FROM rewards "
                "WHERE sequence <= (SELECT sequence FROM snapshot)"
            ).fetchone()
        for baseline, rows, events, last in db.execute(
            "SELECT baseline, count(*), sum(slot = 0), max(id) FROM decisions WHERE id > ? GROUP BY baseline",
            (totals.last_id,),
        ).fetchall():
            totals.decisions += rows
            totals.events[baseline] += events
            totals.last_id = max(totals.last_id, last)
        totals.count_deferred(db)
        return totals

    def count_deferred(self, db: sqlite3.Connection) -> None:
        self.deferred = 0
        self.deferred_events = [0, 0]
        for baseline, rows, events in db.execute(
            "SELECT baseline, count(*), sum(slot = 0 AND id >= ?) FROM decisions WHERE active = 0 GROUP BY 1",
            (self.compared_from,),
        ):
            self.deferred += rows
            self.deferred_events[baseline] = events

    def add_event(self, id: int, slots: int, baseline: bool, deferred: bool) -> None:
        self.last_id = id + slots - 1
        self.decisions += slots
        self.events[baseline] += 1
        self.deferred += slots * deferred
        self.deferred_events[baseline] += deferred

    def activate(self, id: int, slots: int, baseline: bool) -> None:
        self.deferred -= slots
        self.deferred_events[baseline] -= id >= self.compared_from

    def add_reward(self, reward: LoggedReward) -> None:
        self.rewards += 1
        self.defaulted += reward.defaulted
        if reward.id >= self.compared_from:
            self.sums[reward.baseline] += reward.value
            self.squares[reward.baseline] += reward.value * (reward.value + 2 * reward.earlier_in_event)

    def restart_comparison(self) -> None:
        self.compared_from = self.last_id + 1
        self.events = [0, 0]
        self.deferred_events = [0, 0]
        self.sums = [0.0, 0.0]
        self.squares = [0.0, 0.0]

    def status(self, arms: tuple[Arm, ...]) -> Status:
        return Status(
            arms,
            decisions=self.decisions,
            rewarded=self.rewards - self.defaulted,
            defaulted=self.defaulted,
            waiting=self.decisions - self.rewards - self.deferred,
            skipped=self.skipped,
            deferred=self.deferred,
            lift=self._lift(),
        )

    def _lift(self) -> Lift | None:
        counts = [
            events - deferred for events, deferred in zip(self.events, self.deferred_events, strict=True)
        ]
        if min(counts) < 1:
            return None
        bandit, baseline = (total / count for total, count in zip(self.sums, counts, strict=True))
        value = bandit - baseline
        low = high = None
        if min(counts) >= _MIN_EVENTS_FOR_INTERVAL:
            scatters = [max(0.0, self.squares[side] - self.sums[side] ** 2 / counts[side]) for side in (0, 1)]
            # A small side that has had no click yet would otherwise seem certain.
            pooled = sum(scatters) / (sum(counts) - 2)
            variance = sum(max(scatters[side] / (counts[side] - 1), pooled) / counts[side] for side in (0, 1))
            low = value - _QUANTILE * math.sqrt(variance)
            high = value + _QUANTILE * math.sqrt(variance)
        relative = value / abs(baseline) if baseline else None
        return Lift(value, low, high, relative, bandit, baseline, counts[0], counts[1])
