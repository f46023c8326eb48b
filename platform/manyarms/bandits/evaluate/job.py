"""The evaluation job."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, ClassVar

from manyarms.bandits.evaluate.pieces import LogChanged, Piece, map_pieces
from manyarms.bandits.evaluate.plan import Plan
from manyarms.bandits.evaluate.report import REPORTER
from manyarms.bandits.evaluate.scoring import Scorer, Tally
from manyarms.bandits.evaluate.settings import EvaluateSettings
from manyarms.bandits.evaluate.verdict import Support, compared, findings
from manyarms.bandits.live.sqlite import has_journal
from manyarms.bandits.logs.files import is_uri
from manyarms.core.job import Metrics, Result, Tunable
from manyarms.core.paths import is_address, user_path
from manyarms.core.search import Point, TuneSettings
from manyarms.errors import InputError, SettingError
from manyarms_models.state import State

_IN_EVERY_ROW = ("rows", "estimates", "logging_policy", "gain", "effective_sample_size")


class EvaluateJob(Tunable[EvaluateSettings]):
    """Checks every row of a log, fits a reward model to a sample of it, and scores the targets step by step.

    With workers, the check waits for `start`, so that they can share it. Until then `total` is unknown.
    """

    settings_type = EvaluateSettings
    unit = "row"
    objectives: ClassVar = {"selection_reward": "max"}
    reporter = REPORTER

    def __init__(self, settings: EvaluateSettings) -> None:
        self._plan = Plan(settings)
        super().__init__(self._plan.settings)
        self.fingerprint = self._plan.fingerprint
        self.total = 0
        self._scores: Generator[tuple[int, list[Tally]], None, None] | None = None
        if not self.settings.workers:
            self._prepare(on_workers=False)

    @property
    def description(self) -> str:  # type: ignore[override]
        self._prepare(on_workers=False)
        return self._plan.description()

    @property
    def data_identity(self) -> str:
        return self._plan.log_digest

    @staticmethod
    def complete_trial(point: Point, tune: TuneSettings) -> Point:
        """Make a grid's trial run in one process. Refuse a store that is open or in PostgreSQL.

        Each trial is sent the log's file, so the file must be complete and must not change.
        """
        data = point.source.values.get("data")
        log = data.get("log") if isinstance(data, dict) else None
        with point.source.locating_errors():
            if is_address(log):
                raise SettingError(
                    "data.log", "a grid needs a store that does not change. Make one with `manyarms copy`."
                )
            if isinstance(log, str) and not is_uri(log) and has_journal(point.source.folder / user_path(log)):
                raise SettingError(
                    "data.log",
                    f"{log} is open, or was never closed. Run the grid on a LiveBandit.backup of it.",
                )
        return replace(point, source=point.source.overridden({"workers": 0}))

    def start(self, state: State | None) -> None:
        self._prepare(on_workers=True)
        plan = self._plan
        first = state["first"] if state else plan.first
        self._scorer = Scorer(plan, first, charted=hasattr(self, "folder"))
        self._parts = (
            list(map(Tally.from_state, state["parts"])) if state else [Tally.empty(len(plan.targets))] * 2
        )
        self.done = state["done"] if state else first
        for number, target in enumerate(plan.targets):
            target.start(state and state["targets"][number])
        if state:
            self._scorer.carried = list(state["carried"])
        if not self.finished:
            with self._watching_the_log():
                self._scorer.fit_reward_model(plan.summary.pieces)
            if any(file.has_changed(thorough=False) for file in plan.files):
                raise LogChanged
            self._scores = self._score(self.done)

    def step(self) -> Metrics:
        assert self._scores is not None
        end = self._scorer.end_of_step(self.done)
        while self.done < end:
            self.done, parts = next(self._scores)
            self._parts = [old + new for old, new in zip(self._parts, parts, strict=True)]
        part = int(self.done > self._scorer.held_out)
        so_far = self._findings(self._parts[part] if self._plan.fits else self._parts[0] + self._parts[1])
        return {"row": self.done, **self._part_rewards(so_far), **{key: so_far[key] for key in _IN_EVERY_ROW}}

    def get_state(self) -> State:
        return {
            "first": self._scorer.first,
            "done": self.done,
            "parts": [part.get_state() for part in self._parts],
            "carried": list(self._scorer.carried),
            "targets": [target.get_state() for target in self._plan.targets],
        }

    def result(self) -> Result:
        plan = self._plan
        warnings = plan.warnings()
        if first := self._scorer.first:
            warnings.insert(
                0,
                f"A saved policy seems to have been trained on the first {first:,} rows, "
                "so only later rows are scored.",
            )
        held_out = self._findings(self._parts[1])
        main = held_out if plan.fits else self._findings(self._parts[0] + self._parts[1])
        estimator = "cascade" if plan.summary.survey.conditional else "item-position"
        return {
            **{key: main[key] for key in ("verdict", "estimate", "gain")},
            "data": self.description,
            "confidence": self.settings.confidence,
            "scored_on": "held_out" if plan.fits else "all",
            **({"slot_estimator": estimator} if len(plan.summary.slots) > 1 else {}),
            **({"unit": plan.fields.unit} if plan.fields.unit else {}),
            **({"baseline_left_out": True} if plan.summary.survey.has_baseline else {}),
            **main,
            "warnings": main["warnings"] + warnings,
            **self._part_rewards(main),
            "held_out": held_out | {"warnings": held_out["warnings"] + warnings},
        }

    def artifacts(self) -> dict[str, Any]:
        """Return the fitted policy. Of several, that is the one with the highest estimate."""
        fitted = [
            (target, each)
            for target, each in zip(self._plan.targets, self._parts[1].evidence, strict=True)
            if target.is_fitted
        ]
        if not fitted or not (policy := max(fitted, key=lambda pair: pair[1].mean("dr"))[0].policy()):
            return {}
        policy.trained_on = {
            "rows": self.total,
            "landmarks": list(map(list, self._plan.summary.survey.landmarks)),
        }
        return {"policy.safetensors": policy}

    def close(self) -> None:
        if self._scores is not None:
            self._scores.close()

    def _prepare(self, *, on_workers: bool) -> None:
        if not self.total:
            self._plan.prepare(self.settings.resources() if on_workers else None)
            self.settings = self._plan.settings
            self.total = self._plan.end

    def _score(self, start: int) -> Generator[tuple[int, list[Tally]], None, None]:
        """Score the log from row `start`, and yield the next row to score with the new rows' statistics.

        In this process it yields after each chunk. With Ray workers it yields after each piece of the log.
        """
        pieces = [
            piece
            for piece in self._plan.summary.pieces
            if max(start, piece.start) < min(piece.stop, self.total)
        ]
        with self._watching_the_log():
            if (resources := self.settings.resources()) is None:
                for piece in pieces:
                    for stop, parts in self._scorer.scores(piece, start):
                        self._require_unchanged(piece, stop)
                        yield stop, parts
                return
            states = [target.get_state() for target in self._plan.targets]
            calls = [(piece.log, piece, start, states if piece.start < start else None) for piece in pieces]
            with closing(map_pieces(self._scorer.score_piece, calls, resources)) as answers:
                for piece, answer in zip(pieces, answers, strict=True):
                    if isinstance(answer, InputError):
                        raise answer
                    self._require_unchanged(piece, answer[0])
                    yield answer

    def _require_unchanged(self, piece: Piece, row: int) -> None:
        is_last = row == self.total or (piece.ends_file and row == piece.stop)
        if self._plan.files[piece.file].has_changed(thorough=is_last):
            raise LogChanged

    @contextmanager
    def _watching_the_log(self) -> Iterator[None]:
        """Report a bad row as a change to the log, if the log has changed since it was checked."""
        try:
            yield
        except InputError:
            if any(file.has_changed(thorough=True) for file in self._plan.files):
                raise LogChanged from None
            raise

    def _part_rewards(self, found: dict[str, Any]) -> dict[str, float]:
        target = list(self.settings.named_targets).index(found.get("best", "target"))
        rewards = (
            part.evidence[target].mean("dr") if self._plan.has_propensities else math.nan
            for part in self._parts
        )
        return dict(zip(("selection_reward", "held_out_reward"), rewards, strict=True))

    def _findings(self, tally: Tally) -> dict[str, Any]:
        plan = self._plan
        summary = plan.summary
        waiting = plan.log.waiting if self.total > plan.log.rows_before_waiting else 0
        confidence = 1 - (1 - self.settings.confidence) / len(plan.targets)  # Bonferroni
        found = {}
        for number, (name, target) in enumerate(zip(self.settings.named_targets, plan.targets, strict=True)):
            # candidate positions do not identify items
            wanted = () if plan.fields.by_place else target.wanted
            support = Support(
                has_propensities=plan.has_propensities,
                knows_all_arms=not self.settings.named_targets[name].column,
                forced=summary.survey.forced / summary.rows if len({*summary.arms, *wanted}) > 1 else 0.0,
                never_shown=[
                    arm
                    for arm in wanted
                    if arm not in summary.places or not summary.shown[summary.places[arm]]
                ],
                trained_on_rows=plan.trained_on[number] > self._scorer.first,
                waiting=waiting,
                cascade=summary.survey.conditional,
            )
            found[name] = {"target": target.description} | findings(
                tally.evidence[number], support, confidence
            )
        return found["target"] if self.settings.target else compared(found, tally, self.settings.confidence)
