"""A torch parameter that is read and written by slot, and that notices when others change it."""

import numpy as np
import torch
from torch import nn

_WATCHED_OF_A_READ = 64
_MAX_WATCHED = 256


class Column:
    """On the CPU numpy reads and writes it, which is far quicker.

    Most changes in place advance torch's version counter. A fused optimiser's do not, nor does a write
    through `data`. So it also keeps a copy of a few rows that gradients have reached of late.
    """

    @torch.inference_mode(False)  # a tensor made in inference mode would have no version counter
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> None:
        # numpy's zeros take no memory until they are written.
        self.parameter = nn.Parameter(torch.from_numpy(np.zeros(shape, dtype)).to(device))
        self._watched = np.empty(0, np.int64)
        self._changed = False
        self._copy = b""
        self._version: int = self.parameter._version

    def read(self, slots: np.ndarray | slice) -> np.ndarray:
        data = self.parameter.data
        return data.numpy()[slots] if data.is_cpu else data[slots].numpy(force=True)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        self._changed = self.changed_externally()
        data = self.parameter.data
        if data.is_cpu:
            data.numpy()[slots] = rows
        else:
            data[slots] = torch.tensor(rows, device=data.device)
        self._copy = self._watched_bytes()

    def watch(self, slots: np.ndarray) -> None:
        """A gradient has reached these slots, so an optimiser may be about to move them."""
        self._changed = self.changed_externally()
        spread = np.linspace(0, slots.size - 1, min(slots.size, _WATCHED_OF_A_READ), dtype=np.int64)
        self._watched = np.concatenate([self._watched, slots.ravel()[spread]])[-_MAX_WATCHED:]
        self._copy = self._watched_bytes()

    def changed_externally(self) -> bool:
        """Since `accept_changes`."""
        return (
            self._changed or self.parameter._version != self._version or self._watched_bytes() != self._copy
        )

    def accept_changes(self) -> None:
        self._changed = False
        self._version = self.parameter._version
        self._copy = self._watched_bytes()

    def _watched_bytes(self) -> bytes:
        return self.read(self._watched).tobytes() if len(self._watched) else b""
