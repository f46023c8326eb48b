"""A model of the size of a reward that is usually 0, such as revenue, separate from its probability.

Learnt as one number, such a reward is mostly noise. The probability of a sale is learnt as fast as clicks
are, and the size of a sale is often simply the item's price.

Expensive items sell less often. A linear model of the probability, fitted to the cheap items that were shown
first, would predict that expensive items never sell, and so never show them. Therefore that model reads the
logarithm of the price, and its target for a sale is the square root of the sale's predicted size. The mean of
that target varies far less with the price than the probability does.
"""

import math
import statistics

import numpy as np

from manyarms_models.bandits.items._entries import KEY, QUANTITY, SCALE, Entries
from manyarms_models.bandits.items._regression import HashedRegression, RecentRewards
from manyarms_models.bandits.outliers import is_reward_sentinel
from manyarms_models.state import State, Stateful

_FIRST_SIZES = 5
_MAX_GROWTH = 8.0  # a size is clipped to this many times the largest earlier size or its prediction
_MAX_LOSSES = 0.2  # the model applies while losses are at most this share of the gains
_MAX_FIELDS = 32
_EXPLAINED = 1.0  # the share of the size's variance that the features are at first expected to explain
_EXPLAINED_BEYOND_PRICE = 0.05  # given the price, the rest is mostly noise, such as the size of the basket
_BITS = 16
_MIN_SIZE = 0.1  # as a share of the mean size


class SizeModel(Stateful):
    """Predicts a positive reward as a multiple of the item's price, or of 1 if no field acts as a price.

    Attributes:
        balance: The number of zero rewards so far, minus the number of nonzero rewards.
        gained: The sum of the positive rewards.
        lost: The sum of the losses. While they are small, as refunds are, they are learnt as zeros.
        first_sizes: The first positive rewards. The very first is the unit of `factors`.
        largest: The largest positive reward, after clipping.
        fields: For each positive numeric field of the items: a count, then the sums and the sums of squares
            of the logarithms of the quantity, of the reward, and of their ratio.
        price: The hash of the field that acts as the price, as text, or `None`.
    """

    stored = (
        "balance",
        "gained",
        "lost",
        "first_sizes",
        "largest",
        "fields",
        "price",
        "ratios",
        "regression",
    )

    def __init__(self, forgetting: float) -> None:
        self.balance = 0
        self.gained = 0.0
        self.lost = 0.0
        self.first_sizes: list[float] = []
        self.largest = 0.0
        self.fields: dict[str, np.ndarray] = {}
        self.price: str | None = None
        self._forgetting = forgetting
        self._restart()

    @property
    def applies(self) -> bool:
        """Whether to model sizes separately: most rewards are 0, and the others are mostly positive."""
        return self.balance > 0 and self.lost <= _MAX_LOSSES * self.gained

    def with_log_price(self, decision: Entries) -> Entries:
        """Return a copy of the decision's entries in which each item's price is replaced by its logarithm.

        The model of a sale's probability reads these entries. If no field acts as the price, the decision is
        returned unchanged.
        """
        if self.price is None:
            return decision
        items = decision.items.copy()
        rows = self._price_rows(decision)
        # Use a new key, since the raw price already has weights and moments.
        items[rows, KEY] = int(self.price) ^ 1
        items[rows, QUANTITY] = np.log(self._prices(decision)[decision.ends.searchsorted(rows, "right")])
        return decision._replace(items=items)

    def without_size(self, decision: Entries, reward: float) -> float:
        """Return the target for the model of a sale's probability. It does not depend on a sale's amount."""
        if not (self.applies and reward):
            return reward
        if reward < 0 or not self.first_sizes:
            return max(reward, 0.0)
        return self.first_sizes[0] * float(self._sale_weights(self._prices(decision))[0])

    def factors(self, decision: Entries) -> np.ndarray | None:
        """Return the factors that convert each candidate's `without_size` target to a reward.

        Returns `None` if no conversion is needed.
        """
        if not (self.applies and self.ratios.count):
            return None
        unit = self.first_sizes[0]
        if self.price is None and not self.ratios.variance and self.ratios.mean == unit:
            return None
        ratios = self.ratios.mean
        if self._ratios_vary:
            effects, _ = self.regression.predict(_item_first(decision))
            ratios = np.maximum(ratios + effects, _MIN_SIZE * ratios)
        prices = self._prices(decision)
        return prices * ratios / (unit * self._sale_weights(prices))

    def add(self, decision: Entries, reward: float, replaces: float | None = None) -> None:
        """Learn the reward of a decision's only candidate. `replaces` is an earlier reward to correct."""
        if abs(reward) > self.largest and is_reward_sentinel(reward, 0.0, self.largest):
            return
        self.gained += max(reward, 0.0)
        self.lost -= min(reward, 0.0)
        self.balance += -1 if reward else 1
        if replaces is not None:
            self.balance -= -1 if replaces else 1
        if reward <= 0 or self.lost > self.gained:
            return
        # A reward that equals one of the item's fields is not an outlier, and reveals the price field at
        # once. Waiting for more rewards is costly, since the bandit would meanwhile learn from cheap items
        # alone.
        equals_a_field = reward != 1 and (decision.items[:, QUANTITY] == reward).any()
        if len(self.first_sizes) < _FIRST_SIZES:
            self.first_sizes.append(reward)
            self.largest = statistics.median_high(self.first_sizes)
            if not equals_a_field:
                return
        expected = float(self._prices(decision)[0]) * self.ratios.mean
        reward = reward if equals_a_field else min(reward, _MAX_GROWTH * max(self.largest, expected))
        self.largest = max(self.largest, reward)
        if self.balance < -100:  # few rewards are 0, so the size model would not be used
            return
        self._find_price(decision.items, reward)
        ratio = self.ratios.winsorized(reward / float(self._prices(decision)[0]))
        self.ratios.add_reward(ratio)
        if self._ratios_vary:
            self.regression.observe(decision)
            self.regression.update(_item_first(decision), ratio - self.ratios.mean, 1.0, self.ratios.variance)

    def set_state(self, state: State) -> None:
        self.price = state["price"]
        self._restart()
        super().set_state(state)

    @property
    def _ratios_vary(self) -> bool:
        return self.ratios.variance > (1e-4 * self.ratios.mean) ** 2

    def _sale_weights(self, prices: np.ndarray) -> np.ndarray:
        """Return the target for a sale at each price, as a multiple of the first positive reward."""
        return np.sqrt(prices * self.ratios.mean / self.first_sizes[0]) if self.price else prices

    def _restart(self) -> None:
        self.ratios = RecentRewards()
        explained = _EXPLAINED_BEYOND_PRICE if self.price else _EXPLAINED
        self.regression = HashedRegression(_BITS, self._forgetting, explained)

    def _find_price(self, item: np.ndarray, reward: float) -> None:
        """Choose the price field: the field that minimises the variance of log(reward / field)."""
        for key, quantity in item[(item[:, QUANTITY] > 0) & (item[:, SCALE] == 1), : QUANTITY + 1].tolist():
            name = str(int(key))
            if name in self.fields or len(self.fields) < _MAX_FIELDS:
                logs = np.log([quantity, reward, reward / quantity])
                self.fields[name] = self.fields.get(name, 0) + np.concatenate([[1], logs, logs**2])
        gains = {}
        for name, sums in self.fields.items():
            _, before, after = sums[4:] / sums[0] - (sums[1:4] / sums[0]) ** 2
            gain = sums[0] * (before - after)
            if name == self.price:
                # Favour the current field, since a change resets the regression.
                gains[name] = 2 * gain + 1e-6
            elif self.price is None and reward != 1 and not sums[-1]:  # every reward has equalled this field
                gains[name] = gain + 1e-6
            elif sums[0] >= 3 and gain > 8 * after + 1e-3 * sums[0]:
                gains[name] = gain
        price = max((name for name in gains if gains[name] > 0), key=gains.__getitem__, default=None)
        if price != self.price:
            self.price = price
            self._restart()

    def _prices(self, decision: Entries) -> np.ndarray:
        """Return each candidate's price. A candidate without a price gets the geometric mean price."""
        if self.price is None:
            return np.ones(len(decision.ends))
        count, total = self.fields[self.price][:2]
        prices = np.full(len(decision.ends), math.exp(total / count))
        rows = self._price_rows(decision)
        prices[decision.ends.searchsorted(rows, "right")] = decision.items[rows, QUANTITY]
        return np.maximum(prices, 1e-3 * math.exp(total / count))

    def _price_rows(self, decision: Entries) -> np.ndarray:
        items = decision.items
        return np.flatnonzero((items[:, KEY] == int(self.price or -1)) & (items[:, QUANTITY] >= 0))


def _item_first(decision: Entries) -> Entries:
    """Scale the context down, since a reward's size depends mostly on the item alone."""
    context = decision.context.copy()
    context[1:, SCALE] /= math.sqrt(len(context))
    return decision._replace(context=context)
