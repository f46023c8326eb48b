"""Read a log in order while its rewards are still arriving.

Clicks arrive quickly, but the absence of a click shows only with time, so reading rewarded decisions first
would bias the reader. Decisions are therefore read in order, and one that has waited long enough is assumed
to earn the default reward. If its reward arrives after all, the reader gets a correction.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from manyarms.bandits.live.decision_log import DecisionLog, Entry
from manyarms.bandits.live.records import DEFERRED, REWARDED, Head, Standing


class Change(NamedTuple):
    """An update for a reader of the log: a new decision, or a correction to a decision's reward or cost.

    Attributes:
        entry: The decision.
        old: The reward that the reader has for it, or `None` if it has none.
        new: The reward that it should have, or `None` if it should have none yet.
        cost: Its cost, if the reader has not had it yet.
    """

    entry: Entry
    old: float | None
    new: float | None
    cost: float | None


@dataclass
class Progress:
    """A reader's position in the log: the decisions up to id `cursor`, as of outcome number `sequence`.

    Attributes:
        assumptions: What it assumed of decisions without a reward, as pairs of an id and the reward for the
            decisions after that id. `None` means that it skipped them.
    """

    cursor: int = 0
    sequence: int = 0
    assumptions: list[tuple[int, float | None]] = field(default_factory=list)

    def follow(
        self, log: DecisionLog, head: Head, assumed: float | None, waited: float, last: int | None = None
    ) -> Iterator[Change]:
        """Yield corrections and then new decisions, and advance past each. The caller may stop at any point.

        Args:
            log: The log.
            head: How far the log goes.
            assumed: The reward of a decision that is read before it has one, or `None` to skip it for now.
            waited: Decisions up to this time on the store's clock are read with or without a reward.
            last: Read no decision past this id.
        """
        if not self.assumptions or self.assumptions[-1][1] != assumed:
            self.assumptions.append((self.cursor, assumed))
        for sequence, before, entry in log.changes(self.sequence, head.sequence, self.cursor):
            self.sequence = sequence
            cost = entry.cost if before.cost is None or before.state == DEFERRED else None
            yield self._change(entry, self.reward_of(entry.id, before), cost)
        self.sequence = max(self.sequence, head.sequence)
        last = head.next_id - 1 if last is None else last
        for entry in log.entries(self.cursor, last, self.sequence, page=2):
            if entry.state < REWARDED and entry.clock > waited and entry.id > head.settled:
                return
            self.cursor = entry.id
            yield self._change(entry, None, entry.cost)

    def _change(self, entry: Entry, old: float | None, cost: float | None) -> Change:
        new = self.reward_of(entry.id, entry)
        return Change(entry, old, new, None if entry.state == DEFERRED else cost)

    def reward_of(self, id: int, standing: Standing | Entry) -> float | None:
        """Return the reward that the reader has for a decision: its own, or else the assumed one."""
        if standing.state == DEFERRED:
            return None
        if standing.value is not None:
            return standing.value
        return next((reward for after, reward in reversed(self.assumptions) if id > after), None)
