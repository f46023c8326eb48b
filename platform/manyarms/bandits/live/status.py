"""What a store says about itself, at a cost that does not grow with its log."""

from dataclasses import dataclass, field
from typing import Self

from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.lift import Lift, Tally
from manyarms.bandits.live.records import DEFAULTED, DEFERRED, REWARDED, WAITING, Head
from manyarms_models.bandits.arms import Arm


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

    @classmethod
    def of(cls, head: Head, learner: Learner, tally: Tally) -> Self:
        counts = head.counts
        return cls(
            learner.arms,
            decisions=sum(counts),
            rewarded=counts[REWARDED],
            defaulted=counts[DEFAULTED],
            waiting=counts[WAITING],
            skipped=learner.skipped,
            deferred=counts[DEFERRED],
            lift=tally.lift(head.unit_field),
            late=head.late,
            extra=head.extra,
        )
