"""Keeps the mean cost of a decision within a budget, by putting a price on cost.

A candidate's score is lowered by the price times its predicted cost (Lagrangian relaxation; Badanidiyuru et
al. 2018). The price is the lowest at which recent decisions would have met the budget. Since that spending is
predicted and not found by trial, costs may be reported hundreds of decisions late.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from manyarms_models.state import Stateful

_PRICES = np.concatenate([[0], 2.0 ** np.arange(-6, 5), [2.0**7, 2.0**12]])
"""The prices to try, in units of the rewards' standard deviation divided by the spread of the costs."""

_MEMORY = 100  # decisions that the spending at each price is averaged over
_REPAYMENT = 300  # decisions over which an overspend is paid back
_MAX_SAVING = 0.2  # the largest share of the budget that may go to repaying an overspend
_MAX_CATCHING_UP = 0.15  # the share by which the budget may be exceeded after underspending
_MAX_CREDIT = 150  # at most this many decisions' worth of unspent budget is carried over
_PROBE_EVERY = 4
_MAX_GROWTH = 5.0  # the cost model clips a cost to this many times the largest earlier cost


class Spending(NamedTuple):
    """How a bandit stands against its budget.

    Attributes:
        budget: The most that a decision may cost on average.
        mean_cost: The mean of the reported costs, or `None` before the first.
        feasible: False if even the cheapest candidates, with exploration, cost more than the budget.
    """

    budget: float
    mean_cost: float | None
    feasible: bool


class Pacer(Stateful):
    """Sets the price (the Lagrange multiplier) on cost. The price changes only when a cost is reported.

    Attributes:
        count: How many costs were reported.
        total: Their sum.
        largest: The largest of them, after clipping.
        debt: What was spent beyond the budget. Savings count only up to a limit.
        curve: The predicted mean cost of recent decisions, at each price.
        bias: By how much the reported costs have exceeded that prediction.
        spread: The mean gap between a decision's dearest and cheapest candidate.
        unit: What the entries of `_PRICES` are multiplied by.
        level: The position of the price among `_PRICES`. Between two of them, each has a share of the
            decisions, so that the spending changes smoothly even where all contexts are alike.
    """

    stored = ("count", "total", "largest", "debt", "curve", "bias", "spread", "unit", "level")

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.count = 0
        self.total = 0.0
        self.largest = 0.0
        self.debt = 0.0
        self.curve = np.zeros(len(_PRICES))
        self.bias = 0.0
        self.spread = 0.0
        self.unit = 0.0
        self.level = 0.0

    @property
    def prices(self) -> list[tuple[float, float]]:
        """The one or two prices in force, each with its share of the decisions."""
        lower, share = divmod(self.level, 1)
        shares = {int(lower): 1 - share, int(lower) + 1: share}
        return [(self.unit * _PRICES[level], share) for level, share in shares.items() if share]

    @property
    def wants_probe(self) -> bool:
        """Whether `probe` is due. Probing is slow and its result changes slowly, so it is spaced out."""
        return self.count < _MEMORY or self.count % _PROBE_EVERY == 0

    def spending(self) -> Spending:
        feasible = self.count < _MEMORY or self.curve[-1] + self.bias <= 1.02 * self.budget
        return Spending(self.budget, self.total / self.count if self.count else None, bool(feasible))

    def clipped(self, cost: float) -> float:
        """Clip an outlying cost for the cost model. The limit grows if large costs recur."""
        return min(cost, _MAX_GROWTH * max(self.largest, self.budget) or cost)

    def probe(self, choose: Callable[[float], np.ndarray], costs: np.ndarray, deviation: float) -> None:
        """Add one decision to the predicted spending.

        Args:
            choose: Maps a price to each candidate's probability.
            costs: Each candidate's predicted cost.
            deviation: The rewards' standard deviation.
        """
        rate = self._rate(_MEMORY)
        self.spread += rate * (float(np.ptp(costs)) - self.spread)
        self.unit = (deviation or 1.0) / self.spread if self.spread else 0.0
        spent = [choose(self.unit * price) @ costs for price in _PRICES]
        self.curve += rate * (spent - self.curve)

    def add(self, cost: float) -> None:
        """Record a reported cost, and update the price.

        An outlying cost is added to the debt in full, but is clipped in the forecast of spending.
        """
        planned = np.interp(self.level, np.arange(len(_PRICES)), self.curve)
        usual = self.clipped(cost)
        self.largest = max(self.largest, usual)
        self.bias += self._rate(3 * _MEMORY) * float(usual - planned - self.bias)
        self.count += 1
        self.total += cost
        self.debt = max(self.debt + cost - self.budget, -_MAX_CREDIT * self.budget)
        repayment = min(
            max(self.debt / _REPAYMENT, -_MAX_CATCHING_UP * self.budget), _MAX_SAVING * self.budget
        )
        target = self.budget - repayment - self.bias
        affordable = np.flatnonzero(self.curve <= target)
        if not len(affordable):
            self.level = len(_PRICES) - 1.0
        elif first := int(affordable[0]):
            dearer, cheaper = self.curve[first - 1 : first + 1].tolist()
            self.level = first - float(target - cheaper) / (dearer - cheaper)
        else:
            self.level = 0.0

    def _rate(self, memory: int) -> float:
        """Return the step size of a running mean that quickly forgets its first terms."""
        return max((self.count + 1) ** -0.75, 1 / memory)
