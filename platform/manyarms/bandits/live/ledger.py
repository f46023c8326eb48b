"""One write transaction: new events, and the rules by which rewards count."""

import hashlib
import json
import reprlib
import zlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from manyarms.bandits.live.calls import (
    Activate,
    Call,
    Decide,
    Rank,
    ReusedEventId,
    Reward,
    UnknownEvent,
    checked_name,
    event_key,
)
from manyarms.bandits.live.choosing import Decision, Draft, ItemVersion
from manyarms.bandits.live.decision_log import DecisionLog, Entry, History
from manyarms.bandits.live.records import (
    DEFAULTED,
    DEFERRED,
    ITEM_ID,
    REWARDED,
    WAITING,
    DecisionRow,
    Head,
    Outcome,
    Standing,
    unpack_context,
)
from manyarms_models import checks
from manyarms_models.bandits.base import Policy
from manyarms_models.bandits.exploration import as_costs
from manyarms_models.bandits.items import Ranking

ITEM_RENEWAL_SECONDS = 3600
"""How often an item that stays on offer is marked as in use."""

_SETTLED_PER_TRANSACTION = 2000


class Ledger:
    """Collects what one transaction adds to a log. The head is locked, and is changed in place.

    Attributes:
        now: The store's clock.
    """

    def __init__(self, log: DecisionLog, head: Head, now: float) -> None:
        self.log = log
        self.head = head
        self.now = now
        self._ended_by = head.clocks.ended_by(now, head.options.wait)
        self._events: dict[Any, list[History]] = {}
        self._decisions: list[DecisionRow] = []
        self._outcomes: list[Outcome] = []
        self._offered: list[ItemVersion] = []
        self._stamp = (head.deletions, now // ITEM_RENEWAL_SECONDS)

    def apply(
        self, calls: Sequence[Call], drafts: Sequence[Draft | ValueError | None], policy: Policy
    ) -> list[Any]:
        """Return each call's result, or the `ValueError` that refuses it and leaves the log as it was.

        Args:
            calls: The calls, in order.
            drafts: For each call that decides, its event or why there is none.
            policy: The bandit, whose limit and budget decide which rewards are accepted.
        """
        keys = [event_key(call) for call in calls]
        if given := {key for key in keys if key is not None}:
            self._events = self.log.events(given)
        results: list[Any] = []
        new = [draft for key, draft in zip(keys, drafts, strict=True) if key not in self._events]
        self._offer_items([draft for draft in new if isinstance(draft, Draft)])
        for call, key, draft in zip(calls, keys, drafts, strict=True):
            event = None if key is None else self._events.get(key)
            try:
                if isinstance(call, Decide | Rank):
                    results.append(self._repeat(call, draft, event) if event else self._add(call, draft))
                elif event is None:
                    raise UnknownEvent(
                        f"There is no decision {reprlib.repr(call.id)}. "
                        "Give an event_id, or the whole number that came as `id`."
                    )
                elif isinstance(call, Activate):
                    results.append(self._activate(event))
                else:
                    results.append(self._reward(call, event, policy))
            except ValueError as error:
                results.append(error)
        return results

    def settle(self) -> float:
        """Close a batch of expired reward windows, giving the default reward where none came.

        Return the time at which more windows will need closing.
        """
        head = self.head
        entries = self.log.entries(head.settled, head.next_id - 1, head.sequence, page=8)
        for entry in islice(entries, _SETTLED_PER_TRANSACTION):
            if entry.clock > self._ended_by:
                return max(entry.clock + head.options.wait, min(head.clocks.grace, self.now + 1))
            if entry.state == WAITING:
                self._finish(entry)
            head.settled = entry.id
        return self.now if next(entries, None) else self.now + head.options.wait

    def release_sums(self) -> None:
        """Finalise waiting decisions' partial sums as their rewards, when `combine` stops being `sum`."""
        head = self.head
        for entry in self.log.entries(head.settled, head.next_id - 1, head.sequence):
            if entry.state == WAITING and entry.value is not None:
                self._finish(entry)

    def write(self) -> None:
        """Add the collected rows to the log."""
        self.log.append(self._decisions, self._outcomes)
        self._decisions = []
        self._outcomes = []

    def committed(self) -> None:
        """Remember that the items' rows are in the log, so that later events need not look them up."""
        for item in self._offered:
            item.stamp = self._stamp

    def _offer_items(self, drafts: list[Draft]) -> None:
        stale = {id(item): item for draft in drafts for item in draft.candidates if item.stamp != self._stamp}
        if not stale:
            return
        self._offered = list(stale.values())
        texts = [json.dumps(item.fields, sort_keys=True, separators=(",", ":")) for item in self._offered]
        digests = [hashlib.blake2b(text.encode(), digest_size=16).digest() for text in texts]
        ids = self.log.offer_items(dict(zip(digests, texts, strict=True)), self.head, self.now)
        for item, digest in zip(self._offered, digests, strict=True):
            item.id = ids[digest]

    def _add(self, call: Decide | Rank, draft: Any) -> Decision | Ranking:
        if isinstance(draft, ValueError):
            raise draft
        head = self.head
        rows = draft.rows
        for row in rows:
            row.id = head.next_id + row.slot
            row.time = head.clocks.wall
            row.clock = self.now
        for row, item in zip(rows, draft.shown, strict=False):
            row.item = item.id
        if draft.candidates:
            rows[0].candidates = np.array([item.id for item in draft.candidates], ITEM_ID).tobytes()
        head.next_id += len(rows)
        head.counts[DEFERRED if call.defer else WAITING] += len(rows)
        head.unit_field = draft.unit_field or head.unit_field
        self._decisions += rows
        self._events[rows[0].id] = self._events[call.event_id or rows[0].id] = [
            History(row, []) for row in rows
        ]
        return _answer(call, rows, [item.fields["id"] for item in draft.candidates], draft.probabilities)

    def _repeat(self, call: Decide | Rank, draft: Any, event: list[History]) -> Decision | Ranking:
        """Return the logged answer to a repeated `event_id`. Raise `ReusedEventId` if the request differs."""
        rows = [history.row for history in event]
        first = rows[0]
        ids = []
        probabilities = []
        if first.candidates and first.probabilities:
            item_ids = np.frombuffer(first.candidates, ITEM_ID).tolist()
            items = self.log.items(item_ids)
            ids = [items[id]["id"] for id in item_ids]
            probabilities = np.frombuffer(zlib.decompress(first.probabilities), "<f8").tolist()
        if isinstance(draft, Draft) and (difference := _difference(draft, rows, ids)):
            raise ReusedEventId(
                f"The event_id {reprlib.repr(first.event)} was already used, with {difference}. "
                "Give each request an id of its own."
            )
        return _answer(call, rows, ids or [first.arm], probabilities or [first.propensity])

    def _activate(self, event: list[History]) -> bool:
        if event[0].standing.state != DEFERRED or not self._is_open(event[0].row):
            return event[0].standing.state != DEFERRED
        for history in event:
            before = history.standing
            stands = before.value is not None and self.head.options.combine == "first"
            after = before._replace(state=REWARDED if stands else WAITING)
            history.outcomes.append(self._record(history.row.id, before, after))
        return True

    def _reward(self, call: Reward, event: list[History], policy: Policy) -> bool:
        limit = policy.limit
        key = checked_name("key", call.key)
        low, high = self.head.options.reward_range
        if unmatched := [slot for slot in call.costs if slot not in call.values]:
            raise ValueError(f"Slot {reprlib.repr(unmatched[0])} has a cost, but no reward.")
        rewards = []
        for slot, given in call.values.items():
            if not low <= (value := checks.as_reward(given, limit)) <= high:
                raise ValueError(
                    f"The reward is {value:g}; this store's reward_range is {low:g} to {high:g}."
                )
            cost = call.costs.get(slot)
            if cost is not None:
                cost = checks.number("cost", cost, at_least=0, at_most=limit)
            history = _slot_of(event, slot)
            if cost is None and history.standing.cost is None:
                as_costs(None, 1, policy.budget)  # raises if a budget requires a cost
            rewards.append((history, value, cost))
        return any([self._credit(history, value, cost, key) for history, value, cost in rewards])  # noqa: C419

    def _credit(self, history: History, value: float, cost: float | None, key: str | None) -> bool:
        """Apply one reward, and return whether it counts. A late or extra reward is logged as ignored."""
        head = self.head
        row = history.row
        before = history.standing
        summed = head.options.combine == "sum"
        is_open = self._is_open(row)
        has_reward = before.value is not None and before.state != DEFAULTED
        if summed and key is not None and any(outcome.key == key for outcome in history.outcomes):
            return False
        if not summed and has_reward and value in (before.value, 0):
            if cost is not None and before.cost is None:
                history.outcomes.append(self._record(row.id, before, before._replace(cost=cost)))
            return False

        if is_open and (before.state < REWARDED if summed else not before.value):
            total = value + (before.value or 0.0)
            state = before.state if summed or before.state == DEFERRED else REWARDED
            after = Standing(state, total, cost if before.cost is None else before.cost)
            delay = self.now - row.clock
            usual = delay if delay <= head.options.wait else None  # a longer one comes from an outage
            history.outcomes.append(self._record(row.id, before, after, key, usual))
            return True

        if not any((outcome.ignored, outcome.key) == (value, key) for outcome in history.outcomes):
            head.late += not is_open
            head.extra += is_open
            # The cost was spent, whether or not the reward counts.
            after = before._replace(cost=cost if before.cost is None else before.cost)
            history.outcomes.append(self._record(row.id, before, after, key, ignored=value))
        return False

    def _finish(self, entry: Entry) -> None:
        before = Standing(entry.state, entry.value, entry.cost)
        default = Standing(DEFAULTED, self.head.options.default_reward, entry.cost)
        self._record(entry.id, before, default if entry.value is None else before._replace(state=REWARDED))

    def _is_open(self, row: DecisionRow) -> bool:
        return row.id > self.head.settled and row.clock > self._ended_by

    def _record(
        self,
        decision: int,
        before: Standing,
        after: Standing,
        key: str | None = None,
        delay: float | None = None,
        ignored: float | None = None,
    ) -> Outcome:
        head = self.head
        head.sequence += 1
        head.counts[before.state] -= 1
        head.counts[after.state] += 1
        outcome = Outcome(head.sequence, decision, head.clocks.wall, *after, *before, key, delay, ignored)
        self._outcomes.append(outcome)
        return outcome


def _answer(
    call: Call, rows: list[DecisionRow], ids: list[Any], probabilities: list[float]
) -> Decision | Ranking:
    id = rows[0].event or rows[0].id
    if isinstance(call, Decide):
        return Decision(id, rows[0].arm, rows[0].propensity)
    by_id = dict(zip(ids, probabilities, strict=True))
    return Ranking([row.arm for row in rows], [row.propensity for row in rows], id, by_id)


def _difference(draft: Draft, rows: list[DecisionRow], ids: list[Any]) -> str | None:
    """Say how a logged event differs from a new request. A request may leave out its context and its user."""
    new, old = draft.rows[0], rows[0]
    if {item.fields["id"] for item in draft.candidates} != set(ids):
        return "other items"
    if not ids and new.policy == old.policy and new.allowed != old.allowed:
        return "other arms allowed"
    if new.slots > old.slots:
        return "fewer slots"
    if new.context not in ("{}", old.context) and _comparable(new.context) != _comparable(old.context):
        return "another context"
    if None not in (new.unit, old.unit) and new.unit != old.unit:
        return "another unit"
    return None


def _comparable(stored: bytes | str) -> Any:
    context = unpack_context(stored)
    return context if isinstance(context, dict) else context.tolist()


def _slot_of(event: list[History], slot: Any) -> History:
    """Find a slot by its number or its id."""
    for history in event:
        if slot == (history.row.slot_name if isinstance(slot, str) else history.row.slot):
            return history
    known = [history.row.slot_name or history.row.slot for history in event]
    raise ValueError(f"The decision has no slot {reprlib.repr(slot)}. Its slots are {reprlib.repr(known)}.")
