"""Judging a policy with no environment: fitted Q evaluation on held-out episodes."""

import math
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import linalg

from manyarms_models import checks
from manyarms_models.offline._neural import moments
from manyarms_models.offline._trainee import Policy, actions_of
from manyarms_models.offline._transitions import Transitions, episode_bounds, episode_returns

_WAVES = 128
_MAX_LINEAR_FEATURES = 512
_RIDGE = 1.0
_INTERCEPT = 100.0  # so large that the ridge leaves its weight alone
_TOLERANCE = 0.002
_MAX_ROWS_PER_PART = 50_000


class FittedQ:
    """Q^π, by repeating the regression Q(s, a) ← r + γ Q(s′, π(s′)) (Le et al. 2019).

    Each action has a ridge regression on the standardised observation and on random Fourier features of it
    (Rahimi and Recht 2007). Only the targets differ between rounds and between policies, so it is solved
    once, and a round is two matrix products. Values are clipped to what the rewards allow, so they cannot
    diverge. An action that these episodes never show has the lowest value.
    """

    def __init__(self, log: Transitions, actions: int, gamma: float, rng: np.random.Generator) -> None:
        self._log = log
        self._actions = actions
        self._gamma = gamma
        self._asked = np.concatenate([log.next_observations, log.observations[episode_bounds(log)[:-1]]])
        width = log.observations.shape[1]
        self._centre, self._scale = moments(log.observations)
        self._frequencies = rng.normal(size=(width, _WAVES)) / math.sqrt(width)
        self._phases = rng.uniform(0, 2 * math.pi, _WAVES)
        self._asked_basis = self._basis(self._asked).astype(np.float32)
        self._rows = {int(action): np.flatnonzero(log.actions == action) for action in np.unique(log.actions)}
        self._solvers = {action: self._solver(rows) for action, rows in self._rows.items()}

    def values(self, policy: Policy) -> np.ndarray:
        """The policy's discounted return from the first observation of each episode."""
        log = self._log
        chosen = checks.actions(actions_of(policy, self._asked.copy()), len(self._asked), self._actions)
        asking = {
            action: np.flatnonzero(chosen == action) for action in self._rows.keys() & set(chosen.tolist())
        }
        bases = {action: self._asked_basis[rows] for action, rows in asking.items()}
        discounts = np.float32(self._gamma) * ~log.terminals
        horizon = 1 / (1 - float(discounts.max()))
        low = float(log.rewards.min())
        high = float(log.rewards.max())
        low = min(low, low * horizon)
        high = max(high, high * horizon)

        values = np.zeros(len(chosen), np.float32)  # of the next observations, and then of the first ones
        for _ in range(math.ceil(math.log(_TOLERANCE, self._gamma)) if horizon > 1 else 1):
            td_target = log.rewards + discounts * values[: len(log)]
            values.fill(low)
            for action, basis in bases.items():
                values[asking[action]] = basis @ (self._solvers[action] @ td_target[self._rows[action]])
            values.clip(low, high, out=values)
        return values[len(log) :].astype(float)

    def _basis(self, observations: np.ndarray) -> np.ndarray:
        x = (observations - self._centre) / self._scale
        waves = np.cos(x @ self._frequencies + self._phases) * math.sqrt(2 / _WAVES)
        linear = [x] if x.shape[1] <= _MAX_LINEAR_FEATURES else []
        return np.column_stack([np.full(len(x), _INTERCEPT), *linear, waves])

    def _solver(self, rows: np.ndarray) -> np.ndarray:
        """The matrix that takes these rows' targets to the regression's weights."""
        basis = self._basis(self._log.observations[rows])
        factor = linalg.cho_factor(basis.T @ basis + _RIDGE * np.eye(basis.shape[1]))
        return linalg.cho_solve(factor, basis.T).astype(np.float32)


class HeldOutJudge:
    """Splits a log's episodes three ways: to train on, to choose a policy by, and to confirm it.

    The last two share `holdout` equally, up to 50,000 rows each.
    """

    name: Literal["fqe"] = "fqe"

    def __init__(self, log: Transitions, actions: int, holdout: float, gamma: float, seed: int) -> None:
        if not 0 < checks.number("holdout", holdout) < 1:
            raise ValueError(f"holdout is {holdout!r}; it must be above 0 and below 1.")
        self.gamma = checks.number("gamma", gamma, at_least=0, at_most=0.9999)
        lengths = np.diff(episode_bounds(log))
        if len(lengths) < 3:
            raise ValueError(
                f"the log has {len(lengths)} episode(s), and with no env it takes three: to train on, "
                "to choose by and to confirm. Give an env, or mark where the episodes end."
            )
        self._log = log
        self._actions = actions
        self._seed = seed
        wanted = min(holdout * len(lengths), 2 * _MAX_ROWS_PER_PART / lengths.mean())
        each = min(max(1, round(wanted / 2)), (len(lengths) - 1) // 2)
        parts = np.minimum(self._rng(0).permutation(len(lengths)) // each, 2)
        self._selecting, self._confirming, self.training_rows = (
            np.flatnonzero(np.repeat(parts == part, lengths)) for part in range(3)
        )

    def returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        return (self._fitted(self._confirming, 2) if fresh else self._selector).values(policy)

    def logged_reward(self) -> float:
        """What the logging policy earned, on the scale of `returns`."""
        return float(episode_returns(self._log[self._selecting], self.gamma).mean())

    @cached_property
    def _selector(self) -> FittedQ:
        return self._fitted(self._selecting, 1)

    def _fitted(self, rows: np.ndarray, stream: int) -> FittedQ:
        """Each part has its own random features, or a policy that their errors flatter would gain twice."""
        return FittedQ(self._log[rows], self._actions, self.gamma, self._rng(stream))

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(4, stream)))
