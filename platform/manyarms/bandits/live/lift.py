"""The bandit's lift over the baseline, with an interval that holds at any time and counts each user once."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Self

from manyarms.bandits.live.decision_log import DecisionLog
from manyarms.bandits.live.progress import Change, Progress
from manyarms.bandits.live.records import Head

_ALPHA = 0.05
_MIN_EVENTS = 30
_MIN_USERS = 5
_PLAUSIBLE_EFFECT = 0.1
"""The interval is tightest for a lift of this many standard deviations of an event's reward."""
_WAIT_OF_AN_ENDLESS_WINDOW = 3600
_BATCH = 2048


@dataclass(frozen=True)
class Lift:
    """What the bandit earns beyond the caller's own order, since `baseline_share` was last changed.

    An event is one call of `rank` or `decide`, with all its slots. It counts once it and all earlier events
    have a reward or have ended.

    Attributes:
        value: The bandit's mean reward for an event, less the baseline's.
        low: The lower end of a 95% interval that holds however often it is looked at. It is `None` until
            both sides have 30 events and 5 users, and rewards that differ.
        high: The upper end.
        relative: `value` as a share of the baseline's mean, or `None` if that is 0.
        bandit: The bandit's mean.
        baseline: The baseline's mean.
        bandit_events: How many events the bandit has had.
        baseline_events: How many the baseline has had.
        unit: What names a user: `unit`, or a field of the context. With `None`, each event counts as a user.
    """

    value: float
    low: float | None
    high: float | None
    relative: float | None
    bandit: float
    baseline: float
    bandit_events: int
    baseline_events: int
    unit: str | None = None


@dataclass
class Sums:
    """Sums over users of their events `n` and their total reward `r`, for a cluster-robust variance."""

    users: float = 0.0
    n: float = 0.0
    r: float = 0.0
    nn: float = 0.0
    nr: float = 0.0
    rr: float = 0.0

    def add(self, n: float, r: float, sign: int = 1) -> None:
        """Add one user's totals, or with a sign of -1 take them out."""
        self.users += sign * (n > 0)
        self.n += sign * n
        self.r += sign * r
        self.nn += sign * n * n
        self.nr += sign * n * r
        self.rr += sign * r * r

    @property
    def mean(self) -> float:
        return self.r / self.n

    @property
    def variance(self) -> float:
        """The variance of `mean`, times the number of events."""
        scatter = self.rr - 2 * self.mean * self.nr + self.mean**2 * self.nn
        return 0.0 if scatter < 1e-9 * self.rr else scatter / self.n * self.users / (self.users - 1)


@dataclass
class Tally:
    """The sums of the bandit's events and of the baseline's, for the decisions after the id `start`."""

    start: int = 0
    progress: Progress = field(default_factory=Progress)
    sides: list[Sums] = field(default_factory=lambda: [Sums(), Sums()])

    @classmethod
    def read(cls, log: DecisionLog) -> Self:
        if not (stored := json.loads(log.tally())):
            return cls()
        return cls(
            stored["start"], Progress(**stored["progress"]), [Sums(**side) for side in stored["sides"]]
        )

    def write(self, log: DecisionLog) -> None:
        log.write_tally(json.dumps(asdict(self)))

    def catch_up(self, log: DecisionLog, head: Head, now: float, *, save: bool) -> None:
        """Count the events that have become complete. With `save`, call it inside a write transaction."""
        endless = head.options.wait == math.inf
        waited = now - _WAIT_OF_AN_ENDLESS_WINDOW if endless else -math.inf
        changes = self.progress.follow(log, head, head.options.default_reward, waited)
        totals: dict[tuple[int, int], list[float]] = {}
        while batch := list(islice(changes, _BATCH)):
            users = {user for change in batch if (user := _user(change)) is not None}
            totals = log.units(users) | totals
            self._count(batch, totals)
            if save:
                log.replace_units(users, totals)
                totals = {}
        if save:
            self.write(log)

    def lift(self, unit: str | None) -> Lift | None:
        bandit, baseline = self.sides
        if min(bandit.n, baseline.n) < 1:
            return None
        value = bandit.mean - baseline.mean
        relative = value / abs(baseline.mean) if baseline.mean else None
        radius = self._radius()
        low, high = (None, None) if radius is None else (value - radius, value + radius)
        events = round(bandit.n), round(baseline.n)
        return Lift(value, low, high, relative, bandit.mean, baseline.mean, *events, unit)

    def _count(self, changes: Iterable[Change], totals: dict[tuple[int, int], list[float]]) -> None:
        for change in changes:
            entry, old, new, _ = change
            if new is None or entry.id <= self.start:
                continue
            if (user := _user(change)) is None:
                events, reward = (0.0, 0.0) if old is None else (1.0, old)
            else:
                events, reward, *_ = totals.get((user, entry.baseline), (0.0, 0.0))
            side = self.sides[entry.baseline]
            side.add(events, reward, -1)
            events += old is None and entry.slot == 0
            reward += new - (old or 0.0)
            side.add(events, reward)
            if user is not None:
                totals[user, entry.baseline] = [events, reward, self.progress.cursor]

    def _radius(self) -> float | None:
        if any(side.n < _MIN_EVENTS or side.users < _MIN_USERS for side in self.sides):
            return None
        # A small side that has had no click yet would otherwise seem certain.
        pooled = sum(side.variance * side.n for side in self.sides) / sum(side.n for side in self.sides)
        # So would two sides whose rewards are constant, unless they differ.
        bandit, baseline = self.sides
        pooled = pooled or (bandit.mean - baseline.mean) ** 2 / 4
        variance = sum(max(side.variance, pooled) / side.n for side in self.sides)
        return mixture_radius(variance, _PLAUSIBLE_EFFECT**2 * pooled, _ALPHA) if variance else None


def mixture_radius(variance: float, prior_variance: float, alpha: float) -> float:
    """Return the half-width of a confidence sequence, by the normal mixture of Robbins (1970).

    Args:
        variance: The variance of the estimate.
        prior_variance: The square of a plausible effect.
        alpha: The probability that the truth ever leaves the interval.
    """
    total = variance + prior_variance
    return math.sqrt(variance * total / prior_variance * (math.log(total / variance) - 2 * math.log(alpha)))


def _user(change: Change) -> int | None:
    """Return the key of the totals that a decision adds to. A ranking without a user has its own."""
    entry = change.entry
    return entry.slot - entry.id if entry.unit is None and entry.slots > 1 else entry.unit
