"""A dictionary for each action."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models import checks
from manyarms_models.episodic._dictionary import NeuralDictionary
from manyarms_models.episodic._inputs import as_extras, as_indices, as_values, check_size
from manyarms_models.episodic._search import Neighbours
from manyarms_models.settings import Configured
from manyarms_models.state import State

_MAX_ACTIONS = 10_000


class NeuralDictionarySet(Configured):
    """A `NeuralDictionary` for each of the actions 0, 1, 2 and so on, available as `memories[action]`.

    A call that fails changes none of the dictionaries.

    Args:
        actions: The number of actions.
        capacity: The most entries in each dictionary.
        key_width: The length of a key.
        seed: Seeds `sample`.
        **options: Any other keywords of `NeuralDictionary`.

    Raises:
        ValueError: If an argument is out of range, or the stores would take over 16 GiB.

    Examples:
        >>> memories = NeuralDictionarySet(actions=2, capacity=100, key_width=1)
        >>> _ = memories.add([[0.0], [0.0]], actions=[0, 1], values=[1, 5])
        >>> memories.read([0.0], k=1).tolist()
        [1.0, 5.0]
    """

    stored = ("_memories", "_rng")

    def __init__(
        self, actions: int, capacity: int, key_width: int, *, seed: int | None = None, **options: Any
    ) -> None:
        self.actions = checks.whole_number("actions", actions, at_least=1)
        if self.actions > _MAX_ACTIONS:
            raise ValueError(f"There are {self.actions:,} actions; there may be at most {_MAX_ACTIONS:,}.")
        self._rng = np.random.default_rng(checks.seed_or_entropy(seed))
        seeds = self._rng.integers(2**63, size=self.actions).tolist()
        first = NeuralDictionary(capacity, key_width, seed=seeds[0], **options)
        check_size(self.actions * first.capacity, first.key_width, np.dtype(first.dtype).itemsize)
        others = [NeuralDictionary(capacity, key_width, seed=seed, **options) for seed in seeds[1:]]
        self._memories = [first, *others]

    def __getitem__(self, action: int) -> NeuralDictionary:
        return self._memories[as_indices("action", action, self.actions, rows=1)[0]]

    def __iter__(self) -> Iterator[NeuralDictionary]:
        return iter(self._memories)

    def __len__(self) -> int:
        return self.actions

    def ready(self, k: int = 50) -> bool:
        """Check whether a query can be answered under every action.

        Args:
            k: How many neighbours.

        Returns:
            Whether every action's dictionary has at least `k` entries.
        """
        return all(memory.ready(k) for memory in self)

    def add(self, keys: Any, actions: Any, values: Any, extras: Any = None) -> Any:
        """Store each key under its action.

        Args:
            keys: One key, or a batch of them.
            actions: An action for each key, or one for all.
            values: A number for each key.
            extras: JSON values or arrays to keep with each key.

        Returns:
            The slot of each key in its action's dictionary.

        Raises:
            ValueError: If an action is unknown, or a key or a value is malformed.
        """
        rows, batch = self._memories[0]._rows(keys)
        groups = self._groups(actions, len(rows))
        numbers = as_values("values", values, len(rows), rows.dtype)
        texts = as_extras(extras, len(rows), batch=batch)
        slots = np.empty(len(rows), np.int64)
        for action, own in groups.items():
            slots[own] = self._memories[action]._add(
                rows[own], numbers[own], texts and [texts[row] for row in own]
            )
        return slots if batch else int(slots[0])

    def query(self, keys: Any, action: int, k: int = 50, *, touch: bool = True) -> Neighbours:
        """Find each key's nearest entries in one action's dictionary.

        Args:
            keys: One key, or a batch of them.
            action: Whose dictionary to search.
            k: How many neighbours.
            touch: Whether this counts as use of the entries found, which delays their eviction.

        Returns:
            Copies of the entries, nearest first.

        Raises:
            ValueError: If a key is malformed, or there are fewer than `k` entries.
        """
        return self[action].query(keys, k, touch=touch)

    def read(self, keys: Any, actions: Any = None, k: int = 50, **options: Any) -> Tensor:
        """Read each key's weighted mean value from its action's dictionary.

        Args:
            keys: One key, or a batch of them.
            actions: An action for each key, or one for all. By default every action.
            k: How many neighbours.
            **options: `delta`, `touch` and `sparse`.

        Returns:
            A mean for each key. Without `actions`, a last axis holds one for each action.

        Raises:
            ValueError: If a key is malformed, or there are fewer than `k` entries.
        """
        rows, batch = self._memories[0]._rows(keys)
        k = checks.whole_number("k", k, at_least=1)
        if actions is None:
            self._require(dict.fromkeys(range(self.actions), k))
            return torch.stack([memory.read(keys, k, **options) for memory in self], dim=-1)
        groups = self._groups(actions, len(rows))
        self._require(dict.fromkeys(groups, k))
        queries = keys.reshape(rows.shape) if isinstance(keys, Tensor) else rows
        means = self._memories[0].values.new_zeros(len(rows))
        for action, own in groups.items():
            means[own] = self._memories[action].read(queries[own], k, **options)
        return means if batch else means[0]

    def step(self, rate: float) -> None:
        """Take a step of gradient descent on the keys and the values, and clear their gradients.

        Args:
            rate: The learning rate.

        Raises:
            ValueError: If the step would make a key or a value infinite or NaN. Nothing is changed.
        """
        steps = [memory._planned_step(rate) for memory in self]
        for memory, step in zip(self, steps, strict=True):
            memory._take(*step)

    def zero_grad(self) -> None:
        """Clear the gradients."""
        for memory in self:
            memory.zero_grad()

    def parameters(self) -> list[nn.Parameter]:
        """List the parameters, for a torch optimiser in place of `step`.

        Returns:
            The keys and the values.
        """
        return [parameter for memory in self for parameter in memory.parameters()]

    def sample(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw different entries evenly across the actions, whose counts differ by at most one.

        Args:
            count: The number of entries to draw.

        Returns:
            Their keys, one a row, and their actions.

        Raises:
            ValueError: If an action has too few entries.
        """
        each, spare = divmod(checks.whole_number("count", count, at_least=0), self.actions)
        self._require(dict.fromkeys(range(self.actions), each))
        with_more = [action for action, memory in enumerate(self) if len(memory) > each]
        if len(with_more) < spare:
            raise ValueError(
                f"count is {count:,}, but an even sample has at most {count - spare + len(with_more):,}."
            )
        counts = np.full(self.actions, each)
        counts[self._rng.permutation(np.array(with_more, np.int64))[:spare]] += 1
        keys = [memory.sample(share) for memory, share in zip(self, counts, strict=True)]
        return np.concatenate(keys), np.repeat(np.arange(self.actions), counts)

    def clear(self) -> None:
        """Drop every entry. The options and the parameters stay."""
        for memory in self:
            memory.clear()

    def arguments(self) -> State:
        return {"actions": self.actions} | self._memories[0].arguments()

    def __repr__(self) -> str:
        return f"<NeuralDictionarySet of {self.actions} actions with {sum(map(len, self)):,} entries>"

    def _groups(self, actions: Any, rows: int) -> dict[int, np.ndarray]:
        """Return the rows of each action that has any."""
        chosen = as_indices("action", actions, self.actions, rows)
        return {action: np.flatnonzero(chosen == action) for action in np.unique(chosen).tolist()}

    def _require(self, entries: dict[int, int]) -> None:
        for action, wanted in entries.items():
            if (held := len(self._memories[action])) < wanted:
                raise ValueError(
                    f"Action {action} holds only {held:,} entries, and {wanted:,} are needed. "
                    f"Add more or ask for fewer; check first with ready({wanted})."
                )
