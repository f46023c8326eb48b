"""A live bandit's counts, lift and arm rewards, computed at a cost that does not grow with the log."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.records import DEFAULTED, DEFERRED, REWARDED, WAITING, Head
from manyarms.bandits.live.tally import ALPHA, Group, Tally
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.budget import Spending
from manyarms_models.estimators.intervals import anytime_radius

_MIN_EVENTS = 30


@dataclass(frozen=True)
class Lift:
    """What the bandit earns beyond the caller's own order, since `baseline_share` was last changed.

    An event is one call of `rank` or `decide`, with all its slots. It counts once it and all earlier events
    have a reward or have ended.

    Attributes:
        value: The bandit's mean reward for an event, less the baseline's.
        low: The lower end of an anytime-valid 95% confidence interval. It is `None` until
            both sides have 30 events and 5 users, and not all rewards are the same.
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


@dataclass(frozen=True)
class ArmReward:
    """What an arm has earned on the traffic that it got.

    Attributes:
        arm: Its name.
        decisions: How many of its decisions count so far.
        value: Their mean reward.
        low: The lower end of an interval. With 95% probability, all arms' intervals hold at all times.
        high: The upper end.
        beaten: Whether it is known to earn less than another arm would have, at the same times.
    """

    arm: Arm
    decisions: int
    value: float | None
    low: float | None
    high: float | None
    beaten: bool


@dataclass(frozen=True)
class Status:
    """The counts of a store since it was made. Each slot of a ranking is a decision.

    Attributes:
        arms: The arms on offer now. A bandit over items has none.
        decisions: All that were made.
        rewarded: Those that got a reward within their window.
        defaulted: Those that took the default reward.
        waiting: Those that have neither yet.
        skipped: Decisions that were logged but not learnt, because their arm had been removed, or the bandit
            had been switched for one that cannot read their context.
        deferred: Decisions that were deferred and not activated. They do not wait.
        lift: The gain over the baseline, once both have had traffic.
        late: Rewards that came after their decision's window, and did not count. If there are many, lengthen
            the `window`.
        extra: Rewards that differ from an earlier one for their decision, and did not count. To add them up,
            set `combine="sum"`.
        rewards: Each arm's reward, for up to 20 arms.
        winner: The only arm that is not beaten, or `None` while that is not known.
        spending: For a bandit with a `budget`: that, the `mean_cost` so far, and whether it is `feasible`.
    """

    arms: tuple[Arm, ...]
    decisions: int
    rewarded: int
    defaulted: int
    waiting: int
    skipped: int = field(default=0, compare=False)
    deferred: int = 0
    lift: Lift | None = None
    late: int = 0
    extra: int = 0
    rewards: tuple[ArmReward, ...] = field(default=(), compare=False)
    winner: Arm | None = None
    spending: Spending | None = field(default=None, compare=False)

    @classmethod
    def of(cls, head: Head, learner: Learner, tally: Tally) -> Self:
        counts = head.counts
        rewards = arm_rewards(tally, learner.arms)
        return cls(
            learner.arms,
            decisions=sum(counts),
            rewarded=counts[REWARDED],
            defaulted=counts[DEFAULTED],
            waiting=counts[WAITING],
            skipped=learner.skipped,
            deferred=counts[DEFERRED],
            lift=_lift(tally, head.unit_field) if head.options.baseline_share else None,
            late=head.late,
            extra=head.extra,
            rewards=rewards,
            winner=winner(rewards),
            spending=learner.policy.spending(),
        )


def arm_rewards(tally: Tally, arms: Sequence[Arm]) -> tuple[ArmReward, ...]:
    if not tally.arms:
        return ()
    rewards = []
    for arm in arms:
        own = tally.arms.get(str(arm), Group())
        radius = anytime_radius([own], tally.decisions.variance, ALPHA / len(arms))
        known = own.n >= _MIN_EVENTS
        low, high = (own.mean - radius, own.mean + radius) if radius and known else (None, None)
        mean = own.mean if own.n else None
        rewards.append(ArmReward(arm, round(own.n), mean, low, high, tally.is_beaten(str(arm))))
    return tuple(rewards)


def winner(rewards: Sequence[ArmReward]) -> Arm | None:
    """Return the only arm that is not beaten, once it has an interval of its own."""
    unbeaten = [each for each in rewards if not each.beaten]
    return unbeaten[0].arm if len(unbeaten) == 1 < len(rewards) and unbeaten[0].low is not None else None


def _lift(tally: Tally, unit: str | None) -> Lift | None:
    bandit, baseline = sides = [tally.sides["bandit"], tally.sides["baseline"]]
    if min(bandit.n, baseline.n) < 1:
        return None
    value = bandit.mean - baseline.mean
    pooled = sum(side.variance * side.n for side in sides) / (bandit.n + baseline.n) or value**2 / 4
    radius = anytime_radius(sides, pooled, ALPHA) if min(bandit.n, baseline.n) >= _MIN_EVENTS else None
    low, high = (None, None) if radius is None else (value - radius, value + radius)
    relative = value / abs(baseline.mean) if baseline.mean else None
    return Lift(
        value, low, high, relative, bandit.mean, baseline.mean, round(bandit.n), round(baseline.n), unit
    )
