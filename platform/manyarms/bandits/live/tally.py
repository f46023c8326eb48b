"""Running sums for a store's confidence intervals, clustered by user. Their cost is the same for any log."""

import json
import math
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import NamedTuple, Self, TypeAlias

from manyarms.bandits.live.decision_log import DecisionLog, Entry
from manyarms.bandits.live.offers import Offer, Offers
from manyarms.bandits.live.progress import Change, Progress
from manyarms.bandits.live.records import Head
from manyarms_models.bandits.arms import Arm
from manyarms_models.estimators.intervals import ClusterSums, anytime_radius

ALPHA = 0.05
MAX_COMPARED_ARMS = 20

_WAIT_OF_AN_ENDLESS_WINDOW = 3600
_BATCH = 256
_LEADERS_KEPT = 200
_KINDS = ("sides", "arms", "gaps")

Totals: TypeAlias = dict[str, tuple[float, float]]
"""One user's weight and weighted reward in each group."""


@dataclass(slots=True)
class Group(ClusterSums):
    """Running sums, clustered by user, over the decisions with ids above `start`."""

    start: int = 0


class _Term(NamedTuple):
    """A decision adds `weight`, and `factor * (reward - centre)`, to one group."""

    kind: str
    name: str
    weight: float = 1.0
    factor: float = 1.0
    centre: float = 0.0


@dataclass
class Tally:
    """The running sums for the lift over the baseline and for an A/B/n test of the arms.

    Attributes:
        sides: The rewards of `bandit` and `baseline`.
        arms: Each arm's rewards.
        gaps: Each arm's reward less the leader's, from the decisions that went to one of the two. Each is
            weighted by the other's probability, so a base rate that drifts cancels out.
        decisions: The rewards of all arms, with each decision taken as a user of its own.
        leaders: From each id on, the arm that had earned most so far, and the mean reward so far.
        restarted: The `start` of groups that are yet to be made.
    """

    progress: Progress = field(default_factory=Progress)
    sides: dict[str, Group] = field(default_factory=dict)
    arms: dict[str, Group] = field(default_factory=dict)
    gaps: dict[str, Group] = field(default_factory=dict)
    decisions: Group = field(default_factory=Group)
    leaders: list[tuple[int, str, float]] = field(default_factory=list)
    restarted: int = 0

    def __post_init__(self) -> None:
        self.sides = self.sides or {"bandit": Group(), "baseline": Group()}

    @classmethod
    def read(cls, log: DecisionLog) -> Self:
        if not (stored := json.loads(log.tally())):
            return cls()
        for kind in _KINDS:
            stored[kind] = {name: Group(**sums) for name, sums in stored[kind].items()}
        stored["progress"] = Progress(**stored["progress"])
        stored["decisions"] = Group(**stored["decisions"])
        return cls(**stored)

    def write(self, log: DecisionLog) -> None:
        log.write_tally(json.dumps(asdict(self)))

    @staticmethod
    def is_needed(head: Head, arms: Sequence[Arm]) -> bool:
        return bool(head.options.baseline_share or _compared(arms))

    def is_beaten(self, arm: str) -> bool:
        """Return whether an arm is known to earn less than another arm.

        No correction for the number of arms is needed: a wrong winner requires the best arm to test as
        beaten.
        """
        gap = self.gaps.get(arm, Group())
        margin = anytime_radius([gap], self.decisions.variance, ALPHA)
        return margin is not None and gap.mean + margin < 0

    def restart_lift(self, head: Head) -> None:
        """Restart the comparison of bandit and baseline from the next decision."""
        last = head.next_id - 1
        self.sides = {side: Group(start=last) for side in self.sides}
        if not self.arms:
            self.progress = Progress(last, head.sequence)

    def catch_up(self, log: DecisionLog, head: Head, arms: Sequence[Arm], now: float, *, save: bool) -> None:
        """Count the events that have become complete. With `save`, call it inside a write transaction."""
        names = _compared(arms)
        self._drop_arms(self.arms.keys() - names)
        waited = now - _WAIT_OF_AN_ENDLESS_WINDOW if head.options.wait == math.inf else -math.inf
        changes = self.progress.follow(log, head, head.options.default_reward, waited)
        offers = Offers(log)
        totals: dict[int, Totals] = {}
        while batch := list(islice(changes, _BATCH)):
            totals = self._count_all(log, batch, offers, names, totals)
            self._choose_leader()
            if save:
                log.replace_units(totals, totals, self.progress.cursor)
                totals = {}
        if save:
            self.write(log)

    def forget(self, log: DecisionLog, events: dict[int, int]) -> None:
        """Subtract events that are about to be erased, given by their first id and their number of slots."""
        progress = self.progress
        ranges = ((first - 1, min(first + slots - 1, progress.cursor)) for first, slots in events.items())
        entries = [entry for ids in ranges for entry in log.entries(*ids, progress.sequence)]
        changes = [Change(entry, progress.reward_of(entry.id, entry), None, None) for entry in entries]
        squares = self.decisions.rr + sum(side.rr for side in self.sides.values())
        totals = self._count_all(log, changes, Offers(log), set(self.arms), {})
        log.replace_units(totals, totals, progress.cursor)
        # After a huge reward has been subtracted, what is left of the sums is rounding error.
        if self.decisions.rr + sum(side.rr for side in self.sides.values()) < 1e-12 * squares:
            self.sides = {side: Group(start=progress.cursor) for side in self.sides}
            self.decisions = Group()
            self._drop_arms(set(self.arms))
        self.write(log)

    def _drop_arms(self, gone: set[str]) -> None:
        """Forget arms that are no longer on offer. If one may have been the best, the comparison restarts."""
        if not gone:
            return
        if not all(map(self.is_beaten, gone)) or gone == self.arms.keys():
            self.gaps = {}
            self.leaders = []
        self.arms = {name: group for name, group in self.arms.items() if name not in gone}
        self.gaps = {name: group for name, group in self.gaps.items() if name not in gone}
        self.restarted = self.progress.cursor
        self._choose_leader()

    def _count_all(
        self,
        log: DecisionLog,
        changes: list[Change],
        offers: Offers,
        names: set[str],
        known: dict[int, Totals],
    ) -> dict[int, Totals]:
        """Apply changes, and return the totals of their users and of those in `known`."""
        changes = [change for change in changes if change.old != change.new]
        totals = log.units({user for change in changes if (user := _user(change.entry))}) | known
        offered = offers.of([change.entry for change in changes]) if names else [None] * len(changes)
        for (entry, old, new, _), offer in zip(changes, offered, strict=True):
            own = totals.setdefault(user, {}) if (user := _user(entry)) else {}
            for term in self._terms(entry, offer, names):
                self._count(term, entry.id, old, new, own)
        return totals

    def _count(self, term: _Term, id: int, old: float | None, new: float | None, own: Totals) -> None:
        groups = getattr(self, term.kind)
        group = groups.get(term.name) or groups.setdefault(term.name, Group(start=self.restarted))
        if id <= group.start:
            return
        old_n, old_r = counted = _contribution(term, old)
        new_n, new_r = _contribution(term, new)
        key = f"{term.kind} {group.start} {term.name}"
        before = own.get(key, counted)
        n = before[0] + new_n - old_n
        own[key] = (n, before[1] + new_r - old_r) if n > 1e-12 else (0.0, 0.0)
        group.move(before, own[key])
        if term.kind == "arms":
            self.decisions.move(counted, (new_n, new_r))

    def _terms(self, entry: Entry, offer: Offer | None, names: set[str]) -> Iterator[_Term]:
        yield _Term("sides", "baseline" if entry.baseline else "bandit", float(entry.slot == 0))
        chosen = str(entry.arm)
        if offer is None or entry.slots > 1 or chosen not in names:
            return
        yield _Term("arms", chosen)
        standing = next((each for each in reversed(self.leaders) if entry.id > each[0]), None)
        if standing is None or not entry.probabilities:
            return
        _, leader, centre = standing
        chances = dict(
            zip(map(str, offer.ids), array("d", zlib.decompress(entry.probabilities)), strict=True)
        )
        rivals = names - {leader} if chosen == leader else {chosen}
        for arm in rivals:
            if chances.get(arm) and chances.get(leader):
                share = chances[arm] / (chances[arm] + chances[leader])
                yield _Term("gaps", arm, share * (1 - share), (arm == chosen) - share, centre)

    def _choose_leader(self) -> None:
        """Choose the leading arm, with which later decisions are compared, without using their rewards."""
        arms = {name: group for name, group in sorted(self.arms.items()) if group.n}
        if not arms:
            return
        deviation = math.sqrt(self.decisions.variance)
        leader = max(arms, key=lambda name: arms[name].mean - deviation / math.sqrt(arms[name].n))
        _, former, centre = self.leaders[-1] if self.leaders else (0, None, math.inf)
        has_drifted = abs(self.decisions.mean - centre) > deviation / 4
        if leader != former or has_drifted:
            latest = (self.progress.cursor, leader, self.decisions.mean if has_drifted else centre)
            self.leaders = [*self.leaders[1 - _LEADERS_KEPT :], latest]


def _compared(arms: Sequence[Arm]) -> set[str]:
    return set(map(str, arms)) if len(arms) <= MAX_COMPARED_ARMS else set()


def _contribution(term: _Term, reward: float | None) -> tuple[float, float]:
    return (0.0, 0.0) if reward is None else (term.weight, term.factor * (reward - term.centre))


def _user(entry: Entry) -> int | None:
    """Return the key of the user whose totals a decision adds to. An anonymous ranking counts as one user."""
    return entry.slot - entry.id if entry.unit is None and entry.slots > 1 else entry.unit
