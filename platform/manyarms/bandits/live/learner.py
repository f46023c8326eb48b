"""A bandit that learns from the log. After a crash it recovers from its last snapshot and the later log."""

import json
import logging
import math
from collections import deque
from dataclasses import asdict
from itertools import islice
from typing import Self

from manyarms.bandits.live.decision_log import DecisionLog, snapshot_bytes
from manyarms.bandits.live.progress import Change, Progress
from manyarms.bandits.live.records import Head, unpack_context
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.base import Policy

logger = logging.getLogger(__name__)

_DELAYS_KEPT = 500
_OUTCOMES_SEARCHED_FOR_DELAYS = 100_000
_DELAY_QUANTILE = 0.95
_DELAY_MARGIN = 1.5


class Learner:
    """A policy, and how far in the log it has learnt.

    Attributes:
        policy: The bandit.
        progress: The decisions that it has learnt.
        version: The row of `policies` that describes its arms.
        arms: Those arms, or an empty tuple if decisions bring their own candidates.
        skipped: Rewards that it could not learn, because their arm or their features were gone.
        unsaved: Changes since it was loaded or saved.
    """

    def __init__(self, policy: Policy, progress: Progress, version: int, skipped: int = 0) -> None:
        self.policy = policy
        self.progress = progress
        self.version = version
        self.skipped = skipped
        self.unsaved = 0
        self._arms: tuple[Arm, ...] | None = None
        self._delays: deque[float] = deque(maxlen=_DELAYS_KEPT)
        self._delays_read = 0
        self._horizon = math.inf

    @classmethod
    def load(cls, log: DecisionLog, *names: str) -> Self:
        """Load a learner from the first snapshot in `names` that exists."""
        policy, text = log.snapshot(*names)
        stored = json.loads(text)
        return cls(policy, Progress(**stored["progress"]), stored["version"], stored["skipped"])

    def packed(self) -> tuple[bytes, str]:
        """Serialise the learner for `write_snapshot`: the policy as bytes, and its progress as JSON."""
        stored = {"progress": asdict(self.progress), "version": self.version, "skipped": self.skipped}
        return snapshot_bytes(self.policy), json.dumps(stored)

    @property
    def arms(self) -> tuple[Arm, ...]:
        if self._arms is None:
            self._arms = arms_of(self.policy)
        return self._arms

    def catch_up(self, log: DecisionLog, head: Head, now: float, limit: int | None = None) -> bool:
        """Learn the log's new decisions and rewards, at most `limit` of them.

        Return whether more may remain.
        """
        wait = head.options.wait
        if wait == math.inf:  # a reward that never comes is unknown, so nothing is assumed or waited for
            changes = self.progress.follow(log, head, None, math.inf)
        else:
            waited = now - min(self._usual_delay(log, head), wait)
            changes = self.progress.follow(log, head, head.options.default_reward, waited)
        count = 0
        for change in islice(changes, limit):
            self._learn(log, change)
            count += 1
        self.change_arms(log, head.policy)
        return count == limit

    def learn_up_to(self, log: DecisionLog, head: Head, last: int) -> None:
        """Learn only the decisions with ids up to `last`, whose reward windows have ended."""
        for change in self.progress.follow(log, head, None, math.inf, last):
            self._learn(log, change)

    def change_arms(self, log: DecisionLog, version: int) -> None:
        """Replay the logged additions and removals of arms, up to row `version` of `policies`."""
        if version > self.version:
            for id, change, arm in log.policies(self.version, version):
                self.change_arm(change, arm)
                self.version = id

    def change_arm(self, change: str, arm: Arm) -> None:
        """Call the policy's `add_arm` or `remove_arm`."""
        if not hasattr(self.policy, change):
            raise ValueError(f"A {type(self.policy).__name__} has no arms. Give `rank` the items on offer.")
        getattr(self.policy, change)(arm)
        self._arms = None
        self.unsaved += 1

    def _learn(self, log: DecisionLog, change: Change) -> None:
        entry, old, new, cost = change
        if cost is None and (new is None or new == old):
            return
        self.change_arms(log, entry.policy)
        policy = self.policy
        context = unpack_context(entry.context)
        candidate = json.loads(entry.fields) if entry.fields else {"id": entry.arm}
        features = entry.slot_features and json.loads(entry.slot_features)
        self.unsaved += 1
        try:
            if cost is not None and policy.spending():
                policy.update_cost(context, candidate, cost)
            if new is None or new == old:
                return
            if old is None:
                policy.update(context, candidate, self._clipped(new), slot=entry.slot, slot_features=features)
            else:
                rewards = self._clipped(old), self._clipped(new)
                age = min(self.progress.cursor - entry.id, policy.learnt)
                policy.revise(context, candidate, *rewards, slot=entry.slot, slot_features=features, age=age)
        except ValueError:
            self.skipped += old is None
            logger.info("Decision %d is not learnt, because its arm or its features are gone.", entry.id)

    def _clipped(self, reward: float) -> float:
        """Clip a reward to the policy's limit, which a summed reward or an earlier bandit's may exceed."""
        return min(max(reward, -self.policy.limit), self.policy.limit)

    def _usual_delay(self, log: DecisionLog, head: Head) -> float:
        """Return the seconds within which nearly all recent rewards came."""
        if head.sequence > self._delays_read + len(self._delays) // 10:
            after = max(self._delays_read, head.sequence - _OUTCOMES_SEARCHED_FOR_DELAYS)
            self._delays += log.delays(after, _DELAYS_KEPT)
            self._delays_read = head.sequence
            if self._delays:
                self._horizon = _DELAY_MARGIN * sorted(self._delays)[int(_DELAY_QUANTILE * len(self._delays))]
        return self._horizon


def arms_of(policy: Policy) -> tuple[Arm, ...]:
    return tuple(candidate["id"] for candidate in policy.candidates or ())
