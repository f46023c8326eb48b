"""Evaluating a policy with no environment, on episodes that it was not trained on."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from manyarms_models import checks
from manyarms_models.offline._distance import Distance
from manyarms_models.offline._fqe import FittedQ, Neighbourhoods, Points
from manyarms_models.offline._learner import Policy, actions_of
from manyarms_models.offline._transitions import Transitions, episode_bounds, episode_returns
from manyarms_models.offline._verdict import Comparison, margin
from manyarms_models.spaces import ActionSpace, checked_actions

_MAX_ROWS_PER_PART = 50_000
_MAX_SAMPLED_ROWS = 5000
_MAX_STARTS = 20_000
_MAX_UNDISCOUNTED_STEPS = 2000
_NEGLIGIBLE_DISCOUNT = 0.002

# These four were chosen on the development pairs of benchmarks/offline_verdict.py.
_RADIUS_QUANTILE = 0.99
_RADIUS_FACTOR = 1.5
_MIN_COVERAGE = 0.8
_MAX_REPRODUCTION_ERROR = 0.5  # in deviations of an episode's return


class HeldOutEvaluator:
    """Splits a log's episodes three ways: to train on, to choose a policy by, and to give the verdict.

    Returns are estimated by fitted Q evaluation on one held-out part. They are cautious: once the policy
    leaves what that part covers, it counts as earning the worst that the log's rewards allow.

    Args:
        log: The whole log.
        actions: The number of discrete actions, or the range of continuous ones.
        holdout: The share of the episodes that the last two parts share, up to 50,000 rows each.
        gamma: The discount.
        seed: Seeds the split.

    Attributes:
        training_rows: The rows that are not held out.

    Raises:
        ValueError: If an argument is out of range, or the log has fewer than three episodes.
    """

    name: Literal["fqe"] = "fqe"

    def __init__(
        self, log: Transitions, actions: ActionSpace, holdout: float, gamma: float, seed: int
    ) -> None:
        if not 0 < checks.number("holdout", holdout) < 1:
            raise ValueError(f"holdout is {holdout!r}; it must be above 0 and below 1.")
        self.gamma = checks.number("gamma", gamma, at_least=0, at_most=0.9999)
        self._bounds = episode_bounds(log)
        lengths = np.diff(self._bounds)
        if len(lengths) < 3:
            raise ValueError(
                f"the log has {len(lengths)} episode(s), and with no env it takes three: to train on, "
                "to choose by and to test. Give an env, or mark where the episodes end."
            )
        self._log = log
        self._actions = actions
        self._seed = seed
        self._lengths = lengths
        wanted = min(holdout * len(lengths), 2 * _MAX_ROWS_PER_PART / lengths.mean())
        each = min(max(1, round(wanted / 2)), (len(lengths) - 1) // 2)
        order = self._rng(0).permutation(len(lengths))
        self._parts = np.minimum(order // each, 2)
        self._selecting, self._testing, self.training_rows = (
            np.flatnonzero(np.repeat(self._parts == part, lengths)) for part in range(3)
        )
        self._sampled_episodes = np.flatnonzero(order >= len(lengths) - _MAX_STARTS)
        self._indexes: dict[bool, tuple[Neighbourhoods, float]] = {}

    def returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        """Estimate a policy's discounted return, cautiously.

        Args:
            policy: The policy.
            fresh: Use the part that plays no role in any choice.

        Returns:
            An estimate from the first observation of each of that part's episodes.

        Raises:
            ValueError: If the policy gives an impossible action.
        """
        episodes = np.flatnonzero(self._parts == int(fresh))
        return self._fit(policy, episodes, fresh=fresh).bounds(self._horizons[episodes], self.gamma)[:, 0]

    def logged_reward(self) -> float:
        """Measure the logging policy, on the scale of `returns`.

        Returns:
            The mean discounted return of the episodes that choose.
        """
        return float(self._logged[self._parts == 0].mean())

    def compare(self, policy: Policy, returns: np.ndarray | None = None) -> Comparison:
        """Compare a policy with the log's own, on the part that played no role in any choice.

        The interval spans the worst and the best case outside the log's coverage. It is widened by the
        sampling error, and by the error with which the estimator reproduces the log's own return.

        Args:
            policy: The policy.
            returns: Not used, since estimates do not carry their own error.

        Returns:
            The comparison of their discounted returns.

        Raises:
            ValueError: If the policy gives an impossible action.
        """
        held_out = int((self._parts == 1).sum())
        if held_out < 2:
            return Comparison("undecided", "The log has too few episodes to measure luck. Log more.")
        episodes = self._sampled_episodes
        horizons = self._horizons[episodes]
        fitted = self._fit(policy, episodes, fresh=True)
        gains = fitted.bounds(horizons, self.gamma) - self._logged[episodes, None]
        low, high = gains.mean(axis=0).tolist()
        variance = fitted.variance(int(horizons.max()), self.gamma) + gains[:, 0].var(ddof=1) / len(gains)
        error, tolerance = self._reproduction_error
        half = margin(variance, held_out - 1) + error + self._rounding
        evidence = f"By an estimate from {held_out:,} held-out episodes"
        coverage = self._coverage(fitted)
        comparison = replace(
            Comparison.of_interval(low, low - half, high + half, evidence), coverage=coverage
        )

        if coverage < _MIN_COVERAGE:
            reason = f"In {1 - coverage:.0%} of its episodes the policy leaves what the log covers."
        elif error > tolerance:
            reason = f"On held-out episodes the estimator misses the log's own return by {error:.3g}."
        elif comparison.verdict != "undecided" and not self._holds_undiscounted(fitted, gained=low > 0):
            reason = "The difference does not hold over whole episodes, without the discount."
        else:
            return comparison
        return replace(comparison, verdict="undecided", reason=reason)

    def _fit(self, policy: Policy, episodes: np.ndarray, *, fresh: bool) -> FittedQ:
        """On one held-out part, for the first observations of `episodes`."""
        rows = self._testing if fresh else self._selecting
        log = self._log
        asked = np.concatenate([log.next_observations[rows], log.observations[self._bounds[episodes]]])
        chosen = checked_actions(actions_of(policy, asked.copy()), len(asked), self._actions)
        if fresh not in self._indexes:
            self._indexes[fresh] = self._index(rows)
        neighbourhoods, radius = self._indexes[fresh]
        points = self._distance.points(asked, chosen)
        return FittedQ(
            neighbourhoods, log.rewards[rows], log.terminals[rows], points, radius, self._reward_range
        )

    def _index(self, rows: np.ndarray) -> tuple[Neighbourhoods, float]:
        """A point is covered if it lies about as near to these rows as the log's other episodes do."""
        neighbourhoods = Neighbourhoods(self._logged_points(rows))
        others = self._rng(1).permutation(self.training_rows)[:_MAX_SAMPLED_ROWS]
        distances = neighbourhoods.nearest(self._logged_points(others))[0][:, 0]
        distances = distances[np.isfinite(distances)]
        radius = _RADIUS_FACTOR * float(np.quantile(distances, _RADIUS_QUANTILE)) if len(distances) else 0.0
        return neighbourhoods, radius

    def _coverage(self, fitted: FittedQ) -> float:
        """The chance of staying covered for as long as a logged episode lasts. Late exits are discounted."""
        horizon = int(min(self._horizons.max(), self._lengths.max()))
        lasting = 1 - np.cumsum(np.bincount(self._lengths))[:horizon] / len(self._lengths)
        return max(0.0, 1 - float(fitted.exits(horizon) @ (lasting * self.gamma ** np.arange(horizon))))

    def _holds_undiscounted(self, fitted: FittedQ, *, gained: bool) -> bool:
        """A policy may gain early and lose more later. Only a clear reversal counts."""
        episodes = self._sampled_episodes
        steps = min(int(self._lengths.max()), _MAX_UNDISCOUNTED_STEPS)
        horizons = np.where(self._timed_out, self._lengths, steps)[episodes].clip(max=steps)
        totals = np.concatenate([[0], np.cumsum(self._log.rewards, dtype=float)])
        firsts = self._bounds[episodes]
        logged = (totals[firsts + np.minimum(self._lengths[episodes], steps)] - totals[firsts]).mean()
        low, high = fitted.bounds(horizons, 1.0).mean(axis=0)
        return bool(low > logged if gained else high < logged)

    @cached_property
    def _reproduction_error(self) -> tuple[float, float]:
        """How far the estimator misses the log's own return, and how far it may.

        It is given the logged actions. Each step looks for its neighbours in the other held-out part, since
        it would otherwise just retrace its episode.
        """
        log = self._log
        rows = np.concatenate([self._selecting, self._testing])
        episodes = np.flatnonzero(self._parts < 2)
        firsts = self._bounds[episodes]
        row_parts = np.repeat([0, 1], [len(self._selecting), len(self._testing)])
        following = rows + ~(log.terminals[rows] | log.timeouts[rows])
        logged = self._logged_points(rows)
        asked = self._distance.points(
            np.concatenate([log.next_observations[rows], log.observations[firsts]]),
            log.actions[np.concatenate([following, firsts])],
        )
        other_parts = 1 - np.concatenate([row_parts, self._parts[episodes]])
        fitted = FittedQ(
            Neighbourhoods(replace(logged, groups=2 * logged.groups + row_parts)),
            log.rewards[rows],
            log.terminals[rows],
            replace(asked, groups=2 * asked.groups + other_parts),
            math.inf,
            self._reward_range,
        )
        low, high = fitted.bounds(self._horizons[episodes], self.gamma).mean(axis=0)
        actual = self._logged[episodes]
        error = max(0.0, low - actual.mean(), actual.mean() - high)
        return float(error), _MAX_REPRODUCTION_ERROR * float(self._logged.std()) + self._rounding

    @cached_property
    def _horizons(self) -> np.ndarray:
        """For how many steps a policy is followed from each episode's start: as long as the log's was."""
        lengths = self._lengths
        visible = math.ceil(math.log(_NEGLIGIBLE_DISCOUNT, self.gamma)) if self.gamma else 1
        longest = lengths.max()
        limited = longest == 1 or self._timed_out[lengths == longest].any()
        return np.where(self._timed_out, lengths, longest if limited else visible).clip(max=visible)

    @cached_property
    def _timed_out(self) -> np.ndarray:
        return ~self._log.terminals[self._bounds[1:] - 1]

    @cached_property
    def _logged(self) -> np.ndarray:
        return episode_returns(self._log, self.gamma)

    @cached_property
    def _rounding(self) -> float:
        """An estimate leaves out the steps whose discount is negligible."""
        return 2 * _NEGLIGIBLE_DISCOUNT * float(np.abs(self._logged).mean())

    @cached_property
    def _reward_range(self) -> np.ndarray:
        return np.array([self._log.rewards.min(), self._log.rewards.max()], float)

    @cached_property
    def _distance(self) -> Distance:
        return Distance.fit(self._log[self.training_rows], self.gamma, self._rng(2))

    def _logged_points(self, rows: np.ndarray) -> Points:
        return self._distance.points(self._log.observations[rows], self._log.actions[rows])

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(4, stream)))
