"""The compiled loops of the item bandit. Variances are in units of the reward's variance.

- `entries` has rows of a hash, a quantity or NaN for a category, and the hash of the field.
- `table` has a row for each hashed weight: its posterior's mean times its precision, and the precision that
  rewards have added to the prior's. In that form a change of prior takes effect at once.
- `priors` has hashed rows of a factor on the prior's precision, and its gradients' sum of squares. A weight's
  prior is the product of four: one for all, one for each of its two fields, and one for that pair of fields.
"""

import math

import numpy as np

from manyarms_models.compiling import compiled, inlined

_CLIP = 3.0
_OUTLIER = 6.0
_OBSERVATIONS_BEFORE_OUTLIERS = 30
_OBSERVATIONS_REMEMBERED = 10_000
_MAX_PROBES = 32
_EXPLAINED = 0.08
"""The share of the reward's variance that the features are at first expected to explain."""
_MAX_PRIOR_FACTOR = 30.0
_PRIOR_RATE = 0.3
_PRIOR_DAMPING = 1e-4


@compiled
def _row_of(moments: np.ndarray, key: float) -> int:
    """A field's row in the hash table of (key + 1, count, mean, variance), or -1 if there is no room."""
    for probe in range(_MAX_PROBES):
        row = (int(key) + probe) % len(moments)
        if moments[row, 0] == key + 1 or moments[row, 0] == 0:
            return row
    return -1


@compiled
def observe(moments: np.ndarray, entries: np.ndarray) -> None:
    """Add the quantities to their fields' running means and variances."""
    for key, value, _ in entries:
        row = -1 if math.isnan(value) else _row_of(moments, key)
        if row >= 0:
            count = min(moments[row, 1] + 1, _OBSERVATIONS_REMEMBERED)
            shift = value - moments[row, 2]
            reach = _OUTLIER * math.sqrt(moments[row, 3])
            if count > _OBSERVATIONS_BEFORE_OUTLIERS and reach > 0:
                shift = min(max(shift, -reach), reach)
            moments[row, 0] = key + 1
            moments[row, 1] = count
            moments[row, 2] += shift / count
            moments[row, 3] = (1 - 1 / count) * (moments[row, 3] + shift * shift / count)


@compiled
def standardized(moments: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Each entry's feature. A category is 1, and so is a quantity that has never varied."""
    values = np.ones(len(entries))
    for index in range(len(entries)):
        key, value, _ = entries[index]
        row = -1 if math.isnan(value) else _row_of(moments, key)
        if row >= 0 and moments[row, 3] > 0:
            values[index] = min(max((value - moments[row, 2]) / math.sqrt(moments[row, 3]), -_CLIP), _CLIP)
    return values


@inlined
def _product(context_key: float, item_key: float, rows: int) -> tuple[int, float]:
    """The row and the sign of a pair of entries, by SplitMix64's finaliser. Stored models depend on it."""
    mixed = (np.uint64(context_key) << np.uint64(32)) | np.uint64(item_key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return int(np.int64(mixed & np.uint64(rows - 1))), 1.0 - 2.0 * float(mixed >> np.uint64(63))


@inlined
def _prior_row(context_field: float, item_field: float, rows: int) -> int:
    """A field of 0 stands for any. Row 0 is the factor for all."""
    return 1 + (int(context_field) * 40_503 + int(item_field)) % (rows - 1)


@compiled
def _prior_factors(priors: np.ndarray, context: np.ndarray, item_field: float) -> np.ndarray:
    """For each entry of the context, the factor on the prior precision of its product with that field."""
    factors = np.full(len(context), priors[0, 0] * priors[_prior_row(0, item_field, len(priors)), 0])
    for i in range(len(context)):
        factors[i] *= priors[_prior_row(context[i, 2], 0, len(priors)), 0]
        factors[i] *= priors[_prior_row(context[i, 2], item_field, len(priors)), 0]
    return factors


@compiled
def predict(
    table: np.ndarray,
    priors: np.ndarray,
    moments: np.ndarray,
    context: np.ndarray,
    items: np.ndarray,
    ends: np.ndarray,
) -> np.ndarray:
    """The mean and the deviation of each item's effect, shaped (2, items). `ends` parts their entries."""
    context_values = standardized(moments, context)
    item_values = standardized(moments, items)
    factors = {items[0, 2]: _prior_factors(priors, context, items[0, 2])}
    effects = np.empty((2, len(ends)))
    start = 0
    for item, end in enumerate(ends):
        even_precision = len(context) * (end - start) / _EXPLAINED
        mean = 0.0
        variance = 0.0
        for j in range(start, end):
            if items[j, 2] not in factors:
                factors[items[j, 2]] = _prior_factors(priors, context, items[j, 2])
            factor = factors[items[j, 2]]
            for i in range(len(context)):
                row, sign = _product(context[i, 0], items[j, 0], len(table))
                value = sign * context_values[i] * item_values[j]
                weighted = value / (even_precision * factor[i] + table[row, 1])
                mean += table[row, 0] * weighted
                variance += value * weighted
        effects[0, item] = mean
        effects[1, item] = math.sqrt(variance)
        start = end
    return effects


@compiled
def update(
    table: np.ndarray,
    priors: np.ndarray,
    moments: np.ndarray,
    context: np.ndarray,
    item: np.ndarray,
    target: float,
    weight: float,
    reward_variance: float,
    forgetting: float,
) -> float:
    """Make a step of a diagonal Kalman filter and one of AdaGrad on the priors. Return the old prediction.

    With a weight of 0, `target` is the change of a target that was learnt before: the means move, and the
    precisions stay as they are.
    """
    context_values = standardized(moments, context)
    item_values = standardized(moments, item)
    shape = (len(item), len(context))
    rows = np.empty(shape, np.int64)
    values = np.empty(shape)
    prior_precisions = np.empty(shape)
    variances = np.empty(shape)
    means = np.empty(shape)
    for j in range(len(item)):
        prior_precisions[j] = rows.size / _EXPLAINED * _prior_factors(priors, context, item[j, 2])
        for i in range(len(context)):
            rows[j, i], sign = _product(context[i, 0], item[j, 0], len(table))
            values[j, i] = sign * context_values[i] * item_values[j]
            variances[j, i] = 1 / (prior_precisions[j, i] + table[rows[j, i], 1])
            means[j, i] = table[rows[j, i], 0] * variances[j, i]
    prediction = (means * values).sum()
    error = target - prediction if weight else target
    total = 1 / (weight or 1.0) + (variances * values**2).sum()

    for j in range(len(item)):
        for i in range(len(context)):
            row = rows[j, i]
            if weight:
                others = max(total - variances[j, i] * values[j, i] ** 2, 1 / weight)
                table[row, 1] = forgetting * table[row, 1] + values[j, i] ** 2 / others
            mean = means[j, i] + variances[j, i] * values[j, i] * error / total
            table[row, 0] = mean * (prior_precisions[j, i] + table[row, 1])
    if reward_variance > 0:
        # The squared error's slope in the logarithm of each weight's prior precision.
        _adapt(priors, context, item, error / reward_variance * values * means * variances * prior_precisions)
    return prediction


@compiled
def _adapt(priors: np.ndarray, context: np.ndarray, item: np.ndarray, slopes: np.ndarray) -> None:
    """Widen the priors of fields whose weights foretold this reward, and narrow those that misled."""
    gradients = {0: slopes.sum()}
    for j in range(len(item)):
        for i in range(len(context)):
            for pair in ((context[i, 2], item[j, 2]), (context[i, 2], 0.0), (0.0, item[j, 2])):
                row = _prior_row(pair[0], pair[1], len(priors))
                gradients[row] = gradients.get(row, 0.0) + slopes[j, i]
    for row, gradient in gradients.items():
        priors[row, 1] += gradient**2
        factor = priors[row, 0] * math.exp(
            -_PRIOR_RATE * gradient / math.sqrt(_PRIOR_DAMPING + priors[row, 1])
        )
        priors[row, 0] = min(max(factor, 1 / _MAX_PRIOR_FACTOR), _MAX_PRIOR_FACTOR)
