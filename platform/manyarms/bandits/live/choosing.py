"""Making a decision or a ranking, as rows that are ready for the log."""

import hashlib
import json
import secrets
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.live.calls import Decide, Rank, checked_name
from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.records import DecisionRow, Head, pack_context
from manyarms.bandits.live.slots import Choice, Slot, checked_slots, fill
from manyarms.bandits.live.tally import MAX_COMPARED_ARMS
from manyarms.bandits.live.units import find_unit
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.base import Context, Scores
from manyarms_models.bandits.features import Item, ItemCache


class Decision(NamedTuple):
    """What `decide` chose.

    Attributes:
        id: What `reward` knows the decision by: the `event_id`, or else a whole number.
        arm: The arm to play. For a `ParametricBandit` it is the index of a row.
        propensity: The probability that this arm had of being chosen.
    """

    id: Any
    arm: Arm
    propensity: float


@dataclass(slots=True)
class ItemVersion:
    """One version of an item's fields.

    `id` is its row in `items`, known to exist while `stamp` is current.
    """

    fields: dict[str, Any]
    id: int = 0
    stamp: tuple[int, float] | None = None


class Draft(NamedTuple):
    """An event that is decided but not yet logged, so it has no id, time or item row ids.

    Attributes:
        rows: A decision for each slot.
        candidates: The items, in the order of preference. A choice among the bandit's arms has none.
        shown: The item in each slot.
        probabilities: Each candidate's probability of filling the first slot.
        unit_field: The context field that held the user's id, or `unit` if that argument did.
    """

    rows: list[DecisionRow]
    candidates: list[ItemVersion]
    shown: list[ItemVersion]
    probabilities: list[float]
    unit_field: str | None


class Chooser:
    """Decides with a learner's policy. It writes nothing."""

    def __init__(self, head: Head, *, shared: bool) -> None:
        self.items: ItemCache[ItemVersion] = ItemCache()
        # A draw depends only on a key and a count, so no random state is stored. Each replica has a key.
        self._key = secrets.token_bytes(16) if shared else head.salt.encode()
        self._count = head.next_id

    def draft(self, call: Decide | Rank, learner: Learner, head: Head) -> Draft:
        checked_name("event_id", call.event_id)
        if isinstance(call, Rank):
            context = learner.policy.check_context(call.context)
            draft = self._among_items(call, context, call.items, call.slots, learner, head)
        else:
            call = call._replace(allowed=list(call.allowed)) if isinstance(call.allowed, Iterator) else call
            context, items, mask = learner.policy.check_decision(call.context, call.allowed)
            if items is None:
                draft = self._among_arms(call, context, mask, learner, head)
            else:
                excluded = [] if mask is None else [item["id"] for item in compress(items, ~mask)]
                draft = self._among_items(call, context, items, [{"excluded": excluded}], learner, head)
        draft.rows[0].context = pack_context(context)
        draft.rows[0].event = call.event_id
        self._count += len(draft.rows)
        return draft

    def _among_arms(
        self, call: Decide, context: Context, mask: np.ndarray | None, learner: Learner, head: Head
    ) -> Draft:
        arms = learner.arms
        probabilities = learner.policy.score(context).probabilities(mask)
        unit, unit_field = find_unit(call.unit, context, head.salt)
        baseline = self._follows_baseline(unit, head)
        slot = Slot(None, None, None, _first_allowed(arms, call.allowed, mask))
        share = head.options.baseline_share
        ((index, probabilities),) = fill([slot], lambda *_: probabilities, self._uniforms(1), share, baseline)
        allowed = None if mask is None else np.packbits(mask).tobytes()
        row = DecisionRow(0, 0.0, learner.version, arms[index], float(probabilities[index]), allowed, "")
        row.baseline = int(baseline)
        row.active = int(not call.defer)
        row.unit = unit
        if row.propensity < 1 and len(arms) <= MAX_COMPARED_ARMS:
            row.probabilities = _packed(probabilities)
        return Draft([row], [], [], [], unit_field)

    def _among_items(
        self,
        call: Decide | Rank,
        context: Context,
        items: Sequence[Item],
        wanted: Any,
        learner: Learner,
        head: Head,
    ) -> Draft:
        versions = self.items.lookup(items, ItemVersion)
        candidates = [version.fields for version in versions]
        slots = checked_slots(wanted, candidates)
        scores = learner.policy.score_slots(context, candidates, [slot.features for slot in slots])
        unit, unit_field = find_unit(call.unit, context, head.salt)
        baseline = self._follows_baseline(unit, head)
        share = head.options.baseline_share
        uniforms = self._uniforms(len(slots))
        choices = fill(slots, lambda slot, left: scores[slot].probabilities(left), uniforms, share, baseline)

        order = np.arange(len(versions)) if baseline else (-scores[0].preferences()).argsort(kind="stable")
        marginals = _position_propensities(slots, choices, scores[0], share)
        rows = [
            DecisionRow(
                0,
                0.0,
                learner.version,
                candidates[index]["id"],
                float(probabilities[index]),
                None if slot.allowed is None else np.packbits(slot.allowed[order]).tobytes(),
                "",
                slot=number,
                baseline=int(baseline),
                active=int(not call.defer),
                slot_name=slot.name,
                slot_features=json.dumps(slot.features) if slot.features else None,
                position_propensity=marginals[number],
                slots=len(slots),
                unit=unit,
            )
            for number, (slot, (index, probabilities)) in enumerate(zip(slots, choices, strict=True))
        ]
        of_first_slot = choices[0].probabilities[order]
        rows[0].probabilities = _packed(of_first_slot)
        ordered = [versions[index] for index in order.tolist()]
        shown = [versions[choice.item] for choice in choices]
        return Draft(rows, ordered, shown, of_first_slot.tolist(), unit_field)

    def _follows_baseline(self, unit: int | None, head: Head) -> bool:
        """Draw whether an event is served the baseline (the caller's order).

        The draw is fixed for each user.
        """
        if not (share := head.options.baseline_share):
            return False
        return (self._uniform(self._count, b"baseline") if unit is None else unit / 2**63) < share

    def _uniforms(self, count: int) -> list[float]:
        return [self._uniform(self._count + slot, b"slot") for slot in range(count)]

    def _uniform(self, number: int, purpose: bytes) -> float:
        digest = hashlib.blake2b(number.to_bytes(8), digest_size=8, key=self._key, person=purpose).digest()
        return (int.from_bytes(digest) >> 12) / 2**52


def _packed(probabilities: np.ndarray) -> bytes:
    compressor = zlib.compressobj(1, wbits=9, memLevel=1)  # a small state is quick to set up
    return compressor.compress(probabilities.astype("<f8").tobytes()) + compressor.flush()


def _first_allowed(arms: tuple[Arm, ...], allowed: Any, mask: np.ndarray | None) -> int:
    """Return the index of the arm that the caller's own order puts first."""
    if isinstance(allowed, list | tuple) and not isinstance(allowed[0], bool | np.bool_ | list):
        return arms.index(allowed[0])
    return 0 if mask is None else int(mask.argmax())


def _position_propensities(
    slots: list[Slot], choices: list[Choice], scores: Scores, share: float
) -> Sequence[float | None]:
    """Return each chosen item's marginal probability of filling its slot, or `None` without a closed form."""
    alike = len(slots) > 1 and all(
        slot.features == slots[0].features and slot.allowed is None for slot in slots
    )
    if not alike or (by_slot := scores.position_probabilities(len(slots))) is None:
        return [float(choices[0].probabilities[choices[0].item])] + [None] * (len(slots) - 1)
    by_slot = by_slot * (1 - share)
    by_slot[range(len(slots)), [slot.baseline for slot in slots]] += share
    return [min(1.0, float(by_slot[number, choice.item])) for number, choice in enumerate(choices)]
