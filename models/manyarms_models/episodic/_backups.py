"""Value iteration over an episodic memory, as in kernel-based reinforcement learning (Ormoneit, Sen 2002)."""

import numpy as np
from scipy import sparse

from manyarms_models.compiling import compiled
from manyarms_models.episodic._policy import EpisodicPolicy

_SWEEPS = 60


class MemoryGraph:
    """Replayed steps, and the memory entries near the state that each one starts in and leads to.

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
        # Every other next observation is the next step's own.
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
        # A step that has an entry to itself must not be its own baseline.
        is_own = (entries[:steps] == self._entries[:, None]) & (counts[self._entries, None] == 1)
        self._neighbours = entries[:steps]
        self._weights = np.where(is_own, 0, weights[:steps])
        self._sparsity = np.sqrt(1 / weights).mean(axis=1)

    def returns(self, rewards: np.ndarray, guess: np.ndarray, gamma: float, trace: float) -> np.ndarray:
        """Iterate each step's λ-return under the greedy policy (Peng and Williams 1996), from a guess."""
        returns = guess
        rewards = rewards.astype(float)
        for _ in range(_SWEEPS):
            entry_values = self._means @ returns
            values = np.max([kernel @ entry_values for kernel in self._action_values], axis=0)
            next_values = np.where(self._terminated, 0, values[self._successors])
            returns = _lambda_returns(rewards, next_values, self._ends, gamma, trace)
        return returns

    def advantages(self, returns: np.ndarray) -> np.ndarray:
        """Subtract from each step's return that of the steps around it, whichever action they took.

        Each action's neighbours lie in slightly different places. With plain returns, the slope of the
        state's value between those places would drown the effect of the action.
        """
        baseline = _kernel(self._neighbours, self._weights, len(self._first_rows))
        return returns - baseline @ (self._means @ returns)

    def sparsity(self) -> np.ndarray:
        """Return how far each step's next state is from its nearest entries."""
        return self._sparsity[self._successors]

    def by_entry(self, values: np.ndarray) -> list[np.ndarray]:
        """Average a value of each step over the entries, and return an array by slot for each action."""
        return np.split(self._means @ values, self._starts[1:])

    def neighbour_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each of these steps, a step from each of its nearest entries."""
        return self._first_rows[self._neighbours[rows]]


def _recent_means(entries: np.ndarray, counts: np.ndarray, rate: float) -> sparse.csr_array:
    """Return the matrix that averages each entry's steps, each weighing `1 - rate` times the next."""
    order = np.argsort(entries, kind="stable")
    ends = np.cumsum(counts)
    weights = (1.0 - rate) ** (np.repeat(ends, counts) - 1 - np.arange(len(order)))
    weights /= np.repeat(np.add.reduceat(weights, ends - counts), counts)
    return sparse.csr_array((weights, order, np.append(0, ends)), shape=(len(counts), len(order)))


def _kernel(columns: np.ndarray, weights: np.ndarray, width: int) -> sparse.csr_array:
    """Return the matrix whose rows take weighted means of these columns."""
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
