"""What Vowpal Wabbit's text and JSON logs share: sparse features, and actions that have their own."""

import itertools
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from manyarms.bandits.logs.files import FileLog
from manyarms.bandits.logs.log import (
    PROPENSITY_RULE,
    SMALLEST_PROPENSITY,
    Batch,
    Fields,
    Log,
    slot_frame,
    unit_hashes,
)
from manyarms.errors import InputError
from manyarms.tables.files import MAX_LINE, File, text_blocks
from manyarms.tables.tables import LARGEST
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.features import as_item, as_text, merged

MAX_FEATURES = 1000
ROUNDED_ONE = 1.00001  # Vowpal Wabbit's probabilities are sums in float32

_BATCH = 4096
_SURVEYED = 100
_MAX_OFFERS_PER_BATCH = 2**17
_TO_LAST_BLANK_LINE = re.compile(rb"(?s).*\n[ \t]*\n")


class TooManyFeatures(InputError):
    """Raised when the log's contexts have too many distinct features to give each a column."""


def require_few_features(count: int, log: Log, line: int) -> None:
    if count > MAX_FEATURES:
        problem = f"the log has over {MAX_FEATURES:,} features. Name those to use in data.context."
        raise TooManyFeatures(f"{log.place(line)}: {problem}")


@dataclass(slots=True)
class ParsedRow:
    """One decision of a log. Its context and actions stay in the file's format until they are needed.

    Attributes:
        arm: The action's number, or its place in `actions`.
        count: How many decisions it stands for.
    """

    line: int
    arm: int
    reward: float
    propensity: float
    context: Any
    offered: Sequence[int] = ()
    actions: Sequence[Any] = ()
    slot: int = 0
    slot_features: dict[str, Any] | None = None
    count: float = 1.0


class SparseLog(FileLog):
    """The base class of Vowpal Wabbit's logs, which have sparse features. A reward is the negated cost.

    Where a decision lists its actions, the arm is the action's index in that list, from 0. If `arm` is given,
    the arm is instead the value of the action's feature of that name.
    """

    unit = "line"
    has_own_fields = True
    sparse = True
    notes: dict[str, tuple[int, int]]

    def __init__(self, path: File, arm: str | None) -> None:
        super().__init__(path)
        self._arm = arm

    def batches(self, fields: Fields) -> Iterator[Batch]:
        self.notes = {}
        for line, block in self._blocks():
            if (batch := self._plain_batch(line, block, fields)) is not None:
                yield batch
                continue
            decisions = self._decisions(_numbered(block, line))
            for first in decisions:
                yield self._batch(itertools.chain([first], itertools.islice(decisions, _BATCH - 1)), fields)

    @cached_property
    def field_names(self) -> list[str]:
        self.notes = {}
        with closing(self._blocks(2**16)) as blocks:
            decisions = (each for line, block in blocks for each in self._decisions(_numbered(block, line)))
            contexts = [each.context for each in itertools.islice(decisions, _SURVEYED) if each.context]
        return list(
            {name.partition("=")[0]: None for context in contexts for name, _ in self._features(context)}
        )

    @abstractmethod
    def _decisions(self, lines: Iterable[tuple[int, str]]) -> Iterator[ParsedRow]:
        """Yield the decisions that have a label."""

    @abstractmethod
    def _features(self, example: Any) -> Iterable[tuple[str, float]]:
        """Return the features of a context or an action, as (name, value) pairs."""

    @abstractmethod
    def _tree(self, example: Any) -> dict[str, Any]:
        """Return the features of a context or an action, as a nested dict."""

    @abstractmethod
    def _id(self, action: Any) -> str:
        """Return an id for an action that is the same in every decision that offers it."""

    def _plain_batch(self, line: int, block: bytes, fields: Fields) -> Batch | None:
        """Parse a whole block at once, or return `None` if it must be read a decision at a time."""
        return None

    def _own_name(self, field: str) -> str:
        """Translate a field name from the settings to the name that `_features` gives it."""
        return field

    def _blocks(self, size: int | None = None) -> Any:
        """Yield blocks of whole decisions, each with the number of its first line."""
        line = 1
        held = b""
        for block in text_blocks(self.path, size):
            held += block
            end = len(held)
            if self.splits_at_blank_lines and end < MAX_LINE:
                end = found.end() if (found := _TO_LAST_BLANK_LINE.match(held)) else 0
            if end:
                yield line, held[:end]
                line += held.count(b"\n", 0, end)
                held = held[end:]
        if held:
            yield line, held

    def _batch(self, decisions: Iterable[ParsedRow], fields: Fields) -> Batch:
        """Collect rows into a batch. It keeps few Python objects, since many slow the garbage collector."""
        places: dict[Arm, int] = {}
        rows = []
        offered: list[int] = []  # row, place, row, place, ...
        offers = []
        users = []
        wanted = {} if fields.nested else {self._own_name(name): name for name in fields.names or ()}
        columns = {name: np.zeros(_BATCH) for name in wanted}
        for row, decision in enumerate(decisions):
            names = self._names(decision) if self._arm and not fields.by_place else None
            arm = places.setdefault(names[decision.arm] if names else decision.arm, len(places))
            rows.append(
                (decision.line, arm, decision.slot, decision.reward, decision.propensity, decision.count)
            )
            for action in decision.offered:
                offered += row, places.setdefault(names[action] if names else action, len(places))
            if fields.unit:
                users.append(self._user(decision, self._own_name(fields.unit)))
            if fields.nested:
                offers.append(self._offer(decision, fields))
            elif decision.context and (columns or fields.names is None):
                for name, value in self._features(decision.context):
                    if fields.names is None and name not in columns:
                        require_few_features(len(columns) + 1, self, decision.line)
                        columns[name] = np.zeros(_BATCH)
                    if name in columns:
                        columns[name][row] += value
            if len(offered) > 2 * _MAX_OFFERS_PER_BATCH:
                break
        lines, arms, slots, rewards, propensities, counts = map(np.array, zip(*rows, strict=True))
        mask = np.zeros((len(rows), len(places)), bool) if offered else None
        if mask is not None:
            mask[offered[::2], offered[1::2]] = True
        context = {wanted.get(name, name): column[: len(rows)] for name, column in columns.items()}
        return Batch(
            list(places),
            arms,
            rewards,
            propensities,
            pd.DataFrame(context, index=lines),
            mask,
            slot_frame(slots, slots > 0, True) if slots.any() else None,
            pd.DataFrame(offers, columns=["context", "items"]) if offers else None,
            units=unit_hashes(pd.Series(users, lines)) if users else None,
            counts=counts if (counts != 1).any() else None,
        )

    def _offer(
        self, decision: ParsedRow, fields: Fields
    ) -> tuple[dict[str, Any], list[dict[str, Any]] | None]:
        context = self._context(decision.context, fields) if decision.context else {}
        if not fields.by_place:
            return context, None
        slot = [{"slot": decision.slot_features}] if decision.slot_features else []
        return merged([context, *slot]), self._items(decision)

    def _context(self, example: Any, fields: Fields) -> dict[str, Any]:
        if fields.by_place and fields.names is None:
            return self._tree(example)
        context: dict[str, Any] = {}
        for name, value in self._features(example):
            if fields.names is None or name in fields.names:
                context[name] = context.get(name, 0.0) + value
        return context

    def _items(self, decision: ParsedRow) -> list[dict[str, Any]]:
        items = []
        copies = Counter[str]()
        ids = self._names(decision) if self._arm else map(self._id, decision.actions)
        for id, action in zip(ids, decision.actions, strict=True):
            copies[id] += 1
            items.append(as_item(id if copies[id] == 1 else f"{id}#{copies[id]}", self._tree(action)))
        return items

    def _user(self, decision: ParsedRow, unit: str) -> str:
        for name, value in self._features(decision.context) if decision.context else ():
            key, equals, text = name.partition("=")
            if key == unit:
                return text if equals else as_text(name, value)
        return ""

    def _names(self, decision: ParsedRow) -> list[str]:
        names = [self._name(action) for action in decision.actions]
        if len(set(names)) < len(names):
            raise self._fault(decision.line, f"two actions of this decision have the same {self._arm}.")
        return names

    def _name(self, action: Any) -> str:
        for name, _ in self._features(action):
            key, equals, value = name.partition("=")
            if equals and self._arm in (key, key.partition("^")[2], key.rpartition(".")[2]):
                return value
        raise self._fault(
            action.number, f"the action has no feature {self._arm}=NAME, which data.arm asks for."
        )

    def _outcome(self, line: int, cost: Any, probability: Any) -> tuple[float, float]:
        """Return the reward and the propensity."""
        reward = 0.0 - self._number(line, "the cost", cost)
        propensity = self._number(line, "the probability", probability)
        if not SMALLEST_PROPENSITY <= propensity <= ROUNDED_ONE:
            raise self._fault(line, f"the probability is {probability}; {PROPENSITY_RULE}")
        return reward, min(propensity, 1.0)

    def _number(self, line: int, what: str, given: Any) -> float:
        try:
            if abs(value := float(given)) <= LARGEST and "_" not in str(given):
                return value
        except (ValueError, TypeError, OverflowError):
            pass
        raise self._fault(line, f"{what} is {given!r}; it must be a number within ±{LARGEST:g}.")

    def _note(self, line: int, what: str) -> None:
        """Count an irregular line in `notes`. The user's warning is the count followed by `what`."""
        count, first = self.notes.get(what, (0, line))
        self.notes[what] = (count + 1, first)

    def _note_unlabelled(self, line: int) -> None:
        self._note(line, "decision(s) have no label, and were left out.")

    def _fault(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.place(line)}: {problem}")

    def _unsupported(self, line: int, what: str) -> InputError:
        return self._fault(
            line, f"this is a log of {what}, which cannot be evaluated. Logs of arms and of slots can."
        )


def _numbered(block: bytes, first: int) -> Iterator[tuple[int, str]]:
    return enumerate(block.decode().split("\n")[:-1], first)
