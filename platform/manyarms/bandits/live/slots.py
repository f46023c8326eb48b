"""The slots of a ranking, and filling them with exact propensities."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.features import ItemId, plain_tree
from manyarms_models.bandits.items import MAX_SLOTS, draw

_KEYS = ("id", "features", "excluded", "baseline")


@dataclass
class Slot:
    name: str | None
    features: Any
    allowed: np.ndarray
    baseline: int
    """The index of the item that the caller's own order puts here."""


class Choice(NamedTuple):
    item: int
    """Its index."""
    probabilities: np.ndarray
    """Of every item, given the slots before."""


def checked_slots(slots: int | Sequence[Mapping[str, Any]], ids: Sequence[ItemId]) -> list[Slot]:
    """`rank`'s argument. However the earlier slots are filled, each of these has an item left."""
    count = len(slots) if isinstance(slots, list | tuple) else slots
    if (count := checks.whole_number("slots", count, at_least=1)) > min(len(ids), MAX_SLOTS):
        raise ValueError(
            f"{count} slots are too many: there are {len(ids)} item(s), and the limit is {MAX_SLOTS}."
        )
    if not isinstance(slots, list | tuple):
        everything = np.ones(len(ids), bool)
        return [Slot(None, None, everything, index) for index in range(count)]

    indices = {id: index for index, id in enumerate(ids)}
    checked = [_slot(given, indices) for given in slots]
    names = [slot.name for slot in checked if slot.name is not None]
    taken = [slot.baseline for slot in checked if slot.baseline >= 0]
    if len(set(names)) < len(names) or len(set(taken)) < len(taken):
        raise ValueError("Two slots have the same id, or the same baseline.")
    for number, slot in sorted(enumerate(checked), key=lambda pair: pair[1].allowed.sum()):
        if slot.baseline < 0:
            slot.baseline = next((int(i) for i in np.flatnonzero(slot.allowed) if i not in taken), -1)
            taken.append(slot.baseline)
        if slot.baseline < 0:
            raise ValueError(f"No item is left for slot {number}. Exclude fewer.")
    for number, slot in reversed(list(enumerate(checked))):
        if slot.allowed.sum() <= number:  # the slots before it could take them all
            for earlier in checked[:number]:
                earlier.allowed[slot.baseline] = False
    return checked


def fill(
    slots: Sequence[Slot],
    probabilities_of: Callable[[int, np.ndarray], np.ndarray],
    uniforms: Sequence[float],
    baseline_share: float,
    follows_baseline: bool,
) -> list[Choice]:
    """Choose an item for each slot in turn.

    Args:
        slots: What to fill.
        probabilities_of: From a slot's number and the items that may fill it, the bandit's probabilities.
        uniforms: A random number for each slot.
        baseline_share: The probability that `follows_baseline` had of being true.
        follows_baseline: Take the caller's own order.

    Returns:
        The choices. Their probabilities are those of the bandit and the baseline together.
    """
    left = np.ones(len(slots[0].allowed), bool)
    share = baseline_share  # the probability that this is the baseline, given the slots so far
    choices = []
    for number, slot in enumerate(slots):
        probabilities = probabilities_of(number, left & slot.allowed)
        index = slot.baseline if follows_baseline else draw(probabilities, uniforms[number])
        if share:
            probabilities = probabilities * (1 - share)
            probabilities[slot.baseline] = min(1.0, probabilities[slot.baseline] + share)
            share = min(1.0, share / probabilities[index]) if index == slot.baseline else 0.0
        left[index] = False
        choices.append(Choice(index, probabilities))
    return choices


def _slot(given: Any, indices: Mapping[ItemId, int]) -> Slot:
    given = plain_tree("slot", given)
    if not isinstance(given, dict) or given.keys() - _KEYS or not isinstance(given.get("id"), str | None):
        raise ValueError(f"A slot is {reprlib.repr(given)}; give a dict with any of {', '.join(_KEYS)}.")
    excluded = given.get("excluded") or []
    if not isinstance(excluded, list) or not all(isinstance(id, str | int) for id in excluded):
        raise ValueError(f"A slot's excluded is {reprlib.repr(excluded)}; give a list of ids.")
    allowed = np.ones(len(indices), bool)
    allowed[[indices[id] for id in excluded if id in indices]] = False
    baseline = given.get("baseline")
    if baseline is None:
        return Slot(given.get("id"), given.get("features"), allowed, -1)
    if not isinstance(baseline, str | int) or baseline not in indices or not allowed[indices[baseline]]:
        raise ValueError(f"A slot's baseline is {reprlib.repr(baseline)}, which is not among its items.")
    return Slot(given.get("id"), given.get("features"), allowed, indices[baseline])
