"""The entries of a dictionary by slot, and the gradients that reach them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models.episodic._inputs import as_numbers
from manyarms_models.state import State


class Table:
    """Keys and values are torch parameters. On the CPU numpy reads and writes them, which is far quicker."""

    @torch.inference_mode(False)  # a tensor made in inference mode would have no version counter
    def __init__(self, capacity: int, key_width: int, dtype: np.dtype, device: torch.device) -> None:
        self.dtype = dtype
        # numpy's zeros take no memory until they are written.
        self.keys = nn.Parameter(torch.from_numpy(np.zeros((capacity, key_width), dtype)).to(device))
        self.values = nn.Parameter(torch.from_numpy(np.zeros(capacity, dtype)).to(device))
        self.extras: np.ndarray | None = None
        """JSON text or `None` for each slot, from the first entry that has any."""
        self._generations = np.zeros(capacity, np.uint32)
        """How many entries each slot has lost, by which a gradient knows that its own is gone."""

    def keys_at(self, slots: np.ndarray | slice) -> np.ndarray:
        return _read(self.keys, slots)

    def values_at(self, slots: np.ndarray | slice) -> np.ndarray:
        return _read(self.values, slots)

    def set_keys(self, slots: np.ndarray, keys: np.ndarray) -> None:
        _write(self.keys, slots, keys)

    def set_values(self, slots: np.ndarray, values: np.ndarray) -> None:
        _write(self.values, slots, values)

    def set_extras(self, slots: np.ndarray, texts: Sequence[str | None]) -> None:
        if self.extras is None:
            self.extras = np.full(len(self.values), None)
        self.extras[slots] = np.array(texts, object)

    def vacate(self, slots: np.ndarray) -> None:
        """Drop all that belongs to the entries in these slots, so that the next inherit nothing."""
        self._generations[slots] += 1
        if self.extras is not None:
            self.extras[slots] = None
        for parameter in (self.keys, self.values):
            if (gradient := parameter.grad) is not None:
                index = torch.as_tensor(slots, device=gradient.device)
                if gradient.is_sparse:
                    gradient._values()[torch.isin(gradient._indices()[0], index)] = 0
                else:
                    gradient.data[index] = 0

    def gather(self, slots: np.ndarray, *, sparse: bool) -> tuple[Tensor, Tensor]:
        """The keys and the values in these slots, through which gradients reach the parameters."""
        index = torch.as_tensor(slots, device=self.keys.device)
        keys = nn.functional.embedding(index, self.keys, sparse=sparse)
        values = self.values.gather(0, index.reshape(-1), sparse_grad=sparse).view(index.shape)
        if keys.requires_grad or values.requires_grad:
            generations = self._generations[slots]

            def without_the_evicted(gradient: Tensor | None) -> Tensor | None:
                evicted = self._generations[slots] != generations
                if gradient is None or not evicted.any():
                    return None
                gradient = gradient.clone()
                gradient[torch.as_tensor(evicted)] = 0
                return gradient

            for gathered in (keys, values):
                if gathered.requires_grad:
                    gathered.register_hook(without_the_evicted)
        return keys, values

    def descended(self, name: str, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """The slots in which the `keys` or the `values` have a gradient, and what a step would make them."""
        parameter = getattr(self, name)
        if (gradient := parameter.grad) is None:
            slots = np.empty(0, np.int64)
            return slots, _read(parameter, slots)
        gradient = gradient.detach().coalesce() if gradient.is_sparse else gradient.detach().to_sparse(1)
        slots = gradient.indices()[0].numpy(force=True)
        with np.errstate(over="ignore", invalid="ignore"):
            stepped = _read(parameter, slots) - rate * gradient.values().numpy(force=True)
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
            "keys": self.keys_at(slice(taken)).copy(),
            "values": self.values_at(slice(taken)).copy(),
        }


def stored_extras(state: State) -> list[str | None] | None:
    """The texts that `Table.get_state` packed."""
    if state["extras"] is None:
        return None
    texts = [line or None for line in state["extras"].tobytes().decode().split("\n")]
    if len(texts) != len(state["keys"]):
        raise ValueError("The stored extra data does not fit the stored keys.")
    return texts


def _read(parameter: Tensor, slots: np.ndarray | slice) -> np.ndarray:
    data = parameter.data
    return data.numpy()[slots] if data.is_cpu else data[slots].numpy(force=True)


def _write(parameter: Tensor, slots: np.ndarray, rows: np.ndarray) -> None:
    # A write through `data` leaves the version counter alone, so that counts only other people's changes.
    data = parameter.data
    if data.is_cpu:
        data.numpy()[slots] = rows
    else:
        data[slots] = torch.tensor(rows, device=data.device)
