"""Evaluating a policy with no environment, on episodes that it was not trained on."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from manyarms_models.offline._coverage import Coverage, Embedding, relevance
from manyarms_models.offline._learner import Policy, actions_of
from manyarms_models.offline._simulator import Rollouts, Simulator, replay, roll_out
from manyarms_models.offline._transitions import Transitions, episode_bounds, episode_returns, with_step_limit
from manyarms_models.offline._verdict import Comparison, LoggedReturns, welch_margin
from manyarms_models.spaces import ActionSpace, checked_actions

_MAX_ROWS_PER_PART = 50_000
_MAX_UNDISCOUNTED_STEPS = 1000
_NEGLIGIBLE_DISCOUNT = 0.002
_REPLICATES = 8
_MIN_ROLLOUTS = 64
_STEPS_PER_REPLICATE = 8000

# These thresholds were chosen on the development seeds of benchmarks/offline_verdict.py.
_MIN_COVERAGE = 0.8
_MIN_COVERAGE_OF_A_LOSS = 0.4
# An action that the logging policy avoids may cost more than any logged reward.
_MIN_COVERAGE_BESIDE_A_RULE = 0.97
_REPLAYED_STEPS = 20
_MAX_REPRODUCTION_ERROR = 0.5  # in standard deviations of an episode's return
_SPARE_ERRORS = 2  # beyond that error, the interval must clear zero by this many more reproduction errors


class HeldOutEvaluator:
    """Evaluates policies offline, on a split of the log's episodes into training, validation and test.

    Returns are estimated by playing the policy in a simulator that is fitted to the log. The estimates are
    pessimistic: once the policy leaves the log's coverage, it earns the worst that the logged rewards allow.

    Args:
        log: The whole log.
        actions: The number of discrete actions, or the range of continuous ones.
        holdout: The share of the episodes for validation and test together, up to 50,000 rows each.
        gamma: The discount.
        seed: Seeds the split.

    Attributes:
        training_rows: The rows that are not held out.

    Raises:
        ValueError: If the log has fewer than three episodes.
    """

    name: Literal["simulator"] = "simulator"

    def __init__(
        self, log: Transitions, actions: ActionSpace, holdout: float, gamma: float, seed: int
    ) -> None:
        self.gamma = gamma
        self._bounds = episode_bounds(log)
        lengths = np.diff(self._bounds)
        if len(lengths) < 3:
            raise ValueError(
                f"the log has {len(lengths)} episode(s), and with no env it takes three: for training, "
                "validation and testing. Give an env, or mark where the episodes end."
            )
        self._log = with_step_limit(log)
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

    def returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        """Estimate a lower bound on a policy's discounted return.

        Args:
            policy: The policy.
            fresh: Use the test episodes, which play no role in model selection, in place of the validation
                episodes.

        Returns:
            An estimate from the first observation of each of those episodes.

        Raises:
            ValueError: If the policy gives an impossible action.
        """
        episodes = np.flatnonzero(self._parts == int(fresh))
        repeated = np.repeat(episodes, math.ceil(_MIN_ROLLOUTS / len(episodes)))
        simulator = self._tester if fresh else self._selector
        rollouts = self._roll_out(simulator, policy, repeated, self._horizon, self._rng(5))
        worst = rollouts.bounds(self._horizon, self.gamma, self._reward_range)[:, 0]
        return worst.reshape(len(episodes), -1).mean(axis=1)

    def logged_reward(self) -> float:
        """Estimate the logging policy's return, on the scale of `returns`.

        Returns:
            The mean discounted return of the validation episodes.
        """
        return float(self._logged[self._parts == 0].mean())

    def compare(self, policy: Policy, returns: np.ndarray | None = None) -> Comparison:
        """Compare a policy with the logging policy, on the test episodes.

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
            return Comparison("undecided", "The log has too few episodes for an interval. Log more.")
        discounted, whole, exits = self._replicate(policy)
        low, high = (discounted.mean(axis=(0, 1)) - self._logged.mean()).tolist()
        below, above = (self._margin(discounted[..., end], held_out) for end in (0, 1))
        evidence = f"By an estimate from {held_out:,} held-out episodes"
        coverage = self._share_covered(exits)
        comparison = replace(
            Comparison.of_interval(low, low - below, high + above, evidence), coverage=coverage
        )

        error = self._reproduction_error
        is_faithful = error <= _MAX_REPRODUCTION_ERROR * self._logged.std() + self._rounding
        # A policy is judged worse by its best case outside the log's coverage. Only a log that explored shows
        # what that best case is.
        is_clear_loss = comparison.verdict == "worse" and self._coverage.logger.explores_everywhere
        if coverage < (_MIN_COVERAGE_OF_A_LOSS if is_clear_loss else _MIN_COVERAGE):
            reason = f"In {1 - coverage:.0%} of its episodes the policy leaves what the log covers."
        elif not is_faithful and max(low - below, -high - above) < _SPARE_ERRORS * error:
            reason = f"On held-out episodes the simulator misses the log's own return by {error:.3g}."
        elif comparison.verdict == "better" and (doubt := self._doubt_of_a_gain(coverage)):
            reason = doubt
        elif comparison.verdict != "undecided" and not (whole[0] > 0 if low > 0 else whole[1] < 0):
            reason = "The difference does not hold over whole episodes, without the discount."
        else:
            return comparison
        return replace(comparison, verdict="undecided", reason=reason)

    def _margin(self, returns: np.ndarray, held_out: int) -> float:
        """Return the margin of error of the mean of `returns` (simulators, rollouts) minus the log's mean."""
        simulated = _variance_of_mean(returns), min(held_out, _REPLICATES) - 1
        logged = self._logged.var(ddof=1) / len(self._logged), len(self._logged) - 1
        return welch_margin(simulated, logged) + self._reproduction_error + self._rounding

    def _doubt_of_a_gain(self, coverage: float) -> str | None:
        """Return a reason why this log cannot show a gain, whatever the simulator says, or `None`."""
        log = self._log
        logger = self._coverage.logger
        if logger.is_deterministic:
            return (
                "A fixed rule seems to have chosen the logged actions, so the log cannot show what others "
                "earn. Log some random actions."
            )
        if logger.withholds_actions and coverage < _MIN_COVERAGE_BESIDE_A_RULE:
            return f"In {1 - coverage:.0%} of its episodes the policy acts where the log has no evidence."
        are_fragments = (
            self._lengths.max() == 1
            and (log.timeouts & (log.observations != log.next_observations).any(axis=1)).mean() > 0.5
        )
        if are_fragments or LoggedReturns.of(log, self._horizon).is_mostly_cut:
            return "Most logged steps are in episodes that were cut short, so later losses could be hidden."
        return None

    def _replicate(self, policy: Policy) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Play in several simulators, each fitted to a random half of the rows.

        Returns:
            The bounds on each discounted return, (simulators, rollouts, 2); the bounds on the mean
            undiscounted gain over the log; and the step at which each rollout left the log.
        """
        rng = self._rng(6)
        steps = min(int(self._lengths.max()), _MAX_UNDISCOUNTED_STEPS)
        count = max(_MIN_ROLLOUTS, _STEPS_PER_REPLICATE // self._horizon)
        discounted = []
        whole = []
        exits = []
        for simulator in self._replicates:
            episodes = np.resize(rng.permutation(len(self._lengths)), count)
            rollouts = self._roll_out(simulator, policy, episodes, max(self._horizon, steps), rng)
            discounted.append(rollouts.bounds(self._horizon, self.gamma, self._reward_range))
            whole.append(rollouts.bounds(steps, 1.0, self._reward_range))
            exits.append(rollouts.exits)
        logged = LoggedReturns.of(self._log, steps).returns.mean()
        return np.array(discounted), np.mean(whole, axis=(0, 1)) - logged, np.concatenate(exits)

    def _roll_out(
        self,
        simulator: Simulator,
        policy: Policy,
        episodes: np.ndarray,
        horizon: int,
        rng: np.random.Generator,
    ) -> Rollouts:
        def act(observations: np.ndarray) -> np.ndarray:
            return checked_actions(actions_of(policy, observations), len(observations), self._actions)

        starts = self._log.observations[self._bounds[episodes]]
        return roll_out(simulator, self._coverage, act, starts, horizon, rng)

    def _share_covered(self, exits: np.ndarray) -> float:
        """Return the probability of staying within the log's coverage for a logged episode's length.

        Leaving the coverage late in an episode is discounted.
        """
        steps = exits[exits < np.inf]
        lasting = 1 - np.searchsorted(np.sort(self._lengths), steps, side="right") / len(self._lengths)
        return 1 - float(lasting @ self.gamma**steps) / len(exits)

    def _simulator(self, training: np.ndarray, held_out: np.ndarray, rng: np.random.Generator) -> Simulator:
        return Simulator(
            self._log[training], self._log[held_out], self._embedding, self._coverage.radius / 2, rng
        )

    @cached_property
    def _selector(self) -> Simulator:
        return self._simulator(self._known, self._selecting, self._rng(3))

    @cached_property
    def _replicates(self) -> list[Simulator]:
        rng = self._rng(9)

        def half(rows: np.ndarray) -> np.ndarray:
            return rng.permutation(rows)[: math.ceil(len(rows) / 2)]

        return [self._simulator(half(self._known), half(self._testing), rng) for _ in range(_REPLICATES)]

    @cached_property
    def _tester(self) -> Simulator:
        return self._simulator(self._known, self._testing, self._rng(4))

    @cached_property
    def _reproduction_error(self) -> float:
        """The simulator's error on the return of episodes that it has not seen, given their actions."""
        unseen = self._log[self._selecting]
        simulated = replace(unseen, rewards=replay(self._tester, unseen, _REPLAYED_STEPS, self._rng(7)))
        errors = episode_returns(simulated, self.gamma) - episode_returns(unseen, self.gamma)
        # Subtract the standard error, since random rewards differ in any replay.
        luck = errors.std() / math.sqrt(len(errors))
        return max(0.0, float(abs(errors.mean()) - luck))

    @cached_property
    def _known(self) -> np.ndarray:
        """The training rows that the simulators are fitted to: a random sample of whole episodes."""
        order = self._rng(8).permutation(np.flatnonzero(self._parts == 2))
        taken = order[np.cumsum(self._lengths[order]) - self._lengths[order] < _MAX_ROWS_PER_PART]
        return np.flatnonzero(np.repeat(np.isin(np.arange(len(self._lengths)), taken), self._lengths))

    @cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self._log[self._known], self._log[self._selecting], self._rng(1))

    @cached_property
    def _embedding(self) -> Embedding:
        known = self._log[self._known]
        rng = self._rng(2)
        return Embedding.fit(known, rng, relevance(known, self.gamma, rng))

    @cached_property
    def _horizon(self) -> int:
        """The number of steps that count: up to the log's step limit, or until the discount is negligible."""
        visible = math.ceil(math.log(_NEGLIGIBLE_DISCOUNT, self.gamma)) if self.gamma else 1
        longest = int(self._lengths.max())
        timed_out = ~self._log.terminals[self._bounds[1:] - 1]
        is_limited = longest == 1 or timed_out[self._lengths == longest].any()
        return min(longest, visible) if is_limited else visible

    @cached_property
    def _logged(self) -> np.ndarray:
        return LoggedReturns.of(self._log, self._horizon, self.gamma).returns

    @cached_property
    def _rounding(self) -> float:
        """The error allowed for leaving out the steps whose discount is negligible."""
        return 2 * _NEGLIGIBLE_DISCOUNT * float(np.abs(self._logged).mean())

    @cached_property
    def _reward_range(self) -> np.ndarray:
        return np.array([self._log.rewards.min(), self._log.rewards.max()], float)

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(4, stream)))


def _variance_of_mean(returns: np.ndarray) -> float:
    """Estimate the variance of the mean of (simulators, rollouts), from simulators on random halves."""
    simulators, rollouts = returns.shape
    of_rollouts = returns.var(axis=1, ddof=1).mean() / rollouts
    of_rows = max(0.0, returns.mean(axis=1).var(ddof=1) - of_rollouts)
    return float(of_rows * (1 + 1 / simulators) + of_rollouts / simulators)
