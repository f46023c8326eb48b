"""The size of a reward that is usually 0, such as revenue, learnt apart from its chance.

As one number, such a reward is mostly noise. Its chance is learnt as fast as clicks are, and its size is
often simply the item's price.

Dear items sell less. A linear model of the chance, fitted to the cheap items that were shown first, would say
that dear ones never sell, and so never show them. Therefore it reads the logarithm of the price, and a sale
counts as the square root of its predicted size, which varies far less with the price than the chance does.
"""

import math
import statistics

import numpy as np

from manyarms_models.bandits.items._entries import KEY, QUANTITY, SCALE, Entries
from manyarms_models.bandits.items._regression import HashedRegression, RecentRewards
from manyarms_models.bandits.outliers import is_reward_sentinel
from manyarms_models.state import State, Stateful

_FIRST_SIZES = 5
_MAX_GROWTH = 8.0  # a size counts as at most this many times the largest before it, or its prediction
_MAX_LOSSES = 0.2  # as a share of the gains
_MAX_FIELDS = 32
_EXPLAINED = 1.0  # the share of the size's variance that the features are at first expected to explain
_EXPLAINED_BEYOND_PRICE = 0.05  # what a price leaves is mostly noise, such as the size of the basket
_BITS = 16
_MIN_SIZE = 0.1  # as a share of the mean size


class SizeModel(Stateful):
    """Predicts a positive reward as a multiple of the item's price, or of 1 if no field acts as a price.

    Attributes:
        balance: The zeros so far, less the positive rewards.
        gained: The sum of the positive rewards.
        lost: The sum of the losses. While they are small, as refunds are, they are learnt as zeros.
        first_sizes: The first positive rewards. The very first is the unit of `factors`.
        largest: The largest positive reward, after clipping.
        fields: For each positive quantity of the items: a count, then the sums and the sums of squares of
            the logarithms of the quantity, of the reward, and of their ratio.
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
        """Whether most rewards are 0, and the others are mostly positive."""
        return self.balance > 0 and self.lost <= _MAX_LOSSES * self.gained

    def with_log_price(self, decision: Entries) -> Entries:
        """Return the entries that the model of the chance reads."""
        if self.price is None:
            return decision
        items = decision.items.copy()
        rows = self._price_rows(decision)
        items[rows, KEY] = int(self.price) ^ 1  # another key, since the raw price has weights and moments
        items[rows, QUANTITY] = np.log(self._prices(decision)[decision.ends.searchsorted(rows, "right")])
        return decision._replace(items=items)

    def without_size(self, decision: Entries, reward: float) -> float:
        """Return what the model of the chance is to learn. For a positive reward, it ignores the amount."""
        if not (self.applies and reward):
            return reward
        if reward < 0 or not self.first_sizes:
            return max(reward, 0.0)
        return self.first_sizes[0] * float(self._sale_weights(self._prices(decision))[0])

    def factors(self, decision: Entries) -> np.ndarray | None:
        """Return each candidate's size as a multiple of `without_size`, or `None` if those are all 1."""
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
        """Learn the reward of a decision's only candidate. It may replace one that was learnt before."""
        if abs(reward) > self.largest and is_reward_sentinel(reward, 0.0, self.largest):
            return
        self.gained += max(reward, 0.0)
        self.lost -= min(reward, 0.0)
        self.balance += -1 if reward else 1
        if replaces is not None:
            self.balance -= -1 if replaces else 1
        if reward <= 0 or self.lost > self.gained:
            return
        # A reward that equals a field is no mistake, and shows the price at once. Waiting for it is costly,
        # since the bandit would meanwhile learn from cheap items alone.
        equals_a_field = reward != 1 and (decision.items[:, QUANTITY] == reward).any()
        if len(self.first_sizes) < _FIRST_SIZES:
            self.first_sizes.append(reward)
            self.largest = statistics.median_high(self.first_sizes)
            if not equals_a_field:
                return
        expected = float(self._prices(decision)[0]) * self.ratios.mean
        reward = reward if equals_a_field else min(reward, _MAX_GROWTH * max(self.largest, expected))
        self.largest = max(self.largest, reward)
        if self.balance < -100:  # few rewards are 0, so this would be time lost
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
        """Return what a sale counts at these prices, as a multiple of the first reward."""
        return np.sqrt(prices * self.ratios.mean / self.first_sizes[0]) if self.price else prices

    def _restart(self) -> None:
        self.ratios = RecentRewards()
        explained = _EXPLAINED_BEYOND_PRICE if self.price else _EXPLAINED
        self.regression = HashedRegression(_BITS, self._forgetting, explained)

    def _find_price(self, item: np.ndarray, reward: float) -> None:
        """Take for the price the field that, divided out, leaves the least variance in the log reward."""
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
                gains[name] = 2 * gain + 1e-6  # a change of field costs all that the regression has learnt
            elif self.price is None and reward != 1 and not sums[-1]:  # every reward has equalled it
                gains[name] = gain + 1e-6
            elif sums[0] >= 3 and gain > 8 * after + 1e-3 * sums[0]:
                gains[name] = gain
        price = max((name for name in gains if gains[name] > 0), key=gains.__getitem__, default=None)
        if price != self.price:
            self.price = price
            self._restart()

    def _prices(self, decision: Entries) -> np.ndarray:
        """Return each candidate's price. One that lacks it has the typical price."""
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
