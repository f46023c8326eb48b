"""The exploration rules that every kind of bandit shares: masks, the ε floor, ties and rankings.

Scores have a row for each decision and a column for each option. An option that is not allowed scores -inf.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, PlainSerializer, WrapValidator
from pydantic_core import PydanticCustomError

from manyarms_models import checks
from manyarms_models.compiling import compiled, in_place

Forgetting = Annotated[float, Field(gt=0, le=1)]
"""The factor by which each new reward discounts the earlier ones."""


def _number_or_auto(value: Any, as_number: Callable[[Any], float]) -> Any:
    if isinstance(value, str) and value.isalpha() and value != "auto":
        raise PydanticCustomError("alpha", 'Input should be a number or "auto"')
    return value if isinstance(value, str) and value == "auto" else as_number(value)


if TYPE_CHECKING:
    Alpha = float | Literal["auto"]
else:  # a union would report each of its members' errors
    _WIDTH = Field(ge=0, le=checks.LARGEST)
    Alpha = Annotated[float, _WIDTH, WrapValidator(_number_or_auto), PlainSerializer(lambda value: value)]


def as_mask(allowed: Any, shape: tuple[int, ...], index: Callable[[Any], int]) -> np.ndarray | None:
    """Convert `allowed` to a boolean mask shaped (decisions, options), or pass `None` through.

    `allowed` may be a list of options, a full mask, or one row of a mask for all decisions.
    """
    if allowed is None:
        return None
    allowed = allowed.numpy(force=True) if hasattr(allowed, "detach") else allowed
    if hasattr(allowed, "iloc") and allowed.index.inferred_type == "string" and _are_flags(allowed):
        allowed = allowed.to_dict()
    if isinstance(allowed, str) or not isinstance(allowed, Iterable):
        raise ValueError(f"allowed is {allowed!r}; give a list, such as [{allowed!r}].")
    if isinstance(allowed, Mapping) and _are_flags(allowed.values()):
        allowed = [option for option, flag in allowed.items() if flag]
    listed = allowed if isinstance(allowed, np.ndarray) else np.array(list(allowed), dtype=object)
    if listed.dtype == bool or (listed.size and _are_flags(listed.flat)):
        mask = listed.astype(bool)
        if mask.shape not in (shape, shape[1:]):
            raise ValueError(f"allowed is a mask of shape {mask.shape}; it must be {shape[1:]} or {shape}.")
    else:
        options = np.atleast_1d(listed).tolist()
        mask = np.zeros(shape[1], bool)
        if len(options) == shape[1] > 2 and all(isinstance(o, int | float) and o in (0, 1) for o in options):
            raise ValueError("allowed looks like a mask of 0s and 1s. Give it as booleans: astype(bool).")
        mask[[index(option) for option in options]] = True
    if not mask.any(axis=-1).all():
        raise ValueError("allowed leaves nothing to choose from.")
    return np.full(shape, mask)


def _are_flags(values: Iterable[Any]) -> bool:
    return all(isinstance(value, bool | np.bool_) for value in values)


def as_costs(costs: Any, rows: int, budget: float | None) -> list[float]:
    """Return each row's cost, or an empty list if none is given or needed."""
    if costs is None and budget is not None:
        raise ValueError("This bandit has a budget, so give each reward's cost. A free choice has cost=0.")
    if costs is None:
        return []
    array = checks.as_values("cost", costs, rows)
    if (array < 0).any():
        raise ValueError(f"A cost is {array.min()}; it must be 0 or more.")
    return array.tolist()


def as_weights(weights: Any, rows: int) -> np.ndarray:
    """Return the weight of each row, from one weight for all or one for each. The default is 1."""
    if weights is None:
        return np.ones(rows)
    array = checks.as_floats("weight", weights)
    if array.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"weight has shape {array.shape}; give one, or one for each of the {rows} row(s).")
    if (array < 0).any():
        raise ValueError(f"A weight is {array.min()}; it must be 0 or more.")
    return np.full(rows, array.reshape(-1))


def masked(scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    return scores if allowed is None else np.where(allowed, scores, -np.inf)


def best_of_each(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Find the highest score in each row, breaking ties at random.

    Args:
        scores: Shaped (decisions, options).
        rng: Breaks ties, and is not used otherwise.

    Returns:
        An option's index for each decision.
    """
    best = _unique_argmax_rows(scores)
    for row in np.flatnonzero(best < 0):
        tied = np.flatnonzero(scores[row] == scores[row].max())
        best[row] = tied[rng.integers(len(tied))]
    return best


def top_of_each(scores: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of each row's `k` highest scores, best first. Ties are broken at random."""
    return np.lexsort((rng.random(scores.shape), -scores))[:, :k]


@in_place
def unique_argmax(values: np.ndarray) -> int:
    """Return the index of the largest value, or -1 if several share it."""
    best = 0
    tied = False
    for i in range(1, len(values)):
        if values[i] > values[best]:
            best = i
            tied = False
        elif values[i] == values[best]:
            tied = True
    return -1 if tied else best


@compiled
def _unique_argmax_rows(values: np.ndarray) -> np.ndarray:
    best = np.empty(len(values), np.int64)
    for row in range(len(values)):
        best[row] = unique_argmax(values[row])
    return best


@in_place
def sample(probabilities: np.ndarray, uniform: float) -> int:
    """Sample an option, given a uniform number in [0, 1). An option with probability 0 is never drawn."""
    chosen = 0
    for option in range(len(probabilities)):
        if probabilities[option] > 0 and uniform >= 0:
            chosen = option
            uniform -= probabilities[option]
    return chosen


@compiled
def greedy_probabilities(scores: np.ndarray) -> np.ndarray:
    """Give all of a row's probability to its best score. Options that tie share it equally."""
    probabilities = np.zeros(scores.shape)
    for row in range(len(scores)):
        best = -np.inf
        tied = 0
        for score in scores[row]:
            tied = 1 if score > best else tied + (score == best)
            best = max(best, score)
        for option in range(scores.shape[1]):
            probabilities[row, option] = (scores[row, option] == best) / tied
    return probabilities


@in_place
def mix_with_uniform(probabilities: np.ndarray, share: float, offsets: np.ndarray) -> None:
    """Spread this share of each row evenly over the options whose offset is not -inf, in place."""
    for row in range(len(offsets)):
        allowed = 0
        for offset in offsets[row]:
            allowed += offset > -np.inf
        for option, offset in enumerate(offsets[row]):
            if offset > -np.inf:
                mixed = (1.0 - share) * probabilities[row, option] + share / allowed
                probabilities[row, option] = min(1.0, mixed)


@compiled
def position_probabilities(scores: np.ndarray, slots: int, epsilon: float) -> np.ndarray:
    """Compute each item's probability of filling each slot, whatever fills the others, as (slots, items).

    Slots are filled in turn, each with the best item left or, with probability ε, any that is left. An item's
    probability depends only on how many better items are left, so a recursion over that count is exact. Items
    that tie share their ranks' probabilities.
    """
    items = len(scores)
    by_rank = np.empty((slots, items))
    for rank in range(min(items, slots + 1)):
        # By number of better items left, the probability that this item is left too.
        better = np.zeros(rank + 2)
        better[rank] = 1.0
        for slot in range(slots):
            left = items - slot
            by_rank[slot, rank] = (1 - epsilon) * better[0] + epsilon / left * better.sum()
            for count in range(rank + 1):
                worse_one_goes = epsilon * max(0, left - 1 - count) / left
                better_one_goes = 1 - epsilon + epsilon * (count + 1) / left
                better[count] = better[count] * worse_one_goes + better[count + 1] * better_one_goes
    for rank in range(slots + 1, items):  # items ranked this low can only be chosen by exploration
        by_rank[:, rank] = by_rank[:, slots]

    order = np.argsort(-scores)
    probabilities = np.empty((slots, items))
    first = 0
    for end in range(1, items + 1):
        if end == items or scores[order[end]] != scores[order[first]]:
            for slot in range(slots):
                shared = by_rank[slot, first:end].mean()
                for rank in range(first, end):
                    probabilities[slot, order[rank]] = shared
            first = end
    return probabilities
