"""The evaluation job."""

import itertools
import math
from collections.abc import Generator
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np

from manyarms.data.files import digest
from manyarms.errors import SettingError, as_setting_error
from manyarms.experiment.job import Metrics, Result, Tunable
from manyarms.experiment.search import Point, TuneSettings
from manyarms.experiment.settings import expand_user
from manyarms.jobs.evaluate.chunks import Chunk, chunks
from manyarms.jobs.evaluate.report import REPORTER
from manyarms.jobs.evaluate.scan import scan_log
from manyarms.jobs.evaluate.settings import EvaluateSettings, TargetSettings
from manyarms.jobs.evaluate.source import fields_for, open_log
from manyarms.jobs.evaluate.targets import FittedTarget, FixedTarget, SavedTarget, Target, saved_bandit
from manyarms.jobs.evaluate.verdict import Support, findings, listed
from manyarms.live.database import has_journal
from manyarms_models.ope import Evidence, RewardModel, RewardSums
from manyarms_models.state import State

_STEPS = 40
_MAX_ROWS_PER_STEP = 2**16
_MAX_CELLS_PER_STEP = 2**21
_UPDATES = 1000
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
        self._log, data = open_log(settings.data)
        saved = saved_bandit(settings.target.saved) if settings.target.saved else None
        self._fields = fields_for(settings, self._log, saved)
        self.fingerprint = self._log.fingerprint()
        self._summary = summary = scan_log(self._log, self._fields, data.arms, f"{self.fingerprint} {data!r}")
        for name in set(summary.empty_fields) & set(data.context or ()):
            raise SettingError(
                "data.context", f"{name} has no value in any row of the log. Correct or remove it."
            )
        for name in set(data.categorical) - set(summary.encoding.fields):
            raise SettingError("data.categorical", f"{name} is not in data.context. Add it there too.")
        settled = self._log.rows_before_waiting
        self.total = settled if 2 * settled >= summary.rows else summary.rows
        self._waiting = 0 if self.total == settled else self._log.waiting  # among the rows that are scored
        target = _with_defaults(settings.target, self.total)
        super().__init__(settings.model_copy(update={"data": data, "target": target, "workers": 0}))

        self._target: Target
        if saved and target.saved:
            self._target = SavedTarget(saved, target.saved, summary, self._log)
            self.fingerprint += f" {digest(target.saved)}"
        elif target.is_fitted:
            self._target = FittedTarget(target, summary, self._log, settings.seed)
        else:
            self._target = FixedTarget(target, summary)
        self._model_shape = (settings.folds, len(self._target.arms), summary.encoding.width)
        with as_setting_error("data.context"):
            RewardSums.check_size(*self._model_shape)
        self._selection_rows = self.total - math.ceil(round(settings.holdout * self.total, 6))
        self._never_shown = np.array([arm not in summary.shown for arm in self._target.arms])
        fields = summary.encoding.fields
        context = f"{len(fields):,} context field(s)" if fields else "no context"
        context += f", {summary.missing:,} missing values" if summary.missing else ""
        self.description = f"{data.log.name}: {self.total:,} rows, {len(summary.arms):,} arms, {context}"
        self._chunks: Generator[Chunk, None, None] | None = None

    @staticmethod
    def complete_trial(point: Point, tune: TuneSettings) -> Point:
        """A grid sends its trials the log's bytes, which for an open store are neither whole nor steady."""
        data = point.source.values.get("data")
        log = expand_user(str(data.get("log") if isinstance(data, dict) else ""))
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
        self._target.start(state and state["target"])
        self.done = sum(part.rows for part in self._parts)
        if not self.finished:
            self._models = self._fit_reward_models()
            self._chunks = (chunk for chunk in self._read() if chunk.start >= self.done)

    def step(self) -> Metrics:
        assert self._chunks is not None
        chunk = next(self._chunks)
        part = int(chunk.start >= self._selection_rows)
        probabilities = self._target.probabilities(chunk)
        x, folds = self._model_inputs(chunk)
        by_row = np.broadcast_to(probabilities, (len(chunk), probabilities.shape[-1]))
        self._parts[part] += Evidence.of(
            weights=by_row[np.arange(len(chunk)), chunk.arms] / chunk.propensities,
            rewards=chunk.rewards,
            modelled_target=self._models[part].expect(x, folds, probabilities),
            modelled_logged=self._models[part].predict(x, folds, chunk.arms),
            clip=self.settings.clip,
        )
        self._unseen[part] += float(by_row[:, self._never_shown].sum())
        self.done += len(chunk)
        if self.done == self.total and isinstance(self._target, FittedTarget):
            for unscored in self._chunks:
                self._target.learn(unscored)
        so_far = self._findings(*([part] if self.settings.target.is_fitted else [0, 1]))
        return {"row": self.done, **self._scores(), **{key: so_far[key] for key in _IN_EVERY_ROW}}

    def get_state(self) -> State:
        parts = [asdict(part) for part in self._parts]
        return {"parts": parts, "unseen": list(self._unseen), "target": self._target.get_state()}

    def result(self) -> Result:
        settings = self.settings
        held_out = self._findings(1)
        main = held_out if settings.target.is_fitted else self._findings(0, 1)
        return {
            "data": self.description,
            "target": self._target.description,
            "confidence": settings.confidence,
            "scored_on": "held_out" if settings.target.is_fitted else "all",
            **main,
            "warnings": main["warnings"] + self._warnings(),
            **self._scores(),
            "held_out": held_out | {"warnings": held_out["warnings"] + self._warnings()},
        }

    def artifacts(self) -> dict[str, Any]:
        return {"policy.safetensors": self._target.policy()} if isinstance(self._target, FittedTarget) else {}

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()

    def _read(self) -> Generator[Chunk, None, None]:
        _, arms, features = self._model_shape
        size = min(
            math.ceil(self.total / _STEPS), _MAX_ROWS_PER_STEP, _MAX_CELLS_PER_STEP // max(arms, features)
        )
        if batch := self.settings.target.batch:
            size = batch * max(1, size // batch)
        bounds = (0, self._selection_rows, self.total, self._summary.rows)
        ends = [
            min(at + size, end) for start, end in itertools.pairwise(bounds) for at in range(start, end, size)
        ]
        yield from chunks(self._log.batches(self._fields), self._target.arms, ends)

    def _model_inputs(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        folds = chunk.random(self.settings.seed, _FOLDS).integers(self.settings.folds, size=len(chunk))
        return self._summary.encoding.encode(chunk.context), folds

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
        support = Support(
            forced=self._summary.forced / self._summary.rows if len(self._target.arms) > 1 else 0.0,
            never_shown=[arm for arm in self._target.wanted if arm not in self._summary.shown],
            unseen=sum(self._unseen[part] for part in parts) / evidence.rows,
            learnt=self._target.trained_on_log,
            waiting=self._waiting / (self._waiting + self.total),
        )
        return findings(evidence, support, self.settings.confidence)

    def _warnings(self) -> list[str]:
        warnings = []
        if self._log.waiting:
            warning = f"{self._log.waiting:,} decision(s) still wait for a reward, and were left out."
            if later := self._summary.rows - self.total:
                warning += f" The {later:,} row(s) since the first of them may be lucky, and are not scored."
            warnings.append(warning)
        if empty := self._summary.empty_fields:
            warnings.append(f"The target's field(s) {listed(empty)} have no value in any row of the log.")
        if alike := self._summary.lookalike_arms:
            warnings.append(f"These count as different arms, though they look alike: {listed(alike)}.")
        if self._log.ignores_action_features and self.settings.target.is_fitted:
            known_by = self.settings.data.arm or "their place alone, since data.arm names no feature"
            warnings.append(
                f"The fitted policy uses no features of the actions. It knows them by {known_by}."
            )
        return warnings


def _with_defaults(target: TargetSettings, rows: int) -> TargetSettings:
    if not target.is_fitted:
        return target
    defaults = target.options() | {"batch": min(math.ceil(rows / _UPDATES), _UPDATES), "replay": False}
    return target.model_copy(update=defaults | target.model_dump(exclude_none=True))
