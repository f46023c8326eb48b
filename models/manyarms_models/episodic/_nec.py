"""Neural Episodic Control (Pritzel et al. 2017), with returns that value iteration keeps up to date."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from scipy import sparse

from manyarms_models.compiling import compiled
from manyarms_models.episodic._policy import Encoder, EpisodicPolicy
from manyarms_models.episodic._search import kernel_mean
from manyarms_models.settings import Count, NonNegative, Probability, checked_settings
from manyarms_models.state import State, Stateful

_MAX_BOUND = 100  # a wider declared range is ignored; in standard deviations
_ROUNDING = 2 * np.finfo(np.float32).eps
_MAX_REPLAY_BYTES = 2**34
_MIN_BACKUP_STEPS = 500
_NOVELTY_EPSILON = 0.3
_NOVELTY_GAMMA = 0.97
_SAME_VISIT_STEPS = 20
_SWEEPS = 60


class Diverged(ArithmeticError):
    """A key, a value or a gradient is no longer a usable number."""


class Transition(NamedTuple):
    """One step of an environment, in Gymnasium's terms."""

    observation: np.ndarray
    action: int
    reward: float
    next_observation: np.ndarray
    terminated: bool
    truncated: bool


class Exploration:
    """The schedule of ε-greedy exploration.

    Args:
        warmup: The random steps at the start.
        epsilon: The final share of random steps.
        decay_steps: After the warm-up, the share falls from 1 to `epsilon` over this many steps.

    Raises:
        ValueError: If a setting is out of range.
    """

    warmup: int
    epsilon: float
    decay_steps: int

    @checked_settings
    def __init__(
        self,
        *,
        warmup: Count = 500,
        epsilon: Probability = 0.1,
        decay_steps: Annotated[int, Field(ge=0)] = 3000,
    ) -> None:
        pass

    def epsilon_at(self, step: int) -> float:
        """Return ε, the probability of a random action, after `step` steps."""
        if step < self.warmup:
            return 1.0
        left = max(0.0, 1 - (step - self.warmup + 1) / (self.decay_steps + 1))
        return self.epsilon + left * (1 - self.epsilon)


class NeuralEpisodicControl(Stateful):
    """Learns a policy that reads each action's value from a memory of the steps taken.

    The paper writes each return once, so the memory stays full of the returns of early, random play. Here a
    *backup* rewrites the memory from the replay buffer every few hundred steps, by value iteration over the
    memory itself. While all rewards have been equal and no episode has terminated, the agent seeks out
    unvisited states.

    Args:
        policy: The encoder and the memories, which are trained in place.
        bounds: The lowest and the highest observation, which may be infinite.
        exploration: When to act at random.
        gamma: The discount.
        horizon: How many rewards a return sums, on average, before it bootstraps.
        lr: Adam's learning rate for the encoder.
        memory_lr: The rate of gradient descent on stored keys and values. At 0 they are left alone.
        batch_size: Replayed steps in each gradient step.
        every: Environment steps for each gradient step.
        replay: How many of the latest steps are kept.
        seed: Seeds exploration and replay.

    Raises:
        ValueError: If a setting is out of range, or the replay would take over 16 GiB.
    """

    stored = ("steps", "_rng", "_encoder", "_optimiser", "_replay", "_returns", "_novelty")
    gamma: float
    horizon: int
    memory_lr: float
    batch_size: int
    every: int
    replay: int

    @checked_settings
    def __init__(
        self,
        policy: EpisodicPolicy,
        bounds: tuple[np.ndarray, np.ndarray],
        exploration: Exploration,
        *,
        gamma: Probability = 0.99,
        horizon: Count = 2,
        lr: NonNegative = 2.5e-4,
        memory_lr: NonNegative = 0.0,
        batch_size: Annotated[int, Field(ge=1, le=16_384)] = 32,
        every: Count = 16,
        replay: Count = 100_000,
        seed: int = 0,
    ) -> None:
        if replay * (8 * len(bounds[0]) + 24) > _MAX_REPLAY_BYTES:
            raise ValueError(
                f"A replay of {replay:,} steps with {len(bounds[0]):,} features needs more than "
                f"{_MAX_REPLAY_BYTES // 2**30} GiB. Lower its capacity."
            )
        self.policy = policy
        self.exploration = exploration
        self.steps = 0
        self._bounds = bounds
        self._rng = np.random.default_rng(seed)
        # Train a copy: the policy's encoder may change only in a backup, when the stored keys are recomputed.
        self._encoder = copy.deepcopy(policy.encoder)
        self._optimiser = torch.optim.Adam(self._encoder.parameters(), lr=lr, fused=True)
        self._replay: list[np.ndarray] = []
        """A column for each field of `Transition`."""
        self._returns = np.zeros(0)
        self._novelty: list[np.ndarray] = []
        """For each action's entries, the advantage in reaching unvisited states.

        It is empty once the rewards vary or an episode has terminated.
        """
        self._unwritten: list[Transition] = []

    @property
    def epsilon(self) -> float:
        """The current share of random steps."""
        scheduled = self.exploration.epsilon_at(self.steps)
        if not self._novelty:
            return scheduled
        return min(scheduled, max(_NOVELTY_EPSILON, self.exploration.epsilon))

    def explore(self, observation: np.ndarray) -> int:
        """Choose an action for training.

        Args:
            observation: One float32 vector.

        Returns:
            The action.

        Raises:
            Diverged: If a key or a value is no longer finite.
        """
        policy = self.policy
        if self._rng.random() < self.epsilon:
            return int(self._rng.integers(policy.memories.actions))
        with _detecting_divergence():
            neighbourhood = policy.neighbourhood(policy.keys_of(observation[None]))
        values = neighbourhood.by_action(self._novelty or policy.advantages())[0]
        return int(self._rng.choice(np.flatnonzero(values == values.max())))

    def observe(self, transition: Transition, *, is_last: bool = False) -> float | None:
        """Record one step, and make a backup if one is due.

        Args:
            transition: The step that follows the last one observed.
            is_last: Whether training ends here.

        Returns:
            After a backup, the encoder's mean loss.

        Raises:
            Diverged: If a key or a value is no longer finite.
        """
        self._unwritten.append(transition)
        self.steps += 1
        warmup = self.exploration.warmup
        # A backup's cost grows with the replay, so there are eight backups for each doubling of the steps.
        interval = (
            _MIN_BACKUP_STEPS * 2 ** (min(self.steps, self.replay) // (16 * _MIN_BACKUP_STEPS)).bit_length()
        )
        if self.steps < warmup or not (self.steps == warmup or self.steps % interval == 0 or is_last):
            return None
        with _detecting_divergence():
            return self._back_up()

    def cut_episode(self) -> None:
        """Mark the episode under way as truncated, since it will get no more steps."""
        if self._unwritten:
            self._unwritten[-1] = self._unwritten[-1]._replace(truncated=True)
        elif self._replay:
            self._replay[Transition._fields.index("truncated")][-1] = True

    def get_state(self) -> State:
        return super().get_state() | {
            "policy": self.policy.get_state(),
            "unwritten": _columns(self._unwritten),
        }

    def set_state(self, state: State) -> None:
        """Continue from a state.

        Args:
            state: What `get_state` returned. This learner must have been built on that state's `policy`.
        """
        super().set_state(state)
        self._unwritten = [Transition(*row) for row in zip(*state["unwritten"], strict=True)]

    def _back_up(self) -> float | None:
        """Rewrite the memories from the replay, and then train the encoder on the new returns."""
        policy = self.policy
        gradient_steps = self.steps // self.every - (self.steps - len(self._unwritten)) // self.every
        self._extend_replay()
        observations, actions, rewards, next_observations, terminated, truncated = self._replay
        _standardise(self._encoder, observations, *self._bounds)
        policy.encoder.load_state_dict(self._encoder.state_dict())
        graph = MemoryGraph(policy, observations, actions, next_observations, terminated, truncated)

        trace = 1 - 1 / self.horizon
        self._returns = graph.returns(rewards, self._returns, self.gamma, trace)
        advantages = graph.advantages(self._returns)
        policy.write(graph.by_entry(advantages), graph.by_entry(self._returns - advantages))
        self._novelty = []
        if not terminated.any() and not np.ptp(rewards):
            novelty = graph.returns(graph.sparsity(), np.zeros(len(rewards)), _NOVELTY_GAMMA, trace)
            self._novelty = graph.by_entry(graph.advantages(novelty))

        batches = self._rng.integers(len(actions), size=(gradient_steps, self.batch_size))
        losses = [self._train_encoder(rows, graph.neighbour_rows(rows)) for rows in batches]
        for rows in batches if self.memory_lr else ():
            k = min(policy.neighbours, *(len(policy.memories[action]) for action in set(actions[rows])))
            keys = policy.keys_of(observations[rows])
            values = policy.memories.read(keys, actions[rows], k, delta=policy.delta, sparse=True)
            torch.nn.functional.mse_loss(values, values.new_tensor(advantages[rows])).backward()
            policy.memories.step(self.memory_lr)
        return float(np.mean(losses)) if losses else None

    def _extend_replay(self) -> None:
        """Move the new steps into the replay buffer, and drop the oldest if it or a memory is full."""
        new = _columns(self._unwritten)
        columns = list(map(np.concatenate, zip(self._replay, new, strict=True))) if self._replay else new
        guess = self._returns.mean() if len(self._returns) else 0.0
        returns = np.append(self._returns, np.full(len(self._unwritten), guess))
        actions = columns[Transition._fields.index("action")]
        first = max(0, len(actions) - self.replay)
        for action, memory in enumerate(self.policy.memories):
            first = np.flatnonzero(actions == action)[: -memory.capacity].max(initial=first - 1) + 1
        self._replay = [column[first:] for column in columns]
        self._returns = returns[first:]
        self._unwritten = []

    def _train_encoder(self, rows: np.ndarray, neighbours: np.ndarray) -> float:
        """Take a gradient step on predicting these rows' returns from those of their neighbours."""
        observations = self._replay[0]
        keys = self._encoder(observations[np.column_stack([rows, neighbours])])
        squared = (keys[:, 1:] - keys[:, :1]).square().sum(-1)
        # Exclude steps that are close in time: they share their return, and would predict it under any
        # encoder.
        is_excluded = np.abs(neighbours - rows[:, None]) <= _SAME_VISIT_STEPS
        squared = squared + keys.new_tensor(1e6 * is_excluded)
        predicted = kernel_mean(squared, keys.new_tensor(self._returns[neighbours]), self.policy.delta)
        loss = torch.nn.functional.mse_loss(predicted, keys.new_tensor(self._returns[rows]))
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        if not math.isfinite(value := loss.item()):
            raise Diverged("the encoder's loss became NaN or infinite.")
        return value


def _columns(steps: list[Transition]) -> list[np.ndarray]:
    return [np.array(column) for column in zip(*steps, strict=True)]


@contextmanager
def _detecting_divergence() -> Iterator[None]:
    """Convert the `ValueError` that a memory raises for a NaN or huge number to `Diverged`."""
    try:
        yield
    except ValueError as error:
        raise Diverged("a key or a value became NaN or huge.") from error


def _standardise(encoder: Encoder, observations: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Scale each feature by its deviation, or by an eighth of its declared range if that is larger.

    Early play seldom nears the bounds that matter later, so the deviation alone would be too small.
    """
    mean = observations.mean(axis=0, dtype=float)
    deviation = observations.std(axis=0, dtype=float)
    declared = high.astype(float) / 8 - low.astype(float) / 8
    scale = np.where(declared <= _MAX_BOUND * deviation, np.maximum(declared, deviation), deviation)
    # A constant that varies by rounding, such as sin² + cos², must not be blown up into noise.
    scale = np.where((scale > 0) & (scale <= _ROUNDING * np.abs(mean)), np.abs(mean), scale)
    encoder.centre.copy_(torch.tensor(mean))
    encoder.scale.copy_(torch.tensor(np.where(scale > 1e-12, scale, 1.0)))


class MemoryGraph:
    """A graph that links each replayed step to the memory entries near its state and its next state.

    Constructing it refills the policy's memories with the steps' keys. Steps whose keys merge share an entry.
    """

    def __init__(
        self,
        policy: EpisodicPolicy,
        observations: np.ndarray,
        actions: np.ndarray,
        next_observations: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> None:
        steps = len(actions)
        self._terminated = terminated
        self._ends = np.append((terminated | truncated)[:-1], True)
        # Within an episode, a step's next observation is the following step's observation.
        self._successors = np.where(self._ends, steps + np.cumsum(self._ends) - 1, np.arange(steps) + 1)
        keys = policy.keys_of(np.vstack([observations, next_observations[self._ends]]))

        policy.memories.clear()
        slots = policy.memories.add(keys[:steps], actions, np.zeros(steps))
        sizes = np.array(list(map(len, policy.memories)))
        self._starts = np.cumsum(sizes) - sizes
        self._entries = self._starts[actions] + slots
        _, self._first_rows, counts = np.unique(self._entries, return_index=True, return_counts=True)
        self._means = _recent_means(self._entries, counts, policy.memories[0].merge_rate)

        near = policy.neighbourhood(keys)
        self._action_values = [
            _kernel(start + near.slots[action], near.weights[action], len(counts))
            for action, start in enumerate(self._starts)
            if sizes[action]
        ]
        entries, weights = near.overall(self._starts)
        # A step that is alone in its entry must not serve as its own baseline.
        is_own = (entries[:steps] == self._entries[:, None]) & (counts[self._entries, None] == 1)
        self._neighbours = entries[:steps]
        self._weights = np.where(is_own, 0, weights[:steps])
        self._sparsity = np.sqrt(1 / weights).mean(axis=1)

    def returns(self, rewards: np.ndarray, guess: np.ndarray, gamma: float, trace: float) -> np.ndarray:
        """Compute each step's greedy λ-return (Peng and Williams 1996) by value iteration from `guess`."""
        returns = guess
        rewards = rewards.astype(float)
        for _ in range(_SWEEPS):
            entry_values = self._means @ returns
            values = np.max([kernel @ entry_values for kernel in self._action_values], axis=0)
            next_values = np.where(self._terminated, 0, values[self._successors])
            returns = _lambda_returns(rewards, next_values, self._ends, gamma, trace)
        return returns

    def advantages(self, returns: np.ndarray) -> np.ndarray:
        """Subtract from each step's return the mean return of nearby steps, whichever action they took.

        Each action's neighbours lie in slightly different places. With plain returns, the slope of the
        state's value between those places would drown the effect of the action.
        """
        baseline = _kernel(self._neighbours, self._weights, len(self._first_rows))
        return returns - baseline @ (self._means @ returns)

    def sparsity(self) -> np.ndarray:
        """Return how far each step's next state is from its nearest entries."""
        return self._sparsity[self._successors]

    def by_entry(self, values: np.ndarray) -> list[np.ndarray]:
        """Average per-step values within each entry. Return one array for each action, indexed by slot."""
        return np.split(self._means @ values, self._starts[1:])

    def neighbour_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each of these steps, a step from each of its nearest entries."""
        return self._first_rows[self._neighbours[rows]]


def _recent_means(entries: np.ndarray, counts: np.ndarray, rate: float) -> sparse.csr_array:
    """Return the matrix that averages each entry's steps, discounting older steps by `1 - rate` each."""
    order = np.argsort(entries, kind="stable")
    ends = np.cumsum(counts)
    weights = (1.0 - rate) ** (np.repeat(ends, counts) - 1 - np.arange(len(order)))
    weights /= np.repeat(np.add.reduceat(weights, ends - counts), counts)
    return sparse.csr_array((weights, order, np.append(0, ends)), shape=(len(counts), len(order)))


def _kernel(columns: np.ndarray, weights: np.ndarray, width: int) -> sparse.csr_array:
    """Return a sparse matrix whose row i takes the mean of `columns[i]`, weighted by `weights[i]`."""
    shares = weights / np.maximum(weights.sum(axis=1, keepdims=True, dtype=float), 1e-300)
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    return sparse.csr_array((shares.ravel(), columns.ravel(), starts), shape=(len(columns), width))


@compiled
def _lambda_returns(
    rewards: np.ndarray, next_values: np.ndarray, ends: np.ndarray, gamma: float, trace: float
) -> np.ndarray:
    returns = np.empty(len(rewards))
    for step in range(len(rewards) - 1, -1, -1):
        future = next_values[step]
        if not ends[step]:
            future += trace * (returns[step + 1] - future)
        returns[step] = rewards[step] + gamma * future
    return returns
