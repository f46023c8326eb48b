"""The policies that can be evaluated. Each says how likely it would have been to choose each arm."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from manyarms.bandits.evaluate.chunks import Chunk
from manyarms.bandits.evaluate.scan import LogSummary
from manyarms.bandits.evaluate.settings import TargetSettings
from manyarms.bandits.logs.log import Log
from manyarms.core.saved import load
from manyarms.errors import InputError, SettingError, as_setting_error, did_you_mean
from manyarms_models.bandits.base import Policy as AnyBandit
from manyarms_models.bandits.kinds import make_bandit
from manyarms_models.bandits.named import Bandit
from manyarms_models.state import State

_REPLAY = 1  # the purpose of a chunk's random stream


class Target(ABC):
    arms: list[str]
    """The log's arms, and then any that only the target has."""
    wanted: list[str]
    """Those that it may choose."""
    description: str
    trained_on_log = False
    """Whether it seems to have learnt the rows that it is to be scored on."""
    expected_rewards: np.ndarray | None = None
    """For the latest chunk, shaped (rows, arms), from a target that brings its own reward model."""

    @abstractmethod
    def probabilities(self, chunk: Chunk) -> np.ndarray:
        """Shaped (rows, arms), or (arms,) if they are the same in every row."""

    def get_state(self) -> State:
        return {}

    def start(self, state: State | None) -> None:  # noqa: B027 (only a target that learns has state)
        """Go back to the beginning, or to what `get_state` gave."""

    def learn(self, chunk: Chunk) -> None:  # noqa: B027
        """Teach the policy that is saved some rows that are not scored."""

    def policy(self) -> AnyBandit | None:
        """The bandit that was fitted, if any."""
        return None


class FixedTarget(Target):
    """The same probabilities in every context, shared out among the arms that a row offered."""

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
        self.arms = list(dict.fromkeys([*summary.arms, *shares]))
        self.wanted = [arm for arm, share in shares.items() if share]
        self._shares = np.array([shares.get(arm, 0.0) for arm in self.arms])

    def probabilities(self, chunk: Chunk) -> np.ndarray:
        if chunk.offered is None:
            return self._shares / self._shares.sum()
        return _among(chunk.offered, self._shares * chunk.offered)


class SavedTarget(Target):
    """A bandit as it was saved. It learns nothing from the log."""

    def __init__(self, bandit: Bandit, path: Path, summary: LogSummary, log: Log) -> None:
        composed = {unicodedata.normalize("NFC", arm): arm for arm in summary.arms}
        self.wanted = [
            arm if arm in summary.arms else composed.get(unicodedata.normalize("NFC", arm), arm)
            for arm in map(str, bandit.arms)
        ]
        if len(set(self.wanted)) < len(self.wanted):
            raise SettingError("target.saved", "two of its arms, a number and a text, look the same here.")
        if summary.arms.keys().isdisjoint(self.wanted):
            advice = did_you_mean(self.wanted[0], summary.arms)
            raise SettingError(
                "target.saved", f"the log has none of its arms, such as {self.wanted[0]}. {advice}"
            )
        if bandit.encoding is None:
            if bandit.features != len(summary.encoding.fields):
                found = (
                    f"it takes {bandit.features} features, and the log has {len(summary.encoding.fields)}."
                )
                raise SettingError("target.saved", found)
            if summary.incomplete_row is not None:
                raise InputError(
                    f"{log.place(summary.incomplete_row)}: the saved bandit needs every feature."
                )
        self.arms = list(dict.fromkeys([*summary.arms, *self.wanted]))
        self.description = f"the {bandit.kind} bandit in {path.name}"
        counts = bandit.pulls.tolist()
        self.trained_on_log = any(counts) and counts == [summary.shown[arm] for arm in self.wanted]
        self._bandit = bandit
        self._places = [self.arms.index(arm) for arm in self.wanted]

    def probabilities(self, chunk: Chunk) -> np.ndarray:
        x = _features(self._bandit, chunk)
        probabilities = np.zeros((len(chunk), len(self.arms)))
        if chunk.offered is None:
            probabilities[:, self._places] = self._bandit.probabilities(x)
            return probabilities
        allowed = chunk.offered[:, self._places]
        able = allowed.any(axis=1)
        probabilities[np.flatnonzero(able)[:, None], self._places] = self._bandit.probabilities(
            x[able], allowed[able]
        )
        return _among(chunk.offered, probabilities)


class FittedTarget(Target):
    """A bandit that goes through the log in order, and is scored on each batch before it learns from it."""

    def __init__(self, settings: TargetSettings, summary: LogSummary, log: Log, seed: int) -> None:
        self.arms = self.wanted = list(summary.arms)
        options = settings.options()
        features = (
            len(summary.encoding.fields) if log.vectors and summary.encoding.fields else summary.encoding
        )
        with as_setting_error("target"):
            bandit = make_bandit(str(settings.kind), summary.arms.values(), features, options, seed=seed)
        self._from_state = type(bandit).from_state
        self._new = bandit.get_state()
        self._batch = settings.batch or 1
        self._replay = settings.replay
        self._seed = seed
        self._names = np.array(list(summary.arms.values()), dtype=object)
        self._current = log.current_arms
        shown = ", ".join(
            f"{name} {value:{'' if value == 'auto' else 'g'}}" for name, value in options.items()
        )
        self.description = (
            f"{settings.kind} ({shown}), {'replayed on' if self._replay else 'fitted from'} the log"
        )

    def start(self, state: State | None) -> None:
        self._whole = self._from_state(state["whole"] if state else self._new)
        self._scored = self._whole
        if self._replay:
            self._scored = self._from_state(state["scored"] if state else self._new)

    def get_state(self) -> State:
        return {"whole": self._whole.get_state()} | (
            {"scored": self._scored.get_state()} if self._replay else {}
        )

    def probabilities(self, chunk: Chunk) -> np.ndarray:
        x = _features(self._whole, chunk)
        names = self._names[chunk.arms]
        probabilities = np.empty((len(chunk), len(self.arms)))
        draws = chunk.random(self._seed, _REPLAY).random(len(chunk))
        for first in range(0, len(chunk), self._batch):
            rows = np.arange(first, min(first + self._batch, len(chunk)))
            allowed = None if chunk.offered is None else chunk.offered[rows]
            probabilities[rows] = self._scored.probabilities(x[rows], allowed)
            if self._replay:  # it sees a reward only where it would have chosen the logged arm itself
                rows = rows[draws[rows] < probabilities[rows, chunk.arms[rows]]]
            self._scored.learn(x[rows], names[rows], chunk.rewards[rows])
        if self._replay:
            self._whole.learn(x, names, chunk.rewards)
        return probabilities

    def learn(self, chunk: Chunk) -> None:
        self._whole.learn(_features(self._whole, chunk), self._names[chunk.arms], chunk.rewards)

    def policy(self) -> Bandit:
        """The bandit that has learnt every row, with the arms that are on offer now."""
        bandit = self._from_state(self._whole.get_state())
        current: Sequence[object] = self._current or bandit.arms
        for arm in self._current or ():
            if arm not in bandit.arms:
                bandit.add_arm(arm)
        for arm in set(bandit.arms) - set(current):
            bandit.remove_arm(arm)
        return bandit


def saved_bandit(path: Path) -> AnyBandit:
    if not isinstance(bandit := load(path), AnyBandit):
        raise SettingError("target.saved", f"{path} holds no bandit, but a {type(bandit).__name__}.")
    return bandit


def _features(bandit: Bandit, chunk: Chunk) -> np.ndarray:
    if bandit.encoding is None:
        by_name = bandit.columns and set(bandit.columns) == set(chunk.context.columns)
        return (chunk.context[bandit.columns] if by_name else chunk.context).to_numpy(np.float64)
    return chunk.encoded(bandit.encoding)


def _among(offered: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Shares scaled to add up to 1. A row that offered nothing that the target wants is uniform."""
    shares = np.where(shares.any(axis=1, keepdims=True), shares, offered)
    return shares / shares.sum(axis=1, keepdims=True)
