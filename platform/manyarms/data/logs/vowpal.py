"""Vowpal Wabbit's text formats for logged decisions, `--cb` and `--cb_adf`. A reward is minus the cost."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from manyarms.data.files import digest, numbered_lines, text_chunks
from manyarms.data.logs.log import PROPENSITY_RULE, SMALLEST_PROPENSITY, Batch, Fields, Log
from manyarms.data.tables import LARGEST
from manyarms.errors import InputError
from manyarms_models.linear import Arm

Dialect = Literal["cb", "cb_adf"]

_BATCH = 4096
_MAX_FEATURES = 1000
_LABELLED = re.compile(r"^[^|\n]*?\d:[^|\n]*\|", re.MULTILINE)
_SHARED = re.compile(r"^[ \t]*shared\b", re.MULTILINE)
_BARE = re.compile(r"^[^|:\n]*\|", re.MULTILINE)


def dialect_of(path: Path) -> Dialect | None:
    """Which of the two formats a file starts like, if either."""
    with closing(text_chunks(path)) as chunks:
        head = next(chunks, "").strip()
    if not (labelled := _LABELLED.search(head)):
        return None
    if "propensity" in head[: labelled.start()].lower() and not _SHARED.match(head):
        return None  # a table whose cells are set apart by bars, and start with a time of day
    in_blocks = _BARE.search(head) and (re.search(r"\n\s*\n", head) or len(_LABELLED.findall(head)) == 1)
    return "cb_adf" if in_blocks or _SHARED.search(head) else "cb"


@dataclass(slots=True)
class _Line:
    number: int
    words: list[str]  # of the label, less the tag
    features: str


@dataclass(slots=True)
class _Decision:
    line: int
    arm: Arm
    reward: float
    propensity: float
    context: _Line | None
    offered: Sequence[Arm] = ()


def _is_tag(words: list[str]) -> bool:
    """The word that touches the bar is a tag, unless that would leave the line without its label."""
    labelled_before = any(":" in word or word == "shared" for word in words[:-1])
    return labelled_before or not (":" in words[-1] or words[-1] == "shared")


class VowpalLog(Log):
    """An arm of `cb` is its action's number. One of `cb_adf` is its place in the block, counted from 0, or
    what the action's feature `arm` calls it."""

    unit = "line"
    has_own_fields = sparse = True

    def __init__(self, path: Path, dialect: Dialect, arm: str | None) -> None:
        super().__init__(path)
        self._dialect = dialect
        self._arm = arm
        self.first_arm = 1 if dialect == "cb" else 0
        self.ignores_action_features = dialect == "cb_adf"

    def fingerprint(self) -> str:
        return digest(self.path)

    def batches(self, fields: Fields) -> Iterator[Batch]:
        decisions = self._singles() if self._dialect == "cb" else self._blocks()
        seen: set[str] = set()
        for first in decisions:
            yield self._batch(itertools.chain([first], itertools.islice(decisions, _BATCH - 1)), fields, seen)

    def _batch(self, decisions: Iterable[_Decision], fields: Fields, seen: set[str]) -> Batch:
        """Only numbers are kept of a decision, since piles of objects keep Python's collector busy."""
        places: dict[Arm, int] = {}
        lines = []
        arms = []
        rewards = []
        propensities = []
        offers: list[int] = []  # row, place, row, place, ...
        columns = {name: np.zeros(_BATCH) for name in fields.names or ()}
        for row, decision in enumerate(decisions):
            lines.append(decision.line)
            arms.append(places.setdefault(decision.arm, len(places)))
            rewards.append(decision.reward)
            propensities.append(decision.propensity)
            for arm in decision.offered:
                offers += row, places.setdefault(arm, len(places))
            if decision.context and (columns or fields.names is None):
                for name, value in self._features(decision.context):
                    if fields.names is None and name not in columns:
                        columns[name] = np.zeros(_BATCH)
                        self._count_feature(name, seen, decision.line)
                    if name in columns:
                        columns[name][row] += value
        offered = np.zeros((len(lines), len(places)), bool) if offers else None
        if offered is not None:
            offered[offers[::2], offers[1::2]] = True
        context = pd.DataFrame({name: column[: len(lines)] for name, column in columns.items()}, index=lines)
        return Batch(
            list(places), np.array(arms), np.array(rewards), np.array(propensities), context, offered
        )

    def _lines(self) -> Iterator[_Line | None]:
        """`None` stands for an empty line."""
        for number, text in numbered_lines(self.path):
            label, bar, features = text.partition("|")
            words = label.split()
            if not bar and not words:
                yield None
                continue
            if not bar:
                raise self._fault(number, "it has no |, which stands between a label and the features.")
            if words and (words[-1][0] == "'" or (not label[-1].isspace() and _is_tag(words))):
                words.pop()
            yield _Line(number, words, features)

    def _singles(self) -> Iterator[_Decision]:
        for line in filter(None, self._lines()):
            labels = line.words
            offered = []
            if len(labels) > 1:  # the others are the actions that it could have chosen
                offered = [self._action(line, w) for w in labels]
                labels = [w for w in labels if ":" in w]
            if len(labels) != 1:
                raise self._fault(line.number, "it needs one label ACTION:COST:PROBABILITY.")
            reward, propensity = self._outcome(line, labels[0])
            yield _Decision(line.number, self._action(line, labels[0]), reward, propensity, line, offered)

    def _blocks(self) -> Iterator[_Decision]:
        for filled, lines in itertools.groupby(self._lines(), bool):
            if filled:
                yield self._block(list(filter(None, lines)))

    def _block(self, lines: list[_Line]) -> _Decision:
        shared = lines[0] if lines[0].words[:1] == ["shared"] else None
        actions = lines[bool(shared) :]
        chosen = [place for place, line in enumerate(actions) if any(":" in word for word in line.words)]
        for line in actions:
            if line.words[:1] == ["shared"] or (len(chosen) > 1 and line is actions[chosen[1]]):
                raise self._fault(
                    line.number, "a second decision starts here. Put an empty line between them."
                )
            if len(line.words) > 1 or (line.words and not line.words[0].partition(":")[0].isdecimal()):
                raise self._fault(line.number, f"{' '.join(line.words)!r} is neither one label nor shared.")
        if not chosen:
            raise self._fault(
                lines[0].number, "no action of this decision has a label ACTION:COST:PROBABILITY."
            )
        names: list[Arm] = [self._name(line) for line in actions] if self._arm else list(range(len(actions)))
        if len(set(names)) < len(names):
            raise self._fault(lines[0].number, f"two actions of this decision have the same {self._arm}.")
        line = actions[chosen[0]]
        return _Decision(line.number, names[chosen[0]], *self._outcome(line, line.words[0]), shared, names)

    def _action(self, line: _Line, word: str) -> Arm:
        action = word.partition(":")[0]
        if not (action.isdecimal() and len(action) < 19 and int(action)):
            raise self._fault(line.number, f"the action is {action!r}; those of --cb are numbered from 1.")
        return int(action)

    def _outcome(self, line: _Line, label: str) -> tuple[float, float]:
        parts = label.split(":")
        if len(parts) != 3 or not parts[2]:
            raise self._fault(line.number, f"the label {label} needs a propensity: ACTION:COST:PROBABILITY.")
        reward = 0.0 - self._number(line, "the cost", parts[1])
        if not SMALLEST_PROPENSITY <= (propensity := self._number(line, "the probability", parts[2])) <= 1:
            raise self._fault(line.number, f"the probability is {parts[2]}; {PROPENSITY_RULE}")
        return reward, propensity

    def _name(self, line: _Line) -> str:
        for name, _ in self._features(line):
            key, equals, value = name.partition("=")
            if equals and self._arm in (key, key.partition("^")[2]):
                return value
        raise self._fault(
            line.number, f"the action has no feature {self._arm}=NAME, which data.arm asks for."
        )

    def _features(self, line: _Line) -> Iterable[tuple[str, float]]:
        """Each is named `namespace^feature`, and one without a name by its place among those."""
        for space in line.features.split("|"):
            words = space.split()
            heading = words.pop(0) if words and not space[0].isspace() else ""
            prefix, colon, factor = heading.partition(":")
            scale = self._number(line, f"the scale of {prefix}", factor) if colon else 1.0
            unnamed = itertools.count()
            for word in words:
                name, colon, value = word.partition(":")
                name = name or str(next(unnamed))
                name = f"{prefix}^{name}" if prefix else name
                yield name, scale * self._number(line, name, value) if colon else scale

    def _count_feature(self, name: str, seen: set[str], number: int) -> None:
        seen.add(name)
        if len(seen) > _MAX_FEATURES:
            problem = f"the log has over {_MAX_FEATURES:,} features. Name those to use in data.context."
            raise self._fault(number, problem)

    def _number(self, line: _Line, what: str, text: str) -> float:
        try:
            if abs(value := float(text)) <= LARGEST and "_" not in text:
                return value
        except ValueError:
            pass
        raise self._fault(line.number, f"{what} is {text!r}; it must be a number within ±{LARGEST:g}.")

    def _fault(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.place(number)}: {problem}")
