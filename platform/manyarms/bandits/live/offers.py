"""Look up the candidates of each logged decision: a ranking's items, or the policy's arms at the time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.live.decision_log import DecisionLog, Entry
from manyarms.bandits.live.records import ITEM_ID
from manyarms_models.bandits.arms import Arm


class Offer(NamedTuple):
    """The candidates of a decision. Decisions with the same candidates share one `Offer`.

    Attributes:
        ids: Their ids, in the order of the decision's `allowed`.
        rows: Their rows in the table `items`, in that order. Arms have none.
        places: Their indices in `items`, in that order.
        items: The candidates, in an order that does not show whether the baseline was drawn.
    """

    ids: list[Arm]
    rows: list[int]
    places: list[int]
    items: list[dict[str, Any]]


class Offers:
    """Looks up the candidates of decisions. It is fastest when they are given in the log's order."""

    def __init__(self, log: DecisionLog) -> None:
        self._log = log
        self._version = 0
        self._arms: dict[Arm, None] = {}

    def of(self, entries: Sequence[Entry]) -> list[Offer]:
        listed = {each.candidates for each in entries if each.candidates}
        rows = {candidates: np.frombuffer(candidates, ITEM_ID).tolist() for candidates in listed}
        items = self._log.items({row for own in rows.values() for row in own})
        offers: dict[bytes | int, Offer] = {}
        for candidates, own in rows.items():
            places = np.argsort(np.argsort(own)).tolist()
            offers[candidates] = Offer(
                [items[row]["id"] for row in own], own, places, [items[row] for row in sorted(own)]
            )
        for version in sorted({each.policy for each in entries if not each.candidates}):
            arms = self.arms(version)
            offers[version] = Offer(arms, [], list(range(len(arms))), [{"id": arm} for arm in arms])
        return [offers[each.candidates or each.policy] for each in entries]

    def arms(self, version: int) -> list[Arm]:
        """Return the arms as of row `version` of `policies`, replaying changes since the previous call."""
        if version < self._version:
            self._version = 0
        for _, change, value in self._log.policies(self._version, version):
            if change == "arms":
                self._arms = dict.fromkeys(value)
            elif change == "add_arm":
                self._arms[value] = None
            else:
                del self._arms[value]
        self._version = version
        return list(self._arms)
