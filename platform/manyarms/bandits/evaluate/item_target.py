"""A target that ranks candidates by their features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.evaluate.chunks import Chunk
from manyarms.bandits.evaluate.scan import LogSummary
from manyarms.bandits.evaluate.settings import TargetSettings
from manyarms.bandits.evaluate.targets import Target
from manyarms.bandits.logs.log import Log
from manyarms.errors import InputError, SettingError
from manyarms_models.bandits.base import Policy
from manyarms_models.bandits.items import ItemBandit, position_probabilities
from manyarms_models.state import State


class _Row(NamedTuple):
    number: int
    context: dict[str, Any]
    items: list[dict[str, Any]]
    shown: int
    reward: float
    slot: int
    follows: bool
    conditional: bool


class ItemTarget(Target):
    """An `ItemBandit` goes through the log in order, and predicts each batch before it learns from it.

    It is the reward model, and the target too unless a saved bandit is. Where the log lists no candidates,
    they are its arms, with their features in `catalogue` if that has them.
    """

    def __init__(
        self,
        settings: TargetSettings,
        saved: Policy | None,
        summary: LogSummary,
        log: Log,
        catalogue: dict[str, dict[str, Any]],
        categorical: Sequence[str],
        seed: int,
    ) -> None:
        self.arms = list(summary.arms)
        self.wanted = self.arms
        self._catalogue = [catalogue.get(text, {"id": arm}) for text, arm in summary.arms.items()]
        self._saved = saved
        texts = {
            name for item in catalogue.values() for name, value in item.items() if isinstance(value, str)
        }
        categorical = sorted({*categorical, *summary.text_fields, *texts} - {"id"})
        self._new = ItemBandit(**settings.options(), categorical=categorical, seed=seed).get_state()
        self._batch = settings.batch or 1
        self._first_slot = summary.slots.start
        self._log = log
        if settings.saved:
            self.description = f"the {type(saved).__name__} in {settings.saved.name}"
            self.trained_on_log = isinstance(saved, ItemBandit) and saved.learnt == summary.rows
        else:
            self.description = f"items (epsilon {settings.epsilon:g}), fitted from the log"
        if not (log.has_items or isinstance(saved, ItemBandit | None)):
            raise SettingError("target.saved", "a ParametricBandit needs a log that has candidates' vectors.")
        if not log.has_items and len(summary.slots) > len(self.arms):
            raise SettingError(
                "data.position", f"it has {len(summary.slots)} positions for {len(self.arms)} items."
            )

    def start(self, state: State | None) -> None:
        self._learner = ItemBandit.from_state(state["learner"] if state else self._new)

    def get_state(self) -> State:
        return {"learner": self._learner.get_state()}

    def probabilities(self, chunk: Chunk) -> np.ndarray:
        probabilities = np.zeros((len(chunk), len(self.arms)))
        self.expected_rewards = np.zeros(probabilities.shape)
        offered = np.ones(probabilities.shape, bool) if chunk.offered is None else chunk.offered
        unlearnt: list[_Row] = []
        for index, row in enumerate(self._rows(chunk)):
            if len(unlearnt) >= self._batch and not row.follows:
                self._learn(unlearnt)
                unlearnt = []
            own = (index, slice(len(row.items)))
            with self._blaming(row):
                probabilities[own] = self._slot_probabilities(row, offered[own])
                self.expected_rewards[own] = self._learner.expected_rewards(row.context, row.items, row.slot)
            unlearnt.append(row)
        self._learn(unlearnt)
        return probabilities

    def learn(self, chunk: Chunk) -> None:
        self._learn(list(self._rows(chunk)))

    def policy(self) -> ItemBandit | None:
        return None if self._saved else self._learner

    def _slot_probabilities(self, row: _Row, offered: np.ndarray) -> np.ndarray:
        """Given the slots before, or over all that they might hold, as the row's own propensity is."""
        bandit = self._saved or self._learner
        preferences = bandit.score(row.context, row.items)
        if row.conditional or not row.slot or not isinstance(bandit, ItemBandit):
            return preferences.probabilities(offered)
        return position_probabilities(preferences.preferences(), row.slot + 1, bandit.epsilon)[row.slot]

    def _learn(self, rows: list[_Row]) -> None:
        for row in rows:
            with self._blaming(row):
                self._learner.learn(row.context, row.items[row.shown], row.reward, row.slot)

    def _rows(self, chunk: Chunk) -> Iterator[_Row]:
        slots = chunk.slots_or_first()
        listed = (
            [None] * len(chunk) if chunk.offers is None or not self._log.has_items else chunk.offers["items"]
        )
        return map(
            _Row,
            chunk.context.index,
            chunk.nested_contexts(),
            (items or self._catalogue for items in listed),
            chunk.arms.tolist(),
            chunk.rewards.tolist(),
            (slots["slot"] - self._first_slot).tolist(),
            slots["follows"],
            slots["conditional"],
        )

    @contextmanager
    def _blaming(self, row: _Row) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(f"{self._log.place(row.number)}: {error}") from None
