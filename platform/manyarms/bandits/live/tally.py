"""The running sums behind a store's intervals. They count each user once, and cost the same for any log."""

import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Self, TypeAlias

import numpy as np

from manyarms.bandits.live.decision_log import DecisionLog, Entry
from manyarms.bandits.live.offers import Offer, Offers
from manyarms.bandits.live.progress import Change, Progress
from manyarms.bandits.live.records import Head
from manyarms_models.bandits.arms import Arm

MAX_COMPARED_ARMS = 20

_WAIT_OF_AN_ENDLESS_WINDOW = 3600
_BATCH = 256

Totals: TypeAlias = dict[str, tuple[float, float]]
"""A weight and a weighted reward, by group."""


@dataclass(slots=True)
class Sums:
    """Sums over users of their weight `n` and their total reward `r`, for a cluster-robust variance."""

    users: float = 0.0
    n: float = 0.0
    r: float = 0.0
    nn: float = 0.0
    nr: float = 0.0
    rr: float = 0.0

    def move(self, old: tuple[float, float], n: float, r: float) -> None:
        """Replace one user's totals."""
        old_n, old_r = old
        self.users += (n > 0) - (old_n > 0)
        self.n += n - old_n
        self.r += r - old_r
        self.nn += n * n - old_n * old_n
        self.nr += n * r - old_n * old_r
        self.rr += r * r - old_r * old_r

    @property
    def mean(self) -> float:
        return self.r / self.n

    @property
    def variance(self) -> float:
        """The variance of `mean`, times `n`."""
        scatter = self.rr - 2 * self.mean * self.nr + self.mean**2 * self.nn if self.users > 1 else 0.0
        return scatter / self.n * self.users / (self.users - 1) if scatter > 1e-9 * self.rr else 0.0


@dataclass
class Tally:
    """Sums by group, over the decisions after the id `start`.

    The groups are `bandit` and `baseline`, and for each arm `arm NAME` and `gap NAME`. A gap is the arm's
    reward less the leader's, from the decisions that went to one of the two. Each is weighted by the other's
    probability, so a base rate that drifts cancels out.

    Attributes:
        decisions: The sums of the decisions among arms, each taken as a user of its own.
        leaders: From each id on, the arm that had earned most so far, and the mean reward so far.
    """

    start: int = 0
    progress: Progress = field(default_factory=Progress)
    groups: dict[str, Sums] = field(default_factory=dict)
    decisions: Sums = field(default_factory=Sums)
    leaders: list[tuple[int, str, float]] = field(default_factory=list)

    @classmethod
    def read(cls, log: DecisionLog) -> Self:
        if not (stored := json.loads(log.tally())):
            return cls()
        groups = {name: Sums(**sums) for name, sums in stored["groups"].items()}
        parts = {"progress": Progress(**stored["progress"]), "decisions": Sums(**stored["decisions"])}
        return cls(**stored | parts | {"groups": groups})

    def write(self, log: DecisionLog) -> None:
        log.write_tally(json.dumps(asdict(self)))

    @staticmethod
    def is_needed(head: Head, arms: Sequence[Arm]) -> bool:
        return bool(head.options.baseline_share) or 0 < len(arms) <= MAX_COMPARED_ARMS

    def catch_up(self, log: DecisionLog, head: Head, arms: Sequence[Arm], now: float, *, save: bool) -> None:
        """Count the events that have become complete. With `save`, call it inside a write transaction."""
        names = set(map(str, arms)) if len(arms) <= MAX_COMPARED_ARMS else set()
        self.groups = {key: sums for key, sums in self.groups.items() if key[4:] in names or key[0] == "b"}
        waited = now - _WAIT_OF_AN_ENDLESS_WINDOW if head.options.wait == math.inf else -math.inf
        changes = self.progress.follow(log, head, head.options.default_reward, waited)
        offers = Offers(log)
        totals: dict[int, Totals] = {}
        while True:
            self._choose_leader(names)
            if not (batch := list(islice(changes, _BATCH))):
                break
            batch = [change for change in batch if change.new is not None and change.entry.id > self.start]
            totals = log.units({user for change in batch if (user := _user(change.entry))}) | totals
            offered = offers.of([change.entry for change in batch]) if names else [None] * len(batch)
            for change, offer in zip(batch, offered, strict=True):
                self._count(change, offer, names, totals)
            if save:
                log.replace_units(totals, totals, self.progress.cursor)
                totals = {}
        # A decision whose window has ended cannot change, so its leader is no longer needed.
        while len(self.leaders) > 1 and self.leaders[1][0] <= head.settled:
            del self.leaders[0]
        if save:
            self.write(log)

    def _count(self, change: Change, offer: Offer | None, names: set[str], totals: dict[int, Totals]) -> None:
        entry, old, new, _ = change
        assert new is not None
        # Each group gets a weight, and a linear function of the reward.
        terms = [("baseline" if entry.baseline else "bandit", float(entry.slot == 0), 1.0, 0.0)]
        if offer and entry.slots == 1 and str(entry.arm) in names:
            terms += [(f"arm {entry.arm}", 1.0, 1.0, 0.0), *self._gaps(entry, offer, names)]
            self.decisions.move((0.0, 0.0) if old is None else (1.0, old), 1.0, new)
        user = _user(entry)
        own = totals.setdefault(user, {}) if user else {}
        for name, weight, factor, centre in terms:
            counted = (0.0, 0.0) if old is None else (weight, factor * (old - centre))
            before = own.get(name, counted)
            if name not in self.groups:
                self.groups[name] = Sums()
            own[name] = (before[0] + weight - counted[0], before[1] + factor * (new - centre) - counted[1])
            self.groups[name].move(before, *own[name])

    def _gaps(self, entry: Entry, offer: Offer, names: set[str]) -> list[tuple[str, float, float, float]]:
        earlier = [each for each in self.leaders if entry.id > each[0]]
        if not earlier or not entry.probabilities:
            return []
        _, leader, centre = earlier[-1]
        logged = np.frombuffer(zlib.decompress(entry.probabilities), "<f8").tolist()
        chances = {str(id): chance for id, chance in zip(offer.ids, logged, strict=True) if chance}
        chosen = str(entry.arm)
        terms = []
        for arm in chances.keys() & names - {leader} if chosen == leader else [chosen] * (leader in chances):
            share = chances[arm] / (chances[arm] + chances[leader])
            terms.append((f"gap {arm}", share * (1 - share), (arm == chosen) - share, centre))
        return terms

    def _choose_leader(self, names: set[str]) -> None:
        """Name the leader for the decisions to come. It must not depend on their rewards."""
        arms = {name: sums for name in sorted(names) if (sums := self.groups.get(f"arm {name}")) and sums.n}
        if not arms:
            return
        deviation = math.sqrt(self.decisions.variance)
        leader = max(arms, key=lambda name: arms[name].mean - deviation / math.sqrt(arms[name].n))
        _, former, centre = self.leaders[-1] if self.leaders else (0, None, 0.0)
        if leader != former or abs(self.decisions.mean - centre) > deviation / 4:
            self.leaders.append((self.progress.cursor, leader, self.decisions.mean))


def _user(entry: Entry) -> int | None:
    """Return the key of the totals that a decision adds to. A ranking without a user has its own."""
    return entry.slot - entry.id if entry.unit is None and entry.slots > 1 else entry.unit
