"""A model of the environment that is fitted to a log, and playing a policy in it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import RidgeCV

from manyarms_models.offline._coverage import Coverage, Embedding, Neighbours
from manyarms_models.offline._transitions import Transitions, arrays_of, bounds_of, moments

_WAVES = 192
_MAX_LINEAR_FEATURES = 512
_MIN_FITTED_ROWS = 10
_MAX_FITTED_ROWS = 6000
_MAX_SAMPLED_ROWS = 1000
_RIDGES = np.logspace(-4, 6, 6)
_MIN_JITTER = 0.005  # in standard deviations of a feature
_MAX_JITTER = 0.025
_ROUNDING = 1e-5  # as a share of a feature's range
_MAX_SMOOTH_ERROR = 5  # in deviations of the errors
_LINEAR_SCALE = 3.0  # so that the ridge prefers linear terms to Fourier features


class Regression:
    """Ridge regression on a state-action pair and its random Fourier features (Rahimi and Recht 2007).

    Discrete actions share one fit, with an offset for each action, and then each action corrects that fit on
    its own rows. So an action that the log never took in some state borrows from the actions that it did take
    there. Every target's ridge is chosen by leave-one-out error, so that noise is not fitted.

    `jitter` adds noise to the inputs. That flattens the fit across the data, where nothing else would fix its
    slope. Otherwise small errors can grow from step to step into an impossible state, such as one in which
    sin² + cos² is far from 1. The noise must be slight, since it also pulls a straying policy back to the
    log.
    """

    def __init__(
        self, log: Transitions, targets: np.ndarray, rng: np.random.Generator, jitter: np.ndarray | float = 0
    ) -> None:
        self._continuous = log.continuous
        rows = rng.permutation(len(log))[:_MAX_FITTED_ROWS]
        log = log[rows]
        targets = targets[rows].astype(float)
        inputs = self._inputs(log.observations, log.actions)
        self._centre, self._scale = moments(inputs)
        width = inputs.shape[1]
        self._frequencies = rng.normal(size=(width, _WAVES)) * rng.uniform(0.5, 2, _WAVES) / math.sqrt(width)
        self._phases = rng.uniform(0, 2 * math.pi, _WAVES)
        groups = self._groups(log.actions)
        inputs = inputs + jitter * self._scale * rng.normal(size=inputs.shape)
        self._mean = targets.mean(axis=0)
        self._by_action = _ridges_by_group(self._basis(inputs), groups, targets)

    def __call__(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        basis = self._basis(self._inputs(observations, actions))
        predicted = np.tile(self._mean, (len(actions), 1))
        groups = self._groups(actions)
        for group in self._by_action.keys() & set(groups.tolist()):
            own = groups == group
            weights, intercept = self._by_action[group]
            predicted[own] = basis[own] @ weights + intercept
        return predicted

    def _inputs(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.hstack([observations, actions]) if self._continuous else observations

    def _groups(self, actions: np.ndarray) -> np.ndarray:
        return np.zeros(len(actions), int) if self._continuous else actions.astype(int)

    def _basis(self, inputs: np.ndarray) -> np.ndarray:
        x = (inputs - self._centre) / self._scale
        waves = np.cos((x @ self._frequencies + self._phases).astype(np.float32)) * math.sqrt(2 / _WAVES)
        return np.hstack([_LINEAR_SCALE * x[:, :_MAX_LINEAR_FEATURES], waves])


def _ridges_by_group(
    basis: np.ndarray, groups: np.ndarray, targets: np.ndarray
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Fit each group's weights and intercepts: a shared fit, plus a fit to the group's residuals."""
    names, counts = np.unique(groups, return_counts=True)
    shared = np.zeros((basis.shape[1], targets.shape[1]))
    if len(names) > 1:
        offsets = _LINEAR_SCALE * (groups[:, None] == names[counts >= _MIN_FITTED_ROWS])
        shared = _ridge(np.hstack([basis, offsets]), targets)[0][: basis.shape[1]]
    residuals = targets - basis @ shared
    own = {name: _ridge(basis[groups == name], residuals[groups == name]) for name in names.tolist()}
    return {name: (shared + weights, intercept) for name, (weights, intercept) in own.items()}


def _ridge(basis: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return weights and intercepts. With a few rows, or constant targets, the weights are zero."""
    if len(basis) < _MIN_FITTED_ROWS or not np.ptp(targets, axis=0).any():
        return np.zeros((basis.shape[1], targets.shape[1])), targets.mean(axis=0)
    fitted = RidgeCV(_RIDGES, alpha_per_target=True).fit(basis, targets)
    return fitted.coef_.reshape(targets.shape[1], -1).T, fitted.intercept_


class Simulator:
    """A model of the environment: a regression's prediction, plus a nearby logged step's residual.

    The logged step also says whether the episode ends. The residuals supply the randomness, and correct the
    regression where it errs. Where states repeat, as in a grid world, a step is simply a logged one.

    The policy has been fitted to the noise in the training rows, and would be overestimated on them. So
    rewards are regressed on held-out rows alone, and a training row supplies its residual only where no
    held-out row lies within `radius`. That residual is first shrunk by its estimated share of noise.
    """

    def __init__(
        self,
        training: Transitions,
        held_out: Transitions,
        embed: Embedding,
        radius: float,
        rng: np.random.Generator,
    ) -> None:
        pairs = zip(arrays_of(training).values(), arrays_of(held_out).values(), strict=True)
        log = Transitions(*map(np.concatenate, pairs))
        seen = np.concatenate([log.observations, log.next_observations])
        spread = np.ptp(seen, axis=0)
        # A wide range, only to prevent overflow.
        self._state_range = seen.min(axis=0) - spread, seen.max(axis=0) + spread
        self._reward_range = log.rewards.min(), log.rewards.max()
        self._terminals = log.terminals
        self._observations = log.observations
        self._rounding = _ROUNDING * spread
        self._embed = embed
        # In a log without next observations, an episode's last step repeats its own observation. Do not fit
        # the dynamics to such steps.
        is_known = ~(log.terminals | log.timeouts) | (log.observations != log.next_observations).any(axis=1)
        moving = log[is_known] if is_known.any() and not log.terminals.all() else log[:1]
        self._dynamics = _fit_dynamics(moving, rng)
        self._rewards = Regression(held_out, held_out.rewards[:, None], rng)
        self._state_residuals = log.next_observations - self._dynamics(log.observations, log.actions)
        self._reward_residuals = log.rewards - self._rewards(log.observations, log.actions)[:, 0]
        points = embed(log.observations, log.actions)
        count = len(training)
        self._reward_residuals[:count] *= _signal_share(points, self._reward_residuals, count, rng)
        penalties = np.repeat([radius, 0], [count, len(held_out)])
        self._neighbours = Neighbours(np.column_stack([points, penalties]))

    def step(
        self, observations: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the next observations, the rewards, and whether each step is terminal."""
        points = np.column_stack([self._embed(observations, actions), np.zeros(len(actions))])
        rows = self._neighbours.draw(points, rng)
        # Snap a state that nearly equals a logged state onto it, or rounding errors would grow from step to
        # step.
        logged = self._observations[rows]
        repeats = (np.abs(observations - logged) <= self._rounding).all(axis=1, keepdims=True)
        observations = np.where(repeats, logged, observations)
        following = self._dynamics(observations, actions) + self._state_residuals[rows]
        rewards = self._rewards(observations, actions)[:, 0] + self._reward_residuals[rows]
        return (
            following.clip(*self._state_range).astype(np.float32),
            rewards.clip(*self._reward_range),
            self._terminals[rows],
        )


def _fit_dynamics(log: Transitions, rng: np.random.Generator) -> Regression:
    """Fit the next observation, with as much input noise in each feature as its prediction error.

    Rare jumps, as at a wall, are left to the residuals. They would distort the fit even in distant states.
    """
    log = log[rng.permutation(len(log))[:_MAX_FITTED_ROWS]]
    dynamics = Regression(log, log.next_observations, rng, _MIN_JITTER)
    errors = (dynamics(log.observations, log.actions) - log.next_observations) / moments(log.observations)[1]
    is_smooth = (np.abs(errors) <= _MAX_SMOOTH_ERROR * errors.std(axis=0) + _MIN_JITTER).all(axis=1)
    jitter = errors.std(axis=0).clip(_MIN_JITTER, _MAX_JITTER)
    if is_smooth.all() and jitter.max() < 2 * _MIN_JITTER:
        return dynamics
    log = log[is_smooth] if is_smooth.mean() > 0.9 else log
    action_length = log.actions.shape[1] if log.continuous else 0
    return Regression(log, log.next_observations, rng, np.append(jitter, [_MIN_JITTER] * action_length))


def _signal_share(points: np.ndarray, residuals: np.ndarray, count: int, rng: np.random.Generator) -> float:
    """Estimate the share of the first `count` residuals' variance that is signal rather than noise.

    Signal is what recurs in the residuals of nearby later rows.
    """
    later = count + rng.permutation(len(points) - count)[:_MAX_SAMPLED_ROWS]
    earlier = Neighbours(points[:count]).draw(points[later], rng)
    noise = np.mean((residuals[later] - residuals[earlier]) ** 2) / 2
    total = np.mean(residuals[:count] ** 2)
    return float(1 - noise / total) if total > noise else 0.0


@dataclass(frozen=True)
class Rollouts:
    """Simulated episodes, each of which stops where it leaves what the log covers."""

    rewards: np.ndarray
    """The rewards, shaped (episodes, steps), with zeros after an episode stops."""
    exits: np.ndarray
    """The step at which each episode left the log's coverage, or infinity if it never did."""

    def bounds(self, horizon: int, gamma: float, reward_range: np.ndarray) -> np.ndarray:
        """Return each episode's worst and best return, as (episodes, 2), whatever follows its exit."""
        steps = np.arange(self.rewards.shape[1])
        discounts = gamma**steps * (steps < horizon)
        unknown = discounts * (steps >= self.exits[:, None])
        # After its exit, an episode may end at once or run to the horizon.
        lengths = np.column_stack([unknown.max(axis=1), unknown.sum(axis=1)])
        extremes = lengths[:, :, None] * reward_range
        known = (self.rewards * discounts).sum(axis=1)
        return known[:, None] + np.column_stack([extremes.min(axis=(1, 2)), extremes.max(axis=(1, 2))])


def roll_out(
    simulator: Simulator,
    coverage: Coverage,
    act: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    horizon: int,
    rng: np.random.Generator,
) -> Rollouts:
    """Simulate one episode from each first observation, for at most `horizon` steps."""
    rewards = np.zeros((len(starts), horizon))
    exits = np.full(len(starts), np.inf)
    running = np.arange(len(starts))
    observations = starts
    for step in range(rewards.shape[1]):
        actions = act(observations.copy())
        covered = coverage.covers(observations, actions)
        exits[running[~covered]] = step
        running = running[covered]
        observations, rewards[running, step], ended = simulator.step(
            observations[covered], actions[covered], rng
        )
        running = running[~ended]
        observations = observations[~ended]
        if not len(running):
            break
    return Rollouts(rewards, exits)


def replay(simulator: Simulator, log: Transitions, segment: int, rng: np.random.Generator) -> np.ndarray:
    """Return each logged action's simulated reward, which is zero once the simulator ends the episode.

    The state is reset to the logged state every `segment` steps, since logged actions cannot correct a drift.
    """
    rewards = np.zeros(len(log))
    terminals = np.zeros(len(log), bool)
    ends = log.terminals | log.timeouts
    rows = np.flatnonzero(np.r_[True, ends[:-1]] | (np.arange(len(log)) % segment == 0))
    observations = log.observations[rows]
    while len(rows):
        observations, rewards[rows], terminals[rows] = simulator.step(observations, log.actions[rows], rng)
        going_on = ~ends[rows] & ((rows + 1) % segment > 0)
        rows = rows[going_on] + 1
        observations = observations[going_on]
    bounds = bounds_of(ends)
    earlier = np.cumsum(terminals) - terminals
    return rewards * (earlier == np.repeat(earlier[bounds[:-1]], np.diff(bounds)))
