"""The slots of a ranking, and filling them with exact propensities."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from manyarms_models.bandits.exploration import sample
from manyarms_models.bandits.features import Item, ItemId, plain_tree
from manyarms_models.bandits.items import MAX_SLOTS
from manyarms_models.settings import Count, checked

_KEYS = ("id", "features", "excluded", "baseline")


class Slot(NamedTuple):
    """One place in a ranking.

    Attributes:
        name: The caller's id for it.
        features: What describes it.
        allowed: A mask of the items that may fill it, or `None` for all.
        baseline: The index of the item that the caller's own order puts here.
    """

    name: str | None
    features: Any
    allowed: np.ndarray | None
    baseline: int


class Choice(NamedTuple):
    """The item chosen for a slot, as an index, and every item's probability given the earlier slots."""

    item: int
    probabilities: np.ndarray


def checked_slots(slots: Any, items: Sequence[Item]) -> list[Slot]:
    """Validate `rank`'s `slots`, and return slots that can each be filled whatever earlier slots take."""
    described = isinstance(slots, list | tuple)
    count = checked("slots", len(slots) if described else slots, Count)
    if count > min(len(items), MAX_SLOTS):
        raise ValueError(
            f"{count} slots are too many: there are {len(items)} item(s), and the limit is {MAX_SLOTS}."
        )
    if not described:
        return [Slot(None, None, None, index) for index in range(count)]

    indices = {item["id"]: index for index, item in enumerate(items)}
    names, features, masks, baselines = map(
        list, zip(*(_described(slot, indices) for slot in slots), strict=True)
    )
    for given in (names, baselines):
        if len(set(given) - {None}) + given.count(None) < count:
            raise ValueError("Two slots have the same id, or the same baseline.")
    for number in sorted(range(count), key=lambda number: masks[number].sum()):
        if baselines[number] is None:
            free = (index for index in np.flatnonzero(masks[number]).tolist() if index not in baselines)
            baselines[number] = next(free, None)
        if baselines[number] is None:
            raise ValueError(f"No item is left for slot {number}. Exclude fewer items.")
    for number in reversed(range(count)):
        if masks[number].sum() <= number:  # the slots before it could take all its items, so reserve one
            for earlier in masks[:number]:
                earlier[baselines[number]] = False
    return list(map(Slot, names, features, [None if mask.all() else mask for mask in masks], baselines))


def fill(
    slots: Sequence[Slot],
    probabilities_of: Callable[[int, np.ndarray | None], np.ndarray],
    uniforms: Sequence[float],
    baseline_share: float,
    follows_baseline: bool,
) -> list[Choice]:
    """Choose an item for each slot in turn.

    Args:
        slots: What to fill.
        probabilities_of: Gives the bandit's probabilities for a slot's number and a mask of its items.
        uniforms: A random number for each slot.
        baseline_share: The probability that `follows_baseline` had of being true.
        follows_baseline: Take the caller's own order.

    Returns:
        The choices. Their probabilities are those of the mixture of the bandit and the baseline.
    """
    share = baseline_share  # the probability that this is the baseline, given the slots so far
    choices: list[Choice] = []
    for number, slot in enumerate(slots):
        left = slot.allowed
        if choices:
            left = np.ones(len(choices[0].probabilities), bool) if left is None else left.copy()
            left[[choice.item for choice in choices]] = False
        probabilities = probabilities_of(number, left)
        index = slot.baseline if follows_baseline else sample(probabilities, uniforms[number])
        if share:
            probabilities = probabilities * (1 - share)
            probabilities[slot.baseline] = min(1.0, probabilities[slot.baseline] + share)
            share = min(1.0, share / probabilities[index]) if index == slot.baseline else 0.0
        choices.append(Choice(index, probabilities))
    return choices


def _described(given: Any, indices: Mapping[ItemId, int]) -> tuple[str | None, Any, np.ndarray, int | None]:
    """Return the id, the features, the mask and any baseline of a slot that was given as a dict."""
    given = plain_tree("slot", given)
    if not isinstance(given, dict) or given.keys() - _KEYS or not isinstance(given.get("id"), str | None):
        raise ValueError(f"A slot is {reprlib.repr(given)}; give a dict with any of {', '.join(_KEYS)}.")
    excluded = given.get("excluded") or []
    if not isinstance(excluded, list) or not all(isinstance(id, str | int) for id in excluded):
        raise ValueError(f"A slot's excluded is {reprlib.repr(excluded)}; give a list of ids.")
    texts = set(map(str, excluded))  # an id that went through JSON or a form may have become text
    allowed = np.array([str(id) not in texts for id in indices]) if texts else np.ones(len(indices), bool)
    if (baseline := given.get("baseline")) is None:
        return given.get("id"), given.get("features"), allowed, None
    if not isinstance(baseline, str | int) or baseline not in indices or not allowed[indices[baseline]]:
        raise ValueError(f"A slot's baseline is {reprlib.repr(baseline)}, which is not among its items.")
    return given.get("id"), given.get("features"), allowed, indices[baseline]
