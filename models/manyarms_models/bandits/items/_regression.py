"""A Bayesian linear regression on all products of a context's entries and an item's, hashed into a table."""

import math
from dataclasses import dataclass

import numpy as np

from manyarms_models.bandits.items._entries import FIELD, KEY, QUANTITY, SCALE, Entries
from manyarms_models.bandits.outliers import REWARD_REACH, is_reward_sentinel
from manyarms_models.compiling import compiled, inlined
from manyarms_models.state import State, Stateful

_REMEMBERED = 10_000  # running means cover about this many rewards, or values of one field
_FEW = 4  # before this many values, nothing counts as an outlier
_ENOUGH = 30  # before this many values, an outlier must be beyond `_GROSS` standard deviations
_GROSS = 300.0
_DWARFED = 20.0
_CLIP = 3.0
_OUTLIER = 6.0
_ROWS = 2**14  # in the hash tables of the priors and of the fields' moments
_MAX_PROBES = 32
_MAX_PRIOR_FACTOR = 30.0
_PRIOR_RATE = 0.3
_PRIOR_DAMPING = 1e-4


@dataclass
class RecentRewards(Stateful):
    """Running statistics of recent rewards, and the mean effect that was predicted for their items."""

    stored = ("count", "mean", "variance", "effect", "reach")

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    effect: float = 0.0
    reach: float = 0.0
    """The farthest that a reward has been from the mean."""

    def winsorized(self, reward: float) -> float:
        """Clip a reward that is far beyond all earlier ones. Rewards that stay large soon count in full."""
        reach = self.reach or abs(self.mean)
        tolerated = reach * (REWARD_REACH if self.count >= _ENOUGH else _GROSS)
        if self.count < _FEW or not reach or abs(reward - self.mean) <= tolerated:
            return reward
        if is_reward_sentinel(reward, self.mean - reach, self.mean + reach):
            return self.mean
        return self.mean + math.copysign(REWARD_REACH * reach, reward - self.mean)

    def add_reward(self, reward: float) -> None:
        self.count = min(self.count + 1, _REMEMBERED)
        shift = reward - self.mean
        self.reach = max(self.reach, abs(shift) * (self.count > 1))
        self.mean += shift / self.count
        self.variance = (1 - 1 / self.count) * (self.variance + shift**2 / self.count)

    def revise_reward(self, old: float, new: float) -> None:
        """Replace a recent reward."""
        count = max(self.count, 1)
        self.reach = max(self.reach, abs(new - self.mean))
        shift = (new - old) / count
        self.variance = max(0.0, self.variance + shift * (new + old - 2 * self.mean - shift))
        self.mean += shift

    def add_effect(self, effect: float) -> None:
        self.effect += (effect - self.effect) / self.count


class HashedRegression:
    """A regression on hashed features, with an independent Gaussian posterior for each weight.

    Variances are in units of the target's variance.

    Attributes:
        table: For each weight, its posterior's mean times its precision, and the precision that rewards have
            added to the prior's. In that form a change of prior takes effect at once.
        priors: Hashed rows of a factor on the prior's precision, and its gradients' sum of squares. A
            weight's prior is the product of four: one for all, one for each of its two fields, and one for
            that pair of fields.
        moments: A hash table of each quantity's key + 1, count, mean, variance and latest outlier.
    """

    def __init__(self, bits: int, forgetting: float, explained: float) -> None:
        """Start with a prior under which the features explain the share `explained` of the variance."""
        self._forgetting = forgetting
        self._explained = explained
        self._clear(bits)

    def predict(self, decision: Entries) -> np.ndarray:
        """Return the mean and the deviation of each candidate's effect, shaped (2, candidates)."""
        return _predict(self.table, self.priors, self.moments, *decision, self._explained)

    def observe(self, decision: Entries) -> None:
        """Add a decision's numeric values to the running means and variances of their fields."""
        _observe(self.moments, decision.context)
        _observe(self.moments, decision.items)

    def update(self, decision: Entries, target: float, weight: float, variance: float) -> float:
        """Learn the target of a decision's only candidate, and return what was predicted for it.

        With a weight of 0, `target` is the correction to a target that was learnt earlier.
        """
        model = self.table, self.priors, self.moments
        settings = self._forgetting, self._explained
        return _update(*model, decision.context, decision.items, target, weight, variance, *settings)

    def get_state(self) -> State:
        """Copy the rows that have learnt something."""
        learnt = {
            "table": np.flatnonzero((self.table[:, 0] != 0) | (self.table[:, 1] != 0)),
            "priors": np.flatnonzero(self.priors[:, 1]),
            "moments": np.flatnonzero(self.moments[:, 0]),
        }
        indices = {f"{name}_rows": rows.astype(np.int32) for name, rows in learnt.items()}
        return indices | {name: getattr(self, name)[rows] for name, rows in learnt.items()}

    def set_state(self, state: State) -> None:
        self._clear(len(self.table).bit_length() - 1)
        for name in ("table", "priors", "moments"):
            getattr(self, name)[state[f"{name}_rows"]] = state[name]

    def _clear(self, bits: int) -> None:
        self.table = np.zeros((2**bits, 2))
        self.priors = np.tile([1.0, 0.0], (_ROWS, 1))
        self.moments = np.zeros((_ROWS, 5))


@compiled
def _row_of(moments: np.ndarray, key: float) -> int:
    """Return a numeric field's row in the hash table `moments`, or -1 if there is no room."""
    for probe in range(_MAX_PROBES):
        row = (int(key) + probe) % len(moments)
        if moments[row, 0] == key + 1 or moments[row, 0] == 0:
            return row
    return -1


@compiled
def _observe(moments: np.ndarray, entries: np.ndarray) -> None:
    """Update the moments. An outlier is clipped, and one that repeats exactly is skipped as a sentinel."""
    for key, value, _, _ in entries:
        row = -1 if math.isnan(value) else _row_of(moments, key)
        if row < 0:
            continue
        count = min(moments[row, 1] + 1, _REMEMBERED)
        shift = value - moments[row, 2]
        deviation = math.sqrt(moments[row, 3])
        if (count == _FEW + 2 or count == 3 * _FEW) and 0 < _DWARFED * abs(value) < deviation:
            # The first values could not be checked for outliers, and one may have been a sentinel. So restart
            # the moments.
            count = 1.0
        elif count > _FEW and 0 < deviation * (_OUTLIER if count > _ENOUGH else _GROSS) < abs(shift):
            if abs(shift) > 4 * _OUTLIER * deviation and value and value == moments[row, 4]:
                continue
            moments[row, 4] = value
            shift = math.copysign(_OUTLIER * deviation, shift)
        moments[row, 0] = key + 1
        moments[row, 1] = count
        moments[row, 2] = value if count == 1 else moments[row, 2] + shift / count
        moments[row, 3] = (1 - 1 / count) * (moments[row, 3] + shift * shift / count)


@compiled
def _standardized(moments: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Return each entry's feature, times its scale. A category is 1, as is a quantity that never varied."""
    values = np.abs(entries[:, SCALE])
    for index in range(len(entries)):
        value = entries[index, QUANTITY]
        row = -1 if math.isnan(value) else _row_of(moments, entries[index, KEY])
        if row >= 0 and moments[row, 3] > 0:
            values[index] *= min(max((value - moments[row, 2]) / math.sqrt(moments[row, 3]), -_CLIP), _CLIP)
    return values


@inlined
def _squared_scales(entries: np.ndarray, start: int, end: int) -> float:
    total = 0.0
    for index in range(start, end):
        total += entries[index, SCALE] ** 2
    return total


@inlined
def _product(context_key: float, item_key: float, rows: int) -> tuple[int, float]:
    """Hash a pair of entries to a row and a sign, by SplitMix64. Stored models depend on this."""
    mixed = (np.uint64(context_key) << np.uint64(32)) | np.uint64(item_key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return int(np.int64(mixed & np.uint64(rows - 1))), 1.0 - 2.0 * float(mixed >> np.uint64(63))


@inlined
def _prior_row(context_field: float, item_field: float, rows: int) -> int:
    """Return the row in `priors` for a pair of fields.

    Field 0 means any field. Row 0 is reserved for the factor that all fields share.
    """
    return 1 + (int(context_field) * 40_503 + int(item_field)) % (rows - 1)


@compiled
def _prior_factors(priors: np.ndarray, context: np.ndarray, item_field: float) -> np.ndarray:
    """Return the factor on the prior precision of each context entry's product with that item field."""
    factors = np.full(len(context), priors[0, 0] * priors[_prior_row(0, item_field, len(priors)), 0])
    for i in range(len(context)):
        factors[i] *= priors[_prior_row(context[i, FIELD], 0, len(priors)), 0]
        factors[i] *= priors[_prior_row(context[i, FIELD], item_field, len(priors)), 0]
    return factors


@compiled
def _predict(
    table: np.ndarray,
    priors: np.ndarray,
    moments: np.ndarray,
    context: np.ndarray,
    items: np.ndarray,
    ends: np.ndarray,
    explained: float,
) -> np.ndarray:
    context_values = _standardized(moments, context)
    item_values = _standardized(moments, items)
    plain = np.count_nonzero(context[:, SCALE] > 0)
    context_size = _squared_scales(context, 0, len(context))
    factors = {items[0, FIELD]: _prior_factors(priors, context, items[0, FIELD])}
    effects = np.empty((2, len(ends)))
    start = 0
    for item, end in enumerate(ends):
        even_precision = context_size * _squared_scales(items, start, end) / explained
        mean = 0.0
        variance = 0.0
        for j in range(start, end):
            if items[j, FIELD] not in factors:
                factors[items[j, FIELD]] = _prior_factors(priors, context, items[j, FIELD])
            factor = factors[items[j, FIELD]]
            for i in range(len(context) if items[j, SCALE] > 0 else plain):
                row, sign = _product(context[i, KEY], items[j, KEY], len(table))
                value = sign * context_values[i] * item_values[j]
                weighted = value / (even_precision * factor[i] + table[row, 1])
                mean += table[row, 0] * weighted
                variance += value * weighted
        effects[0, item] = mean
        effects[1, item] = math.sqrt(variance)
        start = end
    return effects


@compiled
def _update(
    table: np.ndarray,
    priors: np.ndarray,
    moments: np.ndarray,
    context: np.ndarray,
    item: np.ndarray,
    target: float,
    weight: float,
    target_variance: float,
    forgetting: float,
    explained: float,
) -> float:
    """Make a diagonal Kalman step on the weights and an AdaGrad step on the priors.

    Returns the prediction from before the update.
    """
    context_values = _standardized(moments, context)
    item_values = _standardized(moments, item)
    plain = np.count_nonzero(context[:, SCALE] > 0)
    partners = np.where(item[:, SCALE] > 0, len(context), plain)
    even_precision = (
        _squared_scales(context, 0, len(context)) * _squared_scales(item, 0, len(item)) / explained
    )
    rows = np.empty(partners.sum(), np.int64)
    values, prior_precisions, variances, means = np.empty((4, len(rows)))
    at = 0
    for j in range(len(item)):
        factors = _prior_factors(priors, context[: partners[j]], item[j, FIELD])
        for i in range(partners[j]):
            rows[at], sign = _product(context[i, KEY], item[j, KEY], len(table))
            values[at] = sign * context_values[i] * item_values[j]
            prior_precisions[at] = even_precision * factors[i]
            variances[at] = 1 / (prior_precisions[at] + table[rows[at], 1])
            means[at] = table[rows[at], 0] * variances[at]
            at += 1
    prediction = (means * values).sum()
    error = target - prediction if weight else target
    total = 1 / (weight or 1.0) + (variances * values**2).sum()

    for at, row in enumerate(rows):
        if weight:
            others = max(total - variances[at] * values[at] ** 2, 1 / weight)
            table[row, 1] = forgetting * table[row, 1] + values[at] ** 2 / others
        mean = means[at] + variances[at] * values[at] * error / total
        table[row, 0] = mean * (prior_precisions[at] + table[row, 1])
    if target_variance > 0:
        # The squared error's slope in the logarithm of each weight's prior precision.
        slopes = error / target_variance * values * means * variances * prior_precisions
        _adapt(priors, context, item, partners, slopes)
    return prediction


@compiled
def _adapt(
    priors: np.ndarray, context: np.ndarray, item: np.ndarray, partners: np.ndarray, slopes: np.ndarray
) -> None:
    """Widen the priors of fields whose weights predicted this reward well, and narrow the others."""
    gradients = {0: slopes.sum()}
    at = 0
    for j in range(len(item)):
        for i in range(partners[j]):
            for pair in (
                (context[i, FIELD], item[j, FIELD]),
                (context[i, FIELD], 0.0),
                (0.0, item[j, FIELD]),
            ):
                row = _prior_row(pair[0], pair[1], len(priors))
                gradients[row] = gradients.get(row, 0.0) + slopes[at]
            at += 1
    for row, gradient in gradients.items():
        priors[row, 1] += gradient**2
        factor = priors[row, 0] * math.exp(
            -_PRIOR_RATE * gradient / math.sqrt(_PRIOR_DAMPING + priors[row, 1])
        )
        priors[row, 0] = min(max(factor, 1 / _MAX_PRIOR_FACTOR), _MAX_PRIOR_FACTOR)
