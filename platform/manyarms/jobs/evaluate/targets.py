"""The policies that can be evaluated. Each says how likely it would have been to choose each arm."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from manyarms.data.logs.log import Log
from manyarms.errors import InputError, SettingError, as_setting_error, did_you_mean
from manyarms.jobs.evaluate.settings import BANDIT_DEFAULTS, TargetSettings
from manyarms.jobs.evaluate.stretches import Stretch
from manyarms.jobs.evaluate.survey import Survey
from manyarms.runs.saved import load
from manyarms_models.linear import DiscreteBandit
from manyarms_models.state import State

_REPLAY = 1  # the purpose of a stretch's random stream


class Target(ABC):
    arms: list[str]
    """The log's arms, and then any that only the target has."""
    wanted: list[str]
    """Those that it may choose."""
    description: str
    knows_the_log = False
    """Whether it seems to have learnt the rows that it is to be scored on."""

    @abstractmethod
    def probabilities(self, stretch: Stretch) -> np.ndarray:
        """Shaped (rows, arms), or (arms,) if they are the same in every row."""

    def get_state(self) -> State:
        return {}

    def start(self, state: State | None) -> None:  # noqa: B027 (only a target that learns has state)
        """Go back to the beginning, or to what `get_state` gave."""


class FixedTarget(Target):
    """The same probabilities in every context, shared out among the arms that a row offered."""

    def __init__(self, settings: TargetSettings, survey: Survey) -> None:
        if settings.kind == "uniform":
            shares = dict.fromkeys(survey.arms, 1.0)
            self.description = "uniform"
        elif settings.arm is not None:
            shares = {settings.arm: 1.0}
            self.description = f"always arm {settings.arm}"
        else:
            shares = settings.probabilities or {}
            self.description = "fixed probabilities"
        self.arms = list(dict.fromkeys([*survey.arms, *shares]))
        self.wanted = [arm for arm, share in shares.items() if share]
        self._shares = np.array([shares.get(arm, 0.0) for arm in self.arms])

    def probabilities(self, stretch: Stretch) -> np.ndarray:
        if stretch.offered is None:
            return self._shares / self._shares.sum()
        return _among(stretch.offered, self._shares * stretch.offered)


class SavedTarget(Target):
    """A bandit as it was saved. It learns nothing from the log."""

    def __init__(self, bandit: DiscreteBandit, path: Path, survey: Survey, log: Log) -> None:
        self.wanted = list(map(str, bandit.arms))
        if len(set(self.wanted)) < len(self.wanted):
            raise SettingError("target.saved", "two of its arms, a number and a text, look the same here.")
        if survey.arms.keys().isdisjoint(self.wanted):
            advice = did_you_mean(self.wanted[0], survey.arms)
            raise SettingError(
                "target.saved", f"the log has none of its arms, such as {self.wanted[0]}. {advice}"
            )
        if bandit.encoding is None:
            if bandit.features != len(survey.encoding.fields):
                found = f"it takes {bandit.features} features, and the log has {len(survey.encoding.fields)}."
                raise SettingError("target.saved", found)
            if survey.incomplete_row is not None:
                raise InputError(f"{log.place(survey.incomplete_row)}: the saved bandit needs every feature.")
        self.arms = list(dict.fromkeys([*survey.arms, *self.wanted]))
        self.description = f"the {bandit.kind} bandit in {path.name}"
        counts = bandit.regression.counts.tolist()
        self.knows_the_log = any(counts) and counts == [survey.shown[arm] for arm in self.wanted]
        self._bandit = bandit
        self._places = [self.arms.index(arm) for arm in self.wanted]

    def probabilities(self, stretch: Stretch) -> np.ndarray:
        x = _features(self._bandit, stretch)
        chances = np.zeros((len(stretch), len(self.arms)))
        if stretch.offered is None:
            chances[:, self._places] = self._bandit.probabilities(x)
            return chances
        allowed = stretch.offered[:, self._places]
        able = allowed.any(axis=1)
        chances[np.flatnonzero(able)[:, None], self._places] = self._bandit.probabilities(
            x[able], allowed[able]
        )
        return _among(stretch.offered, chances)


class FittedTarget(Target):
    """A bandit that goes through the log in order, and is scored on each batch before it learns from it."""

    def __init__(self, settings: TargetSettings, survey: Survey, log: Log, seed: int) -> None:
        self.arms = self.wanted = list(survey.arms)
        options = settings.model_dump(include={"kind", *BANDIT_DEFAULTS})
        features = len(survey.encoding.fields) if log.vectors and survey.encoding.fields else survey.encoding
        with as_setting_error("target"):
            self._new = DiscreteBandit(survey.arms.values(), features, seed=seed, **options).get_state()
        self._batch = settings.batch or 1
        self._replay = settings.replay
        self._seed = seed
        self._names = np.array(list(survey.arms.values()), dtype=object)
        self._current = log.current_arms
        shown = ", ".join(f"{name} {options[name]:g}" for name in BANDIT_DEFAULTS)
        self.description = (
            f"{settings.kind} ({shown}), {'replayed on' if self._replay else 'fitted from'} the log"
        )

    def start(self, state: State | None) -> None:
        self._whole = DiscreteBandit.from_state(state["whole"] if state else self._new)
        self._scored = self._whole
        if self._replay:
            self._scored = DiscreteBandit.from_state(state["scored"] if state else self._new)

    def get_state(self) -> State:
        return {"whole": self._whole.get_state()} | (
            {"scored": self._scored.get_state()} if self._replay else {}
        )

    def probabilities(self, stretch: Stretch) -> np.ndarray:
        x = _features(self._whole, stretch)
        names = self._names[stretch.arms]
        chances = np.empty((len(stretch), len(self.arms)))
        draws = stretch.random(self._seed, _REPLAY).random(len(stretch))
        for first in range(0, len(stretch), self._batch):
            rows = np.arange(first, min(first + self._batch, len(stretch)))
            allowed = None if stretch.offered is None else stretch.offered[rows]
            chances[rows] = self._scored.probabilities(x[rows], allowed)
            if self._replay:  # it sees a reward only where it would have chosen the logged arm itself
                rows = rows[draws[rows] < chances[rows, stretch.arms[rows]]]
            self._scored.learn(x[rows], names[rows], stretch.rewards[rows])
        if self._replay:
            self._whole.learn(x, names, stretch.rewards)
        return chances

    def learn(self, stretch: Stretch) -> None:
        """Teach the saved policy rows that are not scored."""
        self._whole.learn(_features(self._whole, stretch), self._names[stretch.arms], stretch.rewards)

    def policy(self) -> DiscreteBandit:
        """The bandit that has learnt every row, with the arms that are on offer now."""
        bandit = DiscreteBandit.from_state(self._whole.get_state())
        current: Sequence[object] = self._current or bandit.arms
        for arm in self._current or ():
            if arm not in bandit.arms:
                bandit.add_arm(arm)
        for arm in set(bandit.arms) - set(current):
            bandit.remove_arm(arm)
        return bandit


def saved_bandit(path: Path) -> DiscreteBandit:
    if not isinstance(bandit := load(path), DiscreteBandit):
        raise SettingError("target.saved", f"{path} holds no DiscreteBandit, but {type(bandit).__name__}.")
    return bandit


def _features(bandit: DiscreteBandit, stretch: Stretch) -> np.ndarray:
    if bandit.encoding is None:
        return stretch.context.to_numpy(np.float64)
    return bandit.encoding.encode(stretch.context)


def _among(offered: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Shares scaled to add up to 1. A row that offered nothing that the target wants is uniform."""
    shares = np.where(shares.any(axis=1, keepdims=True), shares, offered)
    return shares / shares.sum(axis=1, keepdims=True)
