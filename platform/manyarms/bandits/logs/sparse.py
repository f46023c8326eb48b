"""What Vowpal Wabbit's text and JSON logs share: sparse features, and actions that have their own."""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manyarms.bandits.logs.log import (
    PROPENSITY_RULE,
    SMALLEST_PROPENSITY,
    Batch,
    Fields,
    FileLog,
    TooManyFeatures,
    slot_frame,
)
from manyarms.errors import InputError
from manyarms.tables.tables import LARGEST
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.features import as_item

_BATCH = 4096
_MAX_OFFERS_PER_BATCH = 2**17
_MAX_FEATURES = 1000
_ROUNDED_ONE = 1.00001  # its probabilities are float32 sums


@dataclass(slots=True)
class Decision:
    """One row. Its context and actions are as the format has them, and are parsed only if used."""

    line: int
    arm: int
    """The action's number, or its place in `actions`."""
    reward: float
    propensity: float
    context: Any
    offered: Sequence[int] = ()
    actions: Sequence[Any] = ()
    slot: int = 0


class SparseLog(FileLog):
    """A reward is minus the cost. Where decisions list their actions, an arm is its place among them, from 0,
    or what the action's feature `arm` calls it."""

    unit = "line"
    has_own_fields = True
    sparse = True

    def __init__(self, path: Path, arm: str | None) -> None:
        super().__init__(path)
        self._arm = arm
        self._noted: dict[str, tuple[int, int]] = {}

    def batches(self, fields: Fields) -> Iterator[Batch]:
        self._noted = {}
        decisions = self._decisions()
        seen: set[str] = set()
        for first in decisions:
            yield self._batch(itertools.chain([first], itertools.islice(decisions, _BATCH - 1)), fields, seen)

    def remarks(self) -> list[str]:
        return [
            f"{count:,} {what} The first is in line {line}." for what, (line, count) in self._noted.items()
        ]

    @abstractmethod
    def _decisions(self) -> Iterator[Decision]:
        """Those that have a label."""

    @abstractmethod
    def _features(self, example: Any) -> Iterable[tuple[str, float]]:
        """The named numbers of a context or an action."""

    @abstractmethod
    def _tree(self, example: Any) -> dict[str, Any]:
        """The same as nested fields."""

    @abstractmethod
    def _id(self, action: Any) -> str:
        """What tells an action from others, wherever it is on offer."""

    def _batch(self, decisions: Iterable[Decision], fields: Fields, seen: set[str]) -> Batch:
        """As far as may be only numbers are kept, since piles of objects keep Python's collector busy."""
        places: dict[Arm, int] = {}
        rows = []
        offered: list[int] = []  # row, place, row, place, ...
        offers = []
        columns = {} if fields.nested else {name: np.zeros(_BATCH) for name in fields.names or ()}
        for row, decision in enumerate(decisions):
            names = self._names(decision) if self._arm and not fields.by_place else None
            arm = places.setdefault(names[decision.arm] if names else decision.arm, len(places))
            rows.append((decision.line, arm, decision.slot, decision.reward, decision.propensity))
            for action in decision.offered:
                offered += row, places.setdefault(names[action] if names else action, len(places))
            if fields.nested:
                offers.append(self._offer(decision, fields))
            elif decision.context and (columns or fields.names is None):
                for name, value in self._features(decision.context):
                    if fields.names is None and name not in columns:
                        columns[name] = np.zeros(_BATCH)
                        self._count_feature(name, seen, decision.line)
                    if name in columns:
                        columns[name][row] += value
            if len(offered) > 2 * _MAX_OFFERS_PER_BATCH:
                break
        lines, arms, slots, rewards, propensities = map(np.array, zip(*rows, strict=True))
        mask = np.zeros((len(rows), len(places)), bool) if offered else None
        if mask is not None:
            mask[offered[::2], offered[1::2]] = True
        return Batch(
            list(places),
            arms,
            rewards,
            propensities,
            pd.DataFrame({name: column[: len(rows)] for name, column in columns.items()}, index=lines),
            mask,
            slot_frame(slots, slots > 0, True) if slots.any() else None,
            pd.DataFrame(offers, columns=["context", "items"]) if offers else None,
        )

    def _offer(
        self, decision: Decision, fields: Fields
    ) -> tuple[dict[str, Any], list[dict[str, Any]] | None]:
        context: dict[str, Any] = {}
        if decision.context and fields.by_place and fields.names is None:
            context = self._tree(decision.context)
        elif decision.context:
            for name, value in self._features(decision.context):
                if fields.names is None or name in fields.names:
                    context[name] = context.get(name, 0.0) + value
        if not (fields.by_place and decision.actions):
            return context, None
        items = []
        copies = Counter[str]()
        ids = self._names(decision) if self._arm else map(self._id, decision.actions)
        for id, action in zip(ids, decision.actions, strict=True):
            copies[id] += 1
            items.append(as_item(id if copies[id] == 1 else f"{id}#{copies[id]}", self._tree(action)))
        return context, items

    def _names(self, decision: Decision) -> list[str]:
        names = [self._name(action, decision.line) for action in decision.actions]
        if len(set(names)) < len(names):
            raise self._fault(decision.line, f"two actions of this decision have the same {self._arm}.")
        return names

    def _name(self, action: Any, line: int) -> str:
        for name, _ in self._features(action):
            key, equals, value = name.partition("=")
            if equals and self._arm in (key, key.partition("^")[2], key.rpartition(".")[2]):
                return value
        problem = f"the action has no feature {self._arm}=NAME, which data.arm asks for."
        raise self._fault(getattr(action, "number", line), problem)

    def _outcome(self, line: int, cost: Any, probability: Any) -> tuple[float, float]:
        """The reward and the propensity."""
        reward = 0.0 - self._number(line, "the cost", cost)
        if (
            not SMALLEST_PROPENSITY
            <= (propensity := self._number(line, "the probability", probability))
            <= _ROUNDED_ONE
        ):
            raise self._fault(line, f"the probability is {probability}; {PROPENSITY_RULE}")
        return reward, min(propensity, 1.0)

    def _number(self, line: int, what: str, given: Any) -> float:
        try:
            if abs(value := float(given)) <= LARGEST and "_" not in str(given):
                return value
        except (ValueError, TypeError, OverflowError):
            pass
        raise self._fault(line, f"{what} is {given!r}; it must be a number within ±{LARGEST:g}.")

    def _count_feature(self, name: str, seen: set[str], line: int) -> None:
        seen.add(name)
        if len(seen) > _MAX_FEATURES:
            problem = f"the log has over {_MAX_FEATURES:,} features. Name those to use in data.context."
            raise TooManyFeatures(f"{self.place(line)}: {problem}")

    def _note(self, line: int, what: str) -> None:
        """Count something for `remarks`. `what` follows the count."""
        first, count = self._noted.get(what, (line, 0))
        self._noted[what] = (first, count + 1)

    def _note_unlabelled(self, line: int) -> None:
        self._note(line, "decision(s) have no label, and were left out.")

    def _fault(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.place(line)}: {problem}")
