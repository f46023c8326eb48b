"""Filling slots one after another, each with the best item left or, with probability ε, any that is left."""

import numpy as np

from manyarms_models.bandits.exploration import greedy_probabilities, masked, mix_with_uniform
from manyarms_models.compiling import compiled


def slot_probabilities(scores: np.ndarray, left: np.ndarray, epsilon: float) -> np.ndarray:
    """Return each item's probability of filling the next slot, where `left` marks those that may."""
    probabilities = greedy_probabilities(masked(scores, left)[None])
    mix_with_uniform(probabilities, epsilon, left[None])
    return probabilities[0]


def draw(probabilities: np.ndarray, uniform: float) -> int:
    """Draw an index from the probabilities, given a uniform number in [0, 1)."""
    bounds = probabilities.cumsum()
    return int(bounds.searchsorted(uniform * bounds[-1], "right"))


@compiled
def position_probabilities(scores: np.ndarray, slots: int, epsilon: float) -> np.ndarray:
    """Compute each item's probability of filling each slot, whatever fills the others, as (slots, items).

    An item's fate depends only on how many better ones are left, so a recursion over that count is exact.
    Items that tie share their ranks' probabilities.
    """
    items = len(scores)
    by_rank = np.empty((slots, items))
    for rank in range(min(items, slots + 1)):
        better = np.zeros(rank + 2)  # the probability that it is still left, with this many better items
        better[rank] = 1.0
        for slot in range(slots):
            left = items - slot
            by_rank[slot, rank] = (1 - epsilon) * better[0] + epsilon / left * better.sum()
            for count in range(rank + 1):
                worse_one_goes = epsilon * max(0, left - 1 - count) / left
                better_one_goes = 1 - epsilon + epsilon * (count + 1) / left
                better[count] = better[count] * worse_one_goes + better[count + 1] * better_one_goes
    for rank in range(slots + 1, items):  # none of these is ever the best that is left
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
