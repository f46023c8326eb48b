"""The policies that can be evaluated. Each says how likely it would have been to choose each arm."""

import itertools
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from manyarms.bandits.evaluate.scan import LogSummary
from manyarms.bandits.evaluate.settings import TargetSettings
from manyarms.bandits.logs.log import Batch, Log
from manyarms.core.imports import Reference
from manyarms.errors import InputError, SettingError, as_setting_error, did_you_mean
from manyarms_models.bandits.base import Policy
from manyarms_models.bandits.features import Encoding
from manyarms_models.bandits.named import Bandit
from manyarms_models.state import State

_REPLAY = 1  # identifies the random stream for replay


@dataclass(frozen=True)
class Chunk:
    """Rows of a log, as the targets see them.

    Attributes:
        rows: Their `names` are texts from `LogSummary.arms`, and include every arm that a row could choose.
        places: The index into `LogSummary.arms` of each name.
        start: How many rows of the log come before.
        log: The piece of the log that the rows come from.
    """

    rows: Batch
    places: np.ndarray
    start: int
    log: Log
    _features: list[tuple[Encoding, np.ndarray]] = field(default_factory=list)

    def uniforms(self, seed: int, purpose: int) -> np.ndarray:
        """Draw a uniform number for each row, determined by its row number however the log is split."""
        stream = np.random.PCG64([seed, purpose])
        return np.random.Generator(stream.advance(self.start)).random(len(self.rows))

    def features(self, encoding: Encoding) -> np.ndarray:
        for known, features in self._features:
            if known.recipe == encoding.recipe:
                return features
        is_nested = self.rows.offers is not None and encoding.width > 1
        with as_setting_error("data.context"):
            features = encoding.encode(self.rows.nested_contexts() if is_nested else self.rows.context)
        self._features.append((encoding, features))
        return features

    def contexts_for(self, policy: Policy) -> np.ndarray:
        if policy.encoding is not None:
            return self.features(policy.encoding)
        context = self.rows.context
        by_name = policy.columns and set(policy.columns) <= set(context.columns)
        return (context[policy.columns] if by_name else context).to_numpy(np.float64)


class Choices(NamedTuple):
    """What a target would do in the rows of a chunk.

    Attributes:
        logged: Its probability of choosing each row's logged arm.
        probabilities: Its probability of each arm, shaped (rows, arms), or (arms,) if that is the same in
            every row. What is missing from 1 goes to arms that the log lacks. `None` if they are not known.
        expected_rewards: Shaped (rows, arms), from a target that brings its own reward model.
    """

    logged: np.ndarray
    probabilities: np.ndarray | None = None
    expected_rewards: np.ndarray | None = None

    @classmethod
    def of(
        cls, chunk: Chunk, probabilities: np.ndarray, expected_rewards: np.ndarray | None = None
    ) -> "Choices":
        return cls(of_logged_arms(probabilities, chunk.rows.arms), probabilities, expected_rewards)


def of_logged_arms(values: np.ndarray, arms: np.ndarray) -> np.ndarray:
    """Pick each row's own arm from values shaped (rows, arms), or (arms,) if all rows share them."""
    return values.take(arms if values.ndim == 1 else np.arange(0, values.size, values.shape[1]) + arms)


class Target(ABC):
    """A policy to evaluate.

    Attributes:
        description: A few words for the result.
        wanted: The arms that it may choose, as far as is known beforehand.
        width: How many features it makes of a context, which limits the rows of a chunk.
        is_fitted: Whether it learns from the log, which it must then see in order.
        has_reward_model: Whether its `Choices` have `expected_rewards`.
    """

    description: str
    wanted: Sequence[str] = ()
    width = 0
    is_fitted = False
    has_reward_model = False

    @abstractmethod
    def choices(self, chunk: Chunk) -> Choices:
        """Return the target's choice probabilities for these rows, made before it learns their rewards."""

    def start(self, state: State | None) -> None:  # noqa: B027 (only a target that learns has state)
        """Reset the target to its initial state, or restore a `state` from `get_state`."""

    def catch_up(self) -> None:  # noqa: B027
        """Learn all the rows that were scored so far."""

    def get_state(self) -> State:
        return {}

    def policy(self) -> Policy | None:
        """Return the bandit that was fitted, if any."""
        return None


class FixedTarget(Target):
    """A policy with fixed probabilities, renormalised over the arms that each row offered."""

    def __init__(self, settings: TargetSettings, summary: LogSummary) -> None:
        if settings.kind == "uniform":
            shares = dict.fromkeys(summary.arms, 1.0)
            self.description = "uniform"
        elif settings.arm is not None:
            shares = {settings.arm: 1.0}
            self.description = f"always arm {settings.arm}"
        else:
            shares = settings.probabilities or {}
            self.description = "fixed probabilities"
        self.wanted = [arm for arm, share in shares.items() if share]
        self._shares = np.array([shares.get(arm, 0.0) for arm in summary.arms]) / sum(shares.values())

    def choices(self, chunk: Chunk) -> Choices:
        return Choices.of(chunk, _among_offered(chunk, self._shares[chunk.places]))


class ColumnTarget(Target):
    """A policy whose probability of each logged arm is a column of the log."""

    def __init__(self, column: str) -> None:
        self._column = column
        self.description = f"the column {column}"

    def choices(self, chunk: Chunk) -> Choices:
        assert chunk.rows.target_probabilities is not None
        return Choices(chunk.rows.target_probabilities[self._column].to_numpy())


class FunctionTarget(Target):
    """A user's function from a DataFrame of contexts to each arm's probability, or to the chosen arm."""

    def __init__(
        self, function: Reference | Callable[..., Any], summary: LogSummary, order: Sequence[str]
    ) -> None:
        """Wrap the function. If it returns a plain array, `order` gives the arm of each column."""
        self._function = function
        self._places = summary.places
        self._arms = len(summary.arms)
        self._order = list(order)
        name = function.text if isinstance(function, Reference) else getattr(function, "__name__", "given")
        self.description = f"the function {name}"

    def start(self, state: State | None) -> None:
        self._loaded: Callable[..., Any] | None = None  # each worker imports the function for itself

    def choices(self, chunk: Chunk) -> Choices:
        if self._loaded is None:
            self._loaded = self._function.load() if isinstance(self._function, Reference) else self._function
        contexts = chunk.rows.context if chunk.rows.raw is None else chunk.rows.raw
        rows = pd.RangeIndex(chunk.start, chunk.start + len(contexts))
        names, given = self._as_columns(self._loaded(contexts.set_axis(rows).copy()), len(rows))
        totals = given.sum(axis=1)
        negative = given.min(initial=0) < 0 and (given < 0).any(axis=1)
        for row in np.flatnonzero(negative | ~(abs(totals - 1) < 1e-3))[:1]:
            problem = f"{self.description} gave {given[row, :20].round(4)}; probabilities must add up to 1."
            raise InputError(f"{chunk.log.place(chunk.rows.context.index[row])}: {problem}")
        places = [self._places.get(name, self._places.get(name.removesuffix(".0"), -1)) for name in names]
        if len(names) > 1 and max(places) < 0:
            advice = did_you_mean(names[0], self._places)
            raise SettingError(
                "target.function", f"the log has none of its arms, such as {names[0]}. {advice}"
            )
        return Choices.of(
            chunk, _among_offered(chunk, _rearranged(given / totals[:, None], places, chunk.places))
        )

    def _as_columns(self, answer: Any, rows: int) -> tuple[list[str], np.ndarray]:
        """Convert the function's return value to a list of arms and a (rows, arms) array of probabilities."""
        if isinstance(answer, Mapping):
            answer = pd.DataFrame({str(arm): np.broadcast_to(value, rows) for arm, value in answer.items()})
        labels = getattr(answer, "columns", None)
        values = np.asarray(answer.detach() if hasattr(answer, "detach") else answer)
        if values.shape == (rows,) and (values.dtype.kind != "f" or not (values % 1).any()):
            codes, chosen = pd.factorize(values, use_na_sentinel=False)
            return list(map(str, chosen)), 1.0 * (codes[:, None] == np.arange(len(chosen)))
        is_unlabelled = labels is None or (isinstance(labels, pd.RangeIndex) and "0" not in self._places)
        names = self._order if is_unlabelled else list(map(str, labels))  # type: ignore[arg-type]
        if values.shape != (rows, len(names)) or values.dtype.kind not in "biuf":
            raise SettingError(
                "target.function",
                f"for {rows:,} contexts it gave an array of shape {values.shape} and type {values.dtype}. "
                f"Give a probability for each context and each of the {self._arms:,} arms, or an arm for "
                "each context. If it has arms that the log lacks, list all in data.arms.",
            )
        return names, values.astype(np.float64, copy=False)


class SavedTarget(Target):
    """A saved bandit with named arms, evaluated unchanged. It learns nothing from the log."""

    def __init__(self, policy: Bandit, name: str, summary: LogSummary) -> None:
        if policy.encoding is None and (width := policy.arguments()["features"]) != len(
            summary.encoding.fields
        ):
            problem = f"it takes {width} features, and the log has {len(summary.encoding.fields)}."
            raise SettingError("target.saved", problem)
        composed = {unicodedata.normalize("NFC", arm): arm for arm in summary.arms}
        own = [str(arm["id"]) for arm in policy.candidates or ()]
        self.wanted = [
            arm if arm in summary.arms else composed.get(unicodedata.normalize("NFC", arm), arm)
            for arm in own
        ]
        if len(set(self.wanted)) < len(self.wanted):
            raise SettingError("target.saved", "two of its arms, a number and a text, look the same here.")
        if summary.arms.keys().isdisjoint(self.wanted):
            advice = did_you_mean(own[0], summary.arms)
            raise SettingError("target.saved", f"the log has none of its arms, such as {own[0]}. {advice}")
        self.description = f"the {policy.kind} bandit {name}"
        self.width = policy.encoding.width if policy.encoding else 0
        self._policy = policy
        self._places = [summary.places.get(arm, -1) for arm in self.wanted]

    def choices(self, chunk: Chunk) -> Choices:
        x = chunk.contexts_for(self._policy)
        if chunk.rows.offered is None:
            own = self._policy.probabilities(x)
        else:
            allowed = _rearranged(chunk.rows.offered, chunk.places.tolist(), np.array(self._places))
            able = allowed.any(axis=1)
            own = np.zeros(allowed.shape)
            own[able] = self._policy.probabilities(x[able], allowed[able])
        return Choices.of(chunk, _among_offered(chunk, _rearranged(own, self._places, chunk.places)))


class FittedTarget(Target):
    """A bandit with named arms under progressive validation: it is scored on a batch, then trained on it.

    The chunks that it is given must list all the arms.
    """

    is_fitted = True

    def __init__(self, settings: TargetSettings, untrained: Bandit, log: Log, seed: int) -> None:
        self.width = untrained.encoding.width if untrained.encoding else 0
        self._untrained = untrained
        self._candidates = untrained.candidates or []
        self.wanted = [str(arm["id"]) for arm in self._candidates]
        self._batch = settings.batch or 1
        self._replay = settings.replay
        self._seed = seed
        self._current = log.current_arms
        options = ", ".join(
            f"{name} {value:{'g' * isinstance(value, float)}}" for name, value in settings.options().items()
        )
        self.description = (
            f"{settings.kind} ({options}), {'replayed on' if self._replay else 'fitted from'} the log"
        )

    def start(self, state: State | None) -> None:
        def restored(name: str) -> Bandit:
            return self._untrained.from_state(state[name]) if state else self._untrained.copy()

        self._whole = restored("whole")
        self._scored = restored("scored") if self._replay else self._whole
        self._unlearnt: list[list[np.ndarray]] = []

    def get_state(self) -> State:
        return {"whole": self._whole.get_state()} | (
            {"scored": self._scored.get_state()} if self._replay else {}
        )

    def choices(self, chunk: Chunk) -> Choices:
        batch = chunk.rows
        x = chunk.contexts_for(self._whole)
        probabilities = np.empty((len(batch), len(self._candidates)))
        draws = chunk.uniforms(self._seed, _REPLAY) if self._replay else None
        updates = range(-chunk.start % self._batch or self._batch, len(batch), self._batch)
        for rows in itertools.starmap(slice, itertools.pairwise([0, *updates, len(batch)])):
            allowed = None if batch.offered is None else batch.offered[rows]
            probabilities[rows] = own = self._scored.probabilities(x[rows], allowed)
            seen = [x[rows], batch.arms[rows], batch.rewards[rows]]
            if draws is not None:
                seen.append(draws[rows] < of_logged_arms(own, batch.arms[rows]))
            self._unlearnt.append(seen)
            if (chunk.start + rows.stop) % self._batch == 0:
                self.catch_up()
        return Choices.of(chunk, probabilities)

    def catch_up(self) -> None:
        if self._unlearnt:
            x, arms, rewards, *replayed = map(np.concatenate, zip(*self._unlearnt, strict=True))
            self._unlearnt = []
            self._whole.update_batch(x, arms, rewards)
            for own in replayed:  # it sees a reward only where it would have chosen the logged arm itself
                self._scored.update_batch(x[own], arms[own], rewards[own])

    def policy(self) -> Policy:
        """Return the bandit that has learnt every row, with the arms that are on offer now."""
        bandit = self._whole.copy()
        known = dict.fromkeys(arm["id"] for arm in self._candidates)
        for arm in self._current or ():
            if arm not in known:
                bandit.add_arm(arm)
        for arm in known.keys() - (self._current or known):
            bandit.remove_arm(arm)
        return bandit


class ItemTarget(Target):
    """A policy that scores candidates by their features. The chunks it is given must list all the arms.

    `learner` goes through the log in order, and predicts each batch before it trains on it. It serves as the
    reward model, and also as the target unless a saved policy is given.
    """

    has_reward_model = True

    def __init__(
        self,
        description: str,
        saved: Policy | None,
        learner: Policy,
        items: list[dict[str, Any]],
        batch: int,
        first_slot: int,
    ) -> None:
        """Set up the target.

        `items` are the candidates for rows that list none. `batch` is the number of rows between updates.
        """
        self.description = description
        self.is_fitted = saved is None
        self.wanted = [str(item["id"]) for item in items]
        self._saved = saved
        self._untrained = learner
        self._items = items
        self._batch = batch
        self._first_slot = first_slot

    def start(self, state: State | None) -> None:
        self._learner = self._untrained.from_state(state["learner"]) if state else self._untrained.copy()
        self._unlearnt: list[tuple[Any, ...]] = []

    def get_state(self) -> State:
        return {"learner": self._learner.get_state()}

    def choices(self, chunk: Chunk) -> Choices:
        batch = chunk.rows
        probabilities, expected = np.zeros((2, len(batch), len(chunk.places)))
        offered = np.ones(expected.shape, bool) if batch.offered is None else batch.offered
        slots = [(0, False, False)] * len(batch) if batch.slots is None else batch.slots.to_numpy().tolist()
        listed = batch.offers["items"].tolist() if batch.offers is not None and chunk.log.has_items else None
        for row, context in enumerate(batch.nested_contexts()):
            number = batch.context.index[row]
            position, follows, conditional = slots[row]
            if len(self._unlearnt) >= self._batch and not follows:
                self.catch_up()
            items = (listed and listed[row]) or self._items
            slot = position - self._first_slot
            own = (row, slice(len(items)))
            with _as_fault_of_row(chunk.log, number):
                modelled = self._learner.score(context, items)
                scores = self._saved.score(context, items) if self._saved else modelled
                expected[own] = modelled.expected_rewards(slot)
                # The target's probability must be conditional on earlier slots only if the propensity is.
                by_slot = scores.position_probabilities(slot + 1) if slot and not conditional else None
                probabilities[own] = scores.probabilities(offered[own]) if by_slot is None else by_slot[slot]
            self._unlearnt.append(
                (chunk.log, number, context, items[batch.arms[row]], batch.rewards[row], slot)
            )
        return Choices.of(chunk, probabilities, expected)

    def catch_up(self) -> None:
        for log, number, context, item, reward, slot in self._unlearnt:
            with _as_fault_of_row(log, number):
                self._learner.update(context, item, float(reward), slot=slot)
        self._unlearnt = []

    def policy(self) -> Policy | None:
        return None if self._saved else self._learner


@contextmanager
def _as_fault_of_row(log: Log, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{log.place(number)}: {error}") from None


def _rearranged(values: np.ndarray, places: list[int], wanted: np.ndarray) -> np.ndarray:
    """Reorder the columns of `values` from the arms `places` to the arms `wanted`, with 0 for absent arms."""
    if places == wanted.tolist():
        return values
    columns = {place: column for column, place in enumerate(places) if place >= 0}
    padded = np.column_stack([values, np.zeros(len(values), values.dtype)])
    return padded[:, [columns.get(place, -1) for place in wanted.tolist()]]


def _among_offered(chunk: Chunk, shares: np.ndarray) -> np.ndarray:
    """Renormalise `shares` over each row's offered arms. A row whose shares are all 0 becomes uniform."""
    if (offered := chunk.rows.offered) is None:
        return shares
    shares = shares * offered
    shares = np.where(shares.any(axis=1, keepdims=True), shares, offered)
    return shares / shares.sum(axis=1, keepdims=True)
