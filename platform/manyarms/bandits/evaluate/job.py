"""The evaluation job."""

import itertools
import math
from collections.abc import Generator
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np

from manyarms.bandits.evaluate.chunks import Chunk, LogChanged, chunks
from manyarms.bandits.evaluate.item_target import ItemTarget
from manyarms.bandits.evaluate.plan import make_plan
from manyarms.bandits.evaluate.report import REPORTER
from manyarms.bandits.evaluate.settings import EvaluateSettings
from manyarms.bandits.evaluate.verdict import Support, findings
from manyarms.bandits.live.sqlite import has_journal
from manyarms.core.job import Metrics, Result, Tunable
from manyarms.core.paths import user_path
from manyarms.core.search import Point, TuneSettings
from manyarms.errors import InputError, SettingError
from manyarms_models.estimators import Evidence, RewardModel, RewardSums
from manyarms_models.state import State

_STEPS = 40
_MAX_ROWS_PER_STEP = 2**16
_MAX_NESTED_ROWS_PER_STEP = 2**11
_MAX_CELLS_PER_STEP = 2**21
_IN_EVERY_ROW = ("rows", "estimates", "logging_policy", "gain", "effective_sample_size")
_FOLDS = 0  # the purpose of a chunk's random stream


class EvaluateJob(Tunable[EvaluateSettings]):
    """Three passes over the log: one to check it, one to fit the reward model, and the steps, which score.

    The log has two parts. A grid ranks by the first, `selection`, so the last, `held_out`, stays honest.
    Rows after the first decision that still waits are in neither: they hold only the rewards that come soon.
    """

    settings_type = EvaluateSettings
    unit = "row"
    objectives: ClassVar = {"selection_reward": "max"}
    reporter = REPORTER

    def __init__(self, settings: EvaluateSettings) -> None:
        self._plan = plan = make_plan(settings)
        super().__init__(plan.settings)
        self._summary = plan.summary
        self._target = plan.target
        self.total = plan.scored
        self.fingerprint = plan.fingerprint
        self.description = plan.description
        self._model_shape = (settings.folds, len(plan.target.arms), plan.summary.encoding.width)
        self._selection_rows = self.total - math.ceil(round(settings.holdout * self.total, 6))
        self._never_shown = [arm for arm in plan.target.wanted if arm not in plan.summary.shown]
        self._is_unseen = np.isin(plan.target.arms, self._never_shown)
        self._chunks: Generator[Chunk, None, None] | None = None

    @staticmethod
    def complete_trial(point: Point, tune: TuneSettings) -> Point:
        """A grid sends its trials the log's bytes, which for an open store are neither whole nor steady."""
        data = point.source.values.get("data")
        log = user_path(str(data.get("log") if isinstance(data, dict) else ""))
        with point.source.locating_errors():
            if has_journal(point.source.folder / log):
                raise SettingError(
                    "data.log",
                    f"{log} is open, or was never closed. Run the grid on a LiveBandit.backup of it.",
                )
        return point

    def start(self, state: State | None) -> None:
        self._parts = [Evidence(**part) for part in state["parts"]] if state else [Evidence(), Evidence()]
        self._unseen = list(state["unseen"]) if state else [0.0, 0.0]
        self._weight_so_far = state.get("weight_so_far", 1.0) if state else 1.0
        self._target.start(state and state["target"])
        self.done = sum(part.rows for part in self._parts)
        if not self.finished:
            self._models = [] if isinstance(self._target, ItemTarget) else self._fit_reward_models()
            self._chunks = (chunk for chunk in self._read() if chunk.start >= self.done)

    def step(self) -> Metrics:
        assert self._chunks is not None
        chunk = next(self._chunks)
        part = int(chunk.start >= self._selection_rows)
        probabilities = self._target.probabilities(chunk)
        by_row = np.broadcast_to(probabilities, (len(chunk), probabilities.shape[-1]))
        weights = by_row[np.arange(len(chunk)), chunk.arms] / chunk.propensities
        earlier = self._weights_of_earlier_slots(chunk, weights)
        modelled_target, modelled_logged = self._modelled(chunk, part, probabilities)
        self._parts[part] += Evidence.of(
            weights=earlier * weights,
            rewards=chunk.rewards,
            modelled_target=earlier * modelled_target,
            modelled_logged=modelled_logged,
            clip=self.settings.clip,
            follows=None if chunk.slots is None else chunk.slots["follows"].to_numpy(),
        )
        self._unseen[part] += float(by_row[:, self._is_unseen].sum())
        self.done += len(chunk)
        if self.done == self.total and self.settings.target.is_fitted:
            for unscored in self._chunks:
                self._target.learn(unscored)
        so_far = self._findings(*([part] if self.settings.target.is_fitted else [0, 1]))
        return {"row": self.done, **self._scores(), **{key: so_far[key] for key in _IN_EVERY_ROW}}

    def get_state(self) -> State:
        parts = [asdict(part) for part in self._parts]
        return {
            "parts": parts,
            "unseen": list(self._unseen),
            "weight_so_far": self._weight_so_far,
            "target": self._target.get_state(),
        }

    def result(self) -> Result:
        settings = self.settings
        held_out = self._findings(1)
        main = held_out if settings.target.is_fitted else self._findings(0, 1)
        estimator = "cascade" if self._summary.conditional else "item-position"
        return {
            "data": self.description,
            "target": self._target.description,
            "confidence": settings.confidence,
            "scored_on": "held_out" if settings.target.is_fitted else "all",
            **({"slot_estimator": estimator} if len(self._summary.slots) > 1 else {}),
            **main,
            "warnings": main["warnings"] + self._plan.warnings,
            **self._scores(),
            "held_out": held_out | {"warnings": held_out["warnings"] + self._plan.warnings},
        }

    def artifacts(self) -> dict[str, Any]:
        return {"policy.safetensors": policy} if (policy := self._target.policy()) else {}

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()

    def _read(self) -> Generator[Chunk, None, None]:
        _, arms, features = self._model_shape
        most = _MAX_NESTED_ROWS_PER_STEP if self._plan.fields.nested else _MAX_ROWS_PER_STEP
        size = min(math.ceil(self.total / _STEPS), most, _MAX_CELLS_PER_STEP // max(arms, features))
        if batch := self.settings.target.batch:
            size = batch * max(1, size // batch)
        bounds = (0, self._selection_rows, self.total, self._summary.rows)
        ends = [
            min(at + size, end) for start, end in itertools.pairwise(bounds) for at in range(start, end, size)
        ]
        log = self._plan.log
        try:
            for chunk in chunks(log.batches(self._plan.fields), self._target.arms, ends):
                if log.has_changed(thorough=chunk.start + len(chunk) in bounds):
                    raise LogChanged
                yield chunk
        except InputError:  # the first pass found no fault
            if log.has_changed(thorough=True):
                raise LogChanged from None
            raise

    def _weights_of_earlier_slots(self, chunk: Chunk, weights: np.ndarray) -> np.ndarray:
        """Where a propensity is given the slots before it, the target must have filled those alike too."""
        earlier = np.ones(len(chunk))
        if chunk.slots is not None:
            for row in np.flatnonzero(chunk.slots["conditional"] & chunk.slots["follows"]):
                earlier[row] = earlier[row - 1] * weights[row - 1] if row else self._weight_so_far
        self._weight_so_far = float(earlier[-1] * weights[-1])
        return earlier

    def _modelled(self, chunk: Chunk, part: int, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards that the model expects of the target's choices, and of the logged ones."""
        if (expected := self._target.expected_rewards) is not None:
            return (probabilities * expected).sum(axis=1), expected[np.arange(len(chunk)), chunk.arms]
        x, folds = self._model_inputs(chunk)
        model = self._models[part]
        return model.expect(x, folds, probabilities), model.predict(x, folds, chunk.arms)

    def _model_inputs(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        folds = chunk.random(self.settings.seed, _FOLDS).integers(self.settings.folds, size=len(chunk))
        return chunk.encoded(self._summary.encoding), folds

    def _fit_reward_models(self) -> list[RewardModel]:
        """One for each part. The first learns no held-out reward, so that none can sway a grid's choice."""
        sums = RewardSums(*self._model_shape)
        models = []
        for chunk in self._read():
            if chunk.start == self.total:
                break
            if chunk.start == self._selection_rows:
                models.append(sums.fit())
            sums.add(*self._model_inputs(chunk), chunk.arms, chunk.rewards)
        return [*models, sums.fit()]

    def _scores(self) -> dict[str, float]:
        return {"selection_reward": self._parts[0].mean("dr"), "held_out_reward": self._parts[1].mean("dr")}

    def _findings(self, *parts: int) -> dict[str, Any]:
        evidence = sum((self._parts[part] for part in parts), Evidence())
        waiting = self._plan.log.waiting if self.total > self._plan.log.rows_before_waiting else 0
        support = Support(
            forced=self._summary.forced / self._summary.rows if len(self._target.arms) > 1 else 0.0,
            never_shown=self._never_shown,
            unseen=sum(self._unseen[part] for part in parts) / evidence.rows,
            learnt=self._target.trained_on_log,
            waiting=waiting / (waiting + self.total),
            cascade=self._summary.conditional,
        )
        return findings(evidence, support, self.settings.confidence)
