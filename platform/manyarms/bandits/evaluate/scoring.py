"""The later passes over a log: fitting the reward model to a sample, and scoring the targets on every row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from manyarms.bandits.evaluate.pieces import LogChanged, Piece
from manyarms.bandits.evaluate.plan import Plan
from manyarms.bandits.evaluate.targets import Choices, Chunk, of_logged_arms
from manyarms.bandits.logs.log import Batch, Fields, Log
from manyarms_models.estimators.moments import Moments, user_buckets
from manyarms_models.estimators.off_policy import Evidence, robust_terms
from manyarms_models.estimators.reward_model import RewardModel, RewardSums, random_projection
from manyarms_models.state import State

_STEPS = 40
_MAX_ROWS_PER_STEP = 2**22
_MAX_NESTED_ROWS_PER_STEP = 2**13
_MAX_ROWS_PER_CHUNK = 2**16
_MAX_CELLS_PER_CHUNK = 2**21
_MIN_SAMPLE_ROWS = 2**18
_SAMPLE_ROWS_PER_COEFFICIENT = 200
_SAMPLE_STRETCHES = 16
_FOLDS = 0  # identifies the random stream that assigns rows to folds


@dataclass(frozen=True)
class Tally:
    """The sufficient statistics of some rows, for all targets. Adding two joins their rows.

    Attributes:
        evidence: Each target's statistics.
        paired: For several targets, the moments of the rows' counts and of each one's doubly robust term.
    """

    evidence: list[Evidence]
    paired: Moments

    @classmethod
    def empty(cls, targets: int) -> "Tally":
        return cls([Evidence()] * targets, Moments.empty(targets + 1))

    @classmethod
    def from_state(cls, state: State) -> "Tally":
        return cls(list(map(Evidence.from_state, state["evidence"])), Moments(**state["paired"]))

    def get_state(self) -> State:
        return asdict(self)

    def __add__(self, other: "Tally") -> "Tally":
        evidence = [own + more for own, more in zip(self.evidence, other.evidence, strict=True)]
        return Tally(evidence, self.paired + other.paired)


class Scorer:
    """Scores the targets on the rows from `first` to before `end`. Each worker gets a copy.

    The rows are split at `held_out` into a selection part and a held-out part. A grid ranks its trials on the
    selection part, so the estimate on the held-out part stays unbiased.

    Attributes:
        carried: For each target, the product of the weights of the latest ranking's slots.
    """

    _model: RewardModel

    def __init__(self, plan: Plan, first: int, *, charted: bool) -> None:
        """Choose the held-out rows and the step size.

        With `charted`, the log is scored in many short steps, to give a chart its points. Short steps are
        also used whenever a target learns, and it is updated in each step.
        """
        settings, fields, summary = plan.settings, plan.fields, plan.summary
        self.targets = targets = plan.targets
        self.first = first
        self.end = end = plan.end
        self.held_out = end - math.ceil(round(settings.holdout * (end - first), 6))
        self.carried = [1.0] * len(targets)
        self._seed = settings.seed
        self._folds = settings.folds
        self._clip = settings.clip
        self._by_user = settings.data.unit is not False
        self._fields = fields
        self._names = list(summary.arms)
        self._places = summary.places
        self._encoding = summary.encoding
        self._is_shown = (summary.shown > 0) | fields.by_place
        learns = any(each.is_fitted or each.has_reward_model for each in targets)
        self._names_all_arms = fields.by_place or learns
        limit = RewardSums.max_features(settings.folds, len(self._names))
        self._projection = random_projection(self._encoding.width, limit)
        steps = _STEPS if charted or learns else 1
        step = min(math.ceil(end / steps), _MAX_NESTED_ROWS_PER_STEP if fields.nested else _MAX_ROWS_PER_STEP)
        batch = max(target.batch or 1 for target in settings.named_targets.values())
        self._step = batch * max(1, step // batch)

    def end_of_step(self, row: int) -> int:
        """Return the end (exclusive) of the step that contains `row`."""
        return min((row // self._step + 1) * self._step, self.held_out if row < self.held_out else self.end)

    def fit_reward_model(self, pieces: Sequence[Piece]) -> None:
        """Fit the reward model on the rows before `held_out`, so that held-out rewards cannot affect a grid.

        The same model scores the held-out rows too: with a model for each part, a log that is sorted by arm
        or reward would bias the estimate. On a long log the model is fitted to evenly spaced ranges of rows,
        enough that more would hardly help.
        """
        if all(target.has_reward_model for target in self.targets):
            return
        width = self._encoding.width if self._projection is None else self._projection.shape[1]
        shape = (self._folds, len(self._names), width)
        sample = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEFFICIENT * shape[1] * shape[2])
        stretches = [(0, self.held_out)]
        if 2 * sample < self.held_out:
            starts = (self.held_out * number // _SAMPLE_STRETCHES for number in range(_SAMPLE_STRETCHES))
            stretches = [(start, start + sample // _SAMPLE_STRETCHES) for start in starts]
        sums = RewardSums.empty(*shape)
        for piece in pieces:
            for chunk in self._chunks(
                piece, stretches, replace(self._fields, raw=(), target_probabilities=())
            ):
                arms = chunk.places[chunk.rows.arms]
                sums.add(self._features(chunk), self._folds_of(chunk), arms, chunk.rows.rewards)
        self._model = sums.fit()

    def scores(self, piece: Piece, start: int) -> Iterator[tuple[int, list[Tally]]]:
        """Score a piece from row `start` on, a chunk at a time.

        Yield the next row to score, and the chunk's statistics for the selection part and the held-out part.
        """
        for target in self.targets:
            if start <= max(piece.start, self.first) and not target.is_fitted:
                target.start(None)  # so that the piece gives the same result on any worker
        for chunk in self._chunks(piece, [(start, self.end)], self._fields):
            parts = [Tally.empty(len(self.targets))] * 2
            parts[chunk.start >= self.held_out] = self._tally(chunk)
            stop = chunk.start + len(chunk.rows)
            for target in self.targets if stop == self.end_of_step(chunk.start) else ():
                target.catch_up()
            yield stop, parts

    def score_piece(
        self, log: Log, piece: Piece, start: int, states: list[State] | None
    ) -> tuple[int, list[Tally]]:
        """Score a whole piece on a worker, and return the row where it ends and the summed statistics.

        `states` are the targets' saved states, for resuming in the middle of the piece.
        """
        for target, state in zip(self.targets, states or (), strict=False):
            target.start(state)
        total = [Tally.empty(len(self.targets))] * 2
        for _, parts in self.scores(piece._replace(log=log), start):
            total = [old + new for old, new in zip(total, parts, strict=True)]
        return min(piece.stop, self.end), total

    def _chunks(self, piece: Piece, stretches: list[tuple[int, int]], fields: Fields) -> Iterator[Chunk]:
        """Yield chunks of the piece's rows in the ascending ranges `stretches`. No chunk spans two steps."""
        own = [(start, stop) for start, stop in stretches if start < piece.stop and piece.start < stop]
        width = max(self._encoding.width, len(self._names), *(target.width for target in self.targets))
        size = max(1, min(_MAX_ROWS_PER_CHUNK, _MAX_CELLS_PER_CHUNK // width))
        for first, batch in piece.batches(fields, own[0][0], own[-1][1]) if own else ():
            for start, stop in own:
                row = max(start, first)
                while row < (
                    end := min(stop, first + len(batch), piece.stop, row + size, self.end_of_step(row))
                ):
                    yield Chunk(*self._renumbered(batch[row - first : end - first]), row, piece.log)
                    row = end

    def _renumbered(self, batch: Batch) -> tuple[Batch, np.ndarray]:
        """Convert a batch to the summary's arm names, and return it with each name's index in the summary.

        If every row lists the arms on offer, arms that no row offers may be dropped.
        """
        try:
            places = np.array([self._places[str(name)] for name in batch.names])
        except KeyError:
            raise LogChanged from None
        offered = batch.offered
        if offered is not None and not self._names_all_arms and offered.any(axis=1).all():
            kept = np.count_nonzero(offered, axis=0) > 0
            kept[batch.arms] = True
            names = [self._names[place] for place in places[kept]]
            arms = (kept.cumsum() - 1)[batch.arms]
            return replace(batch, names=names, arms=arms, offered=offered[:, kept]), places[kept]
        if offered is not None:
            offered = np.zeros((len(batch), len(self._names)), bool)
            offered[:, places] = batch.offered
            offered[~offered.any(axis=1)] = True
        renumbered = replace(batch, names=self._names, arms=places.take(batch.arms), offered=offered)
        return renumbered, np.arange(len(self._names))

    def _features(self, chunk: Chunk) -> np.ndarray:
        features = chunk.features(self._encoding)
        return features if self._projection is None else features @ self._projection

    def _folds_of(self, chunk: Chunk) -> np.ndarray:
        """Assign rows to cross-fitting folds. A user's rows share a fold, so their rewards cannot leak."""
        if (users := self._users(chunk.rows)) is not None:
            return user_buckets(users + self._seed % 2**32) % self._folds
        return (chunk.uniforms(self._seed, _FOLDS) * self._folds).astype(np.int64)

    def _users(self, batch: Batch) -> np.ndarray | None:
        return user_buckets(batch.units) if self._by_user and batch.units is not None else None

    def _tally(self, chunk: Chunk) -> Tally:
        batch = chunk.rows
        users = self._users(batch)
        folds = self._folds_of(chunk)
        counts = 1.0 if batch.counts is None else batch.counts
        evidence = []
        paired: list[np.ndarray | float] = [counts]
        for number, target in enumerate(self.targets):
            choices = target.choices(chunk)
            weights = choices.logged / batch.propensities
            if np.isnan(batch.propensities[0]):
                weights = np.zeros(len(batch))
            modelled_target, modelled_logged = self._modelled(chunk, choices, folds)
            if batch.slots is None:
                self.carried[number] = float(weights[-1])
            else:
                earlier = self._weights_of_earlier_slots(number, batch, weights)
                weights = earlier * weights
                modelled_target = earlier * modelled_target
            unseen = 0.0
            if choices.probabilities is not None:
                unseen = np.round(1 - choices.probabilities @ (1.0 * self._is_shown[chunk.places]), 9)
            evidence.append(
                Evidence.of(
                    weights=weights,
                    rewards=batch.rewards,
                    modelled_target=modelled_target,
                    modelled_logged=modelled_logged,
                    clip=self._clip,
                    unseen=unseen,
                    counts=batch.counts,
                    baseline=batch.baseline,
                    costs=batch.costs,
                    follows=batch.follows,
                    users=users,
                )
            )
            if len(self.targets) > 1:
                terms = robust_terms(weights, batch.rewards, modelled_target, modelled_logged, self._clip)
                paired.append(counts * terms)
        return Tally(evidence, Moments.of(paired, batch.follows, users) if paired[1:] else Moments.empty(2))

    def _modelled(self, chunk: Chunk, choices: Choices, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards that the model expects of the target's choices, and of the logged ones."""
        arms = chunk.rows.arms
        if (expected := choices.expected_rewards) is not None:
            return (choices.probabilities * expected).sum(axis=1), of_logged_arms(expected, arms)
        x = self._features(chunk)
        if choices.probabilities is None:  # the estimate stays unbiased only if the model ignores the arm
            return (self._model.predict(x, folds, None),) * 2
        of_target = self._model.expect(x, folds, choices.probabilities, chunk.places)
        return of_target, self._model.predict(x, folds, chunk.places[arms])

    def _weights_of_earlier_slots(self, target: int, batch: Batch, weights: np.ndarray) -> np.ndarray:
        """Return the product of the weights of the slots before each row, for conditional propensities."""
        assert batch.slots is not None
        earlier = np.ones(len(batch))
        for row in np.flatnonzero(batch.slots["conditional"] & batch.slots["follows"]):
            earlier[row] = earlier[row - 1] * weights[row - 1] if row else self.carried[target]
        self.carried[target] = float(earlier[-1] * weights[-1])
        return earlier
