"""The entries of a dictionary by slot, and the gradients that reach them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models.episodic._column import Column
from manyarms_models.episodic._inputs import as_numbers
from manyarms_models.state import State


class Table:
    def __init__(self, capacity: int, key_width: int, dtype: np.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.keys = Column((capacity, key_width), dtype, device)
        self.values = Column((capacity,), dtype, device)
        self.extras: np.ndarray | None = None
        """JSON text or `None` for each slot, from the first entry that has any."""
        self._generations = np.zeros(capacity, np.uint32)
        """How many entries each slot has lost, by which a gradient knows that its own is gone."""

    def set_extras(self, slots: np.ndarray, texts: Sequence[str | None]) -> None:
        if self.extras is None:
            self.extras = np.full(len(self._generations), None)
        self.extras[slots] = np.array(texts, object)

    def vacate(self, slots: np.ndarray) -> None:
        """Drop all that belongs to the entries in these slots, so that the next inherit nothing."""
        self._generations[slots] += 1
        if self.extras is not None:
            self.extras[slots] = None
        for column in (self.keys, self.values):
            if (gradient := column.parameter.grad) is not None:
                index = torch.as_tensor(slots, device=gradient.device)
                if gradient.is_sparse:
                    gradient._values()[torch.isin(gradient._indices()[0], index)] = 0
                else:
                    gradient.data[index] = 0

    def gather(self, slots: np.ndarray, *, sparse: bool) -> tuple[Tensor, Tensor]:
        """The keys and the values in these slots, through which gradients reach the parameters."""
        all_keys = self.keys.parameter
        all_values = self.values.parameter
        index = torch.as_tensor(slots, device=all_keys.device)
        keys = nn.functional.embedding(index, all_keys, sparse=sparse)
        values = all_values.gather(0, index.reshape(-1), sparse_grad=sparse).view(index.shape)
        for column, gathered in ((self.keys, keys), (self.values, values)):
            if gathered.requires_grad:
                gathered.register_hook(partial(self._on_gradient, column, slots, self._generations[slots]))
        return keys, values

    def descended(self, name: str, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """The slots in which the `keys` or the `values` have a gradient, and what a step would make them."""
        column: Column = getattr(self, name)
        if (gradient := column.parameter.grad) is None:
            slots = np.empty(0, np.int64)
            return slots, column.read(slots)
        gradient = gradient.detach().coalesce() if gradient.is_sparse else gradient.detach().to_sparse(1)
        slots = gradient.indices()[0].numpy(force=True)
        with np.errstate(over="ignore", invalid="ignore"):
            stepped = column.read(slots) - rate * gradient.values().numpy(force=True)
        try:
            return slots, as_numbers(name, stepped, self.dtype)
        except ValueError:
            raise ValueError(
                f"The step would make some {name} NaN or huge. Check the loss, and call zero_grad()."
            ) from None

    def get_state(self, taken: int) -> State:
        state: dict[str, Any] = {"extras": None}
        if self.extras is not None and taken:
            lines = "\n".join(text or "" for text in self.extras[:taken])
            state["extras"] = np.frombuffer(lines.encode(), np.uint8)
        return state | {
            "keys": self.keys.read(slice(taken)).copy(),
            "values": self.values.read(slice(taken)).copy(),
        }

    def _on_gradient(
        self, column: Column, slots: np.ndarray, generations: np.ndarray, gradient: Tensor | None
    ) -> Tensor | None:
        """Drop the share of the entries that were evicted since they were read."""
        column.watch(slots)
        evicted = self._generations[slots] != generations
        if gradient is None or not evicted.any():
            return None
        gradient = gradient.clone()
        gradient[torch.as_tensor(evicted)] = 0
        return gradient


def stored_extras(state: State) -> list[str | None] | None:
    """The texts that `Table.get_state` packed."""
    if state["extras"] is None:
        return None
    texts = [line or None for line in state["extras"].tobytes().decode().split("\n")]
    if len(texts) != len(state["keys"]):
        raise ValueError("The stored extra data does not fit the stored keys.")
    return texts
