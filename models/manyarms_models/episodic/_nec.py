"""Neural Episodic Control (Pritzel et al. 2017)."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from manyarms_models.episodic._policy import Encoder, EpisodicPolicy, as_array
from manyarms_models.episodic._replay import Experience, Replay
from manyarms_models.state import State

_MAX_BOUND = 100  # in deviations
_ROUNDING = 2 * np.finfo(np.float32).eps


class Diverged(ArithmeticError):
    """A key, a value or a gradient is no longer a usable number."""


@dataclass(frozen=True, kw_only=True)
class NECConfig:
    """The hyperparameters of `NeuralEpisodicControl`.

    Attributes:
        gamma: The discount.
        horizon: How many rewards a return sums before it bootstraps.
        lr: Adam's learning rate for the encoder.
        memory_lr: The rate of gradient descent on stored keys and values. At 0 they are left alone.
        batch_size: Replayed steps in each gradient step.
        train_every: Environment steps between two gradient steps.
        replay_capacity: How many of the latest steps are kept for replay.
        warmup: The random steps at the start.
        epsilon: The final share of random actions.
        epsilon_steps: After the warm-up, the share falls from 1 to `epsilon` over this many steps.
    """

    gamma: float
    horizon: int
    lr: float
    memory_lr: float
    batch_size: int
    train_every: int
    replay_capacity: int
    warmup: int
    epsilon: float
    epsilon_steps: int


class Transition(NamedTuple):
    """One step of an environment, in Gymnasium's terms."""

    observation: np.ndarray
    action: int
    reward: float
    next_observation: np.ndarray
    terminated: bool
    truncated: bool

    @property
    def ends(self) -> bool:
        """Whether it is the last of its episode."""
        return self.terminated or self.truncated


class NeuralEpisodicControl:
    """Neural Episodic Control: Q(s, a) is read from action a's memory at the key of s.

    N-step returns are written there and into a replay buffer, from which the encoder and the memories learn
    by gradient. The first `warmup` steps are random. They fix the scale of the observations, and only then is
    anything written, since a later change of scale would leave every stored key stale.

    Args:
        policy: The encoder and the memories, which are trained in place.
        bounds: The lowest and the highest observation, which may be infinite.
        training: The hyperparameters.
        seed: Seeds exploration and replay.

    Raises:
        ValueError: If the replay buffer would take over 16 GiB.
    """

    def __init__(
        self, policy: EpisodicPolicy, bounds: tuple[np.ndarray, np.ndarray], training: NECConfig, seed: int
    ) -> None:
        self.policy = policy
        self.steps = 0
        self._bounds = bounds
        self._config = training
        self._rng = np.random.default_rng(seed)
        self._optimiser = torch.optim.Adam(policy.encoder.parameters(), lr=training.lr, fused=True)
        for parameter in policy.memories.parameters():
            parameter.requires_grad_(training.memory_lr > 0)
        self._replay = Replay(training.replay_capacity, len(bounds[0]))
        self._unwritten: list[Transition] = []

    @property
    def epsilon(self) -> float:
        """The current share of random actions."""
        config = self._config
        if self.steps < config.warmup:
            return 1.0
        left = max(0.0, 1 - (self.steps - config.warmup + 1) / (config.epsilon_steps + 1))
        return config.epsilon + left * (1 - config.epsilon)

    def explore(self, observation: np.ndarray) -> int:
        """Choose an ε-greedy action. Unlike the policy's `act`, it counts as use of the entries read.

        Args:
            observation: One float32 vector.

        Returns:
            The action.

        Raises:
            Diverged: If a key or a value is no longer finite.
        """
        if self._rng.random() < self.epsilon:
            return int(self._rng.integers(self.policy.memories.actions))
        with _detecting_divergence():
            values = self.policy.values_of(self.policy.keys_of(observation[None]), touch=True)[0]
        best = np.flatnonzero(values == values.max())
        return int(best[self._rng.integers(len(best))])

    def observe(self, transition: Transition) -> float | None:
        """Learn from one step.

        Args:
            transition: The step that follows the last one observed.

        Returns:
            The loss, if a gradient step was due.

        Raises:
            Diverged: If a key or a value is no longer finite.
        """
        self._unwritten.append(transition)
        self.steps += 1
        if self.steps < self._config.warmup:
            return None
        if self.steps == self._config.warmup:
            seen = np.array([step.observation for step in self._unwritten], float)
            _fix_scale(self.policy.encoder, seen, *self._bounds)
        with _detecting_divergence():
            if transition.ends or self.steps == self._config.warmup:
                self._write_ended_episodes()
            # Waiting for twice the horizon lets a batch of returns share one search.
            if len(self._unwritten) >= 2 * self._config.horizon:
                self._write(self._unwritten, len(self._unwritten) - self._config.horizon)
            return self._train() if len(self._replay) and self.steps % self._config.train_every == 0 else None

    def cut_episode(self) -> None:
        """The episode under way will get no more steps. It counts as truncated."""
        if self._unwritten:
            self._unwritten[-1] = self._unwritten[-1]._replace(truncated=True)
        if self.steps >= self._config.warmup:
            self._write_ended_episodes()

    def get_state(self) -> State:
        """Take a snapshot.

        Returns:
            All that `restore` needs, as JSON values and arrays.
        """
        moments = self._optimiser.state_dict()["state"]
        return {
            "policy": self.policy.get_state(),
            "optimiser": [
                {name: as_array(value) for name, value in moments[i].items()} for i in sorted(moments)
            ],
            "replay": self._replay.get_state(),
            "unwritten": [np.array(column) for column in zip(*self._unwritten, strict=True)],
            "steps": self.steps,
            "rng": self._rng.bit_generator.state,
        }

    def restore(self, state: State) -> None:
        """Go on from a snapshot.

        Args:
            state: What `get_state` gave. This learner must have been built on that state's `policy`.
        """
        moments = [{name: torch.tensor(array) for name, array in own.items()} for own in state["optimiser"]]
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": dict(enumerate(moments))})
        self._replay.set_state(state["replay"])
        self._unwritten = [Transition(*row) for row in zip(*state["unwritten"], strict=True)]
        self.steps = state["steps"]
        self._rng.bit_generator.state = state["rng"]

    def _write_ended_episodes(self) -> None:
        ends = [place + 1 for place, step in enumerate(self._unwritten) if step.ends]
        for length in np.diff([0, *ends]).tolist():
            self._write(self._unwritten[:length], length)

    def _write(self, steps: list[Transition], count: int) -> None:
        """Write the returns of the first `count` of `steps`, the oldest unwritten ones of one episode."""
        policy = self.policy
        config = self._config
        observations = np.array([step.observation for step in steps] + [steps[-1].next_observation])
        keys = policy.keys_of(observations)
        first = min(config.horizon, len(steps))  # no return bootstraps from an earlier state
        values = np.zeros(len(keys))
        values[first:] = np.nan_to_num(policy.values_of(keys[first:], touch=False).max(axis=1), neginf=0)
        if steps[-1].terminated:
            values[-1] = 0
        rewards = np.array([step.reward for step in steps])
        returns = n_step_returns(rewards, values, config.gamma, config.horizon)[:count]
        actions = np.array([step.action for step in steps[:count]])
        policy.memories.add(keys[:count], actions, returns)
        self._replay.add(Experience(observations[:count], actions, returns))
        del self._unwritten[:count]

    def _train(self) -> float:
        policy = self.policy
        config = self._config
        observations, actions, returns = self._replay.sample(config.batch_size, self._rng)
        values = policy.read(observations, actions)
        loss = torch.nn.functional.mse_loss(values, torch.as_tensor(returns, device=values.device))
        self._optimiser.zero_grad()
        loss.backward()
        policy.memories.step(config.memory_lr)
        self._optimiser.step()
        return loss.item()


def n_step_returns(rewards: np.ndarray, values: np.ndarray, gamma: float, horizon: int) -> np.ndarray:
    """Each step's next `horizon` rewards, or all that are left, and the value of the state after those.

    `values` has one more entry than `rewards`, for the last state.
    """
    steps = np.arange(len(rewards))
    ends = np.minimum(steps + min(horizon, len(rewards)), len(rewards))
    sums = np.convolve(rewards[::-1], gamma ** steps[:horizon])[: len(rewards)][::-1]
    return sums + gamma ** (ends - steps) * values[ends]


@contextmanager
def _detecting_divergence() -> Iterator[None]:
    """The memories refuse NaN and huge numbers. Nothing else that they are given here can be wrong."""
    try:
        yield
    except ValueError as error:
        raise Diverged("a key or a value became NaN or huge.") from error


def _fix_scale(encoder: Encoder, seen: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Random play seldom nears the bounds that matter later, so a declared range wins over what it saw."""
    mean = seen.mean(axis=0)
    deviation = seen.std(axis=0)
    declared = high.astype(float) / 8 - low.astype(float) / 8
    scale = np.where((declared > 0) & (declared <= _MAX_BOUND * deviation), declared, deviation)
    # A constant that varies by rounding, such as sin² + cos², must not be blown up into noise.
    scale = np.where((scale > 0) & (scale <= _ROUNDING * np.abs(mean)), np.abs(mean), scale)
    encoder.centre.copy_(torch.tensor(mean))
    encoder.scale.copy_(torch.tensor(np.where(scale > 1e-12, scale, 1.0)))
