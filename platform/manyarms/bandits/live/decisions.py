"""Making a decision or a ranking and logging it, or giving the logged one again."""

import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.live import contexts, policies, queries
from manyarms.bandits.live.ledger import Ledger
from manyarms.bandits.live.retention import INTERVAL_SECONDS
from manyarms.bandits.live.slots import Choice, Slot, checked_slots, fill
from manyarms.bandits.live.store import DecisionRow
from manyarms_models import checks
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.exploration import as_mask
from manyarms_models.bandits.features import Item, ItemCache
from manyarms_models.bandits.items import ItemBandit, Ranking, draw, position_probabilities
from manyarms_models.bandits.linear import ParametricBandit
from manyarms_models.bandits.named import Bandit, allowed_mask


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


class Request(NamedTuple):
    """What every call that decides has in common."""

    now: float
    event_id: str | None
    defer: bool


@dataclass
class _Version:
    """An item as it was given, and its row in `items` once it has one."""

    fields: dict[str, Any]
    row: int | None = None


class Decider:
    """Decides with a ledger's bandit. Each answer is in the store before it is returned."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.forget_items()

    def forget_items(self) -> None:
        """Look up each item's row again when it is next on offer."""
        self._items: ItemCache[_Version] = ItemCache()
        self._items_renewed = -math.inf

    def decide(self, x: Any, allowed: Any, request: Request) -> Decision:
        ledger = self._ledger
        bandit = ledger.bandit
        if request.event_id is not None and (logged := ledger.store.event(request.event_id)):
            return Decision(request.event_id, logged[0].arm, logged[0].propensity)
        if isinstance(bandit, ItemBandit):
            raise ValueError(
                "An ItemBandit chooses among the items that it is given. Call rank(context, items)."
            )
        if isinstance(allowed, Iterable) and iter(allowed) is allowed:
            allowed = list(allowed)
        if isinstance(bandit, ParametricBandit):
            return self._decide_among_rows(bandit, x, allowed, request)

        context = contexts.checked(x, bandit)
        mask = allowed_mask(bandit, allowed)
        probabilities = bandit.probabilities(context, mask)
        id = ledger.new_ids(1)
        baseline = self._follows_baseline(id)
        if share := ledger.options.baseline_share:
            slot = Slot(None, None, np.ones(len(bandit.arms), bool), _first_allowed(bandit, allowed, mask))
            ((index, probabilities),) = fill(
                [slot], lambda *_: probabilities, [ledger.uniform(id)], share, baseline
            )
        else:
            index = draw(probabilities, ledger.uniform(id))
        row = DecisionRow(
            id,
            request.now,
            ledger.policy,
            bandit.arms[index],
            float(probabilities[index]),
            None if mask is None else np.packbits(mask).tobytes(),
            contexts.packed(context),
            baseline=baseline,
            active=not request.defer,
            event=request.event_id,
        )
        with ledger.writing():
            ledger.store.add_decisions([row])
        ledger.totals.add_event(id, 1, baseline, request.defer)
        return Decision(request.event_id or id, row.arm, row.propensity)

    def rank(self, context: Any, items: Sequence[Item], slots: Any, request: Request) -> Ranking:
        ledger = self._ledger
        if request.event_id is not None and (logged := ledger.store.event(request.event_id)):
            return self._logged_ranking(logged)
        if request.now - self._items_renewed >= INTERVAL_SECONDS:
            self.forget_items()
            self._items_renewed = request.now
        context = policies.checked_context(ledger.bandit, context)
        versions = self._items.lookup(items, _Version)
        candidates = [version.fields for version in versions]
        ids = [item["id"] for item in candidates]
        slots = checked_slots(slots, ids)

        preferences = policies.slot_preferences(
            ledger.bandit, context, candidates, [slot.features for slot in slots]
        )
        first = preferences[0]
        id = ledger.new_ids(len(slots))
        baseline = self._follows_baseline(id)
        choices = fill(
            slots,
            lambda number, left: preferences[number].probabilities(left),
            [ledger.uniform(id + number) for number in range(len(slots))],
            ledger.options.baseline_share,
            baseline,
        )
        order = np.arange(len(ids)) if baseline else np.argsort(-first.scores, kind="stable")
        marginals = self._position_propensities(slots, choices, first.scores)

        with ledger.writing():
            item_rows = [version.row or self._add_item(version.fields, request.now) for version in versions]
            rows = [
                DecisionRow(
                    id + number,
                    request.now,
                    ledger.policy,
                    ids[index],
                    float(probabilities[index]),
                    None if slot.allowed.all() else np.packbits(slot.allowed[order]).tobytes(),
                    "",
                    slot=number,
                    baseline=baseline,
                    active=not request.defer,
                    item=item_rows[index],
                    slot_name=slot.name,
                    slot_features=json.dumps(slot.features) if slot.features else None,
                    position_propensity=marginals[number],
                )
                for number, (slot, (index, probabilities)) in enumerate(zip(slots, choices, strict=True))
            ]
            of_first_slot = choices[0].probabilities[order]
            rows[0] = rows[0]._replace(
                context=contexts.packed(context),
                event=request.event_id,
                candidates=np.array(item_rows, queries.ITEM_ROW)[order].tobytes(),
                probabilities=zlib.compress(of_first_slot.astype("<f8").tobytes(), 1, 9),
            )
            ledger.store.add_decisions(rows)
        for version, row in zip(versions, item_rows, strict=True):
            version.row = row
        ledger.totals.add_event(id, len(rows), baseline, request.defer)
        return _ranking(rows, [ids[index] for index in order.tolist()], of_first_slot.tolist())

    def _decide_among_rows(
        self, bandit: ParametricBandit, x: Any, allowed: Any, request: Request
    ) -> Decision:
        """The rows are logged as items whose ids are their indices."""
        if bandit.encoding is not None:
            x = bandit.encoding.encode(x)
        vectors = checks.as_features("items", x, bandit.features, (2,))
        items = [{"id": index, "features": vector} for index, vector in enumerate(vectors.tolist())]
        mask = as_mask(allowed, (1, len(items)), range(len(items)).index)
        excluded = [] if mask is None else np.flatnonzero(~mask[0]).tolist()
        ranking = self.rank(None, items, [{"excluded": excluded}], request)
        return Decision(ranking.id, ranking.items[0], ranking.propensities[0])

    def _follows_baseline(self, id: int) -> bool:
        share = self._ledger.options.baseline_share
        return bool(share) and self._ledger.uniform(id, b"baseline") < share

    def _position_propensities(
        self, slots: list[Slot], choices: list[Choice], scores: np.ndarray
    ) -> list[float | None]:
        """Each choice's probability whatever filled the other slots, where that has a closed form."""
        bandit = self._ledger.bandit
        known: list[float | None] = [float(choices[0].probabilities[choices[0].item])]
        alike = all(slot.features == slots[0].features and slot.allowed.all() for slot in slots[1:])
        if len(slots) == 1 or not (alike and slots[0].allowed.all() and isinstance(bandit, ItemBandit)):
            return known + [None] * (len(slots) - 1)
        share = self._ledger.options.baseline_share
        by_slot = position_probabilities(scores, len(slots), bandit.epsilon) * (1 - share)
        by_slot[range(len(slots)), [slot.baseline for slot in slots]] += share
        return [min(1.0, float(by_slot[number, choice.item])) for number, choice in enumerate(choices)]

    def _add_item(self, fields: dict[str, Any], now: float) -> int:
        text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        return self._ledger.store.add_item(hashlib.blake2b(text.encode(), digest_size=16).digest(), text, now)

    def _logged_ranking(self, rows: list[DecisionRow]) -> Ranking:
        first = rows[0]
        if first.candidates is None or first.probabilities is None:  # it came from `decide`
            return _ranking(rows, [first.arm], [first.propensity])
        item_rows = queries.item_rows(first.candidates)
        items = queries.read_items(self._ledger.store.db, item_rows)
        probabilities = np.frombuffer(zlib.decompress(first.probabilities), "<f8").tolist()
        return _ranking(rows, [items[row]["id"] for row in item_rows], probabilities)


def _ranking(rows: list[DecisionRow], ids: list[Any], probabilities: list[float]) -> Ranking:
    id = rows[0].event or rows[0].id
    by_id = dict(zip(ids, probabilities, strict=True))
    return Ranking([row.arm for row in rows], [row.propensity for row in rows], id, by_id)


def _first_allowed(bandit: Bandit, allowed: Any, mask: np.ndarray | None) -> int:
    """The arm that the caller's own order puts first."""
    if isinstance(allowed, list | tuple) and not isinstance(allowed[0], bool | np.bool_ | list):
        return bandit.arms.index(allowed[0])
    return 0 if mask is None else int(mask.argmax())
