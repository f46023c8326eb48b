"""A model's weights as one vector."""

import numpy as np
import torch
from torch import Tensor, nn


class FlatWeights:
    """A model's parameters and buffers in one order, with the trainable ones first."""

    def __init__(self, model: nn.Module) -> None:
        # Tied weights appear under several names, and must be counted once.
        self._model = model
        names = {id(tensor): name for name, tensor in self.by_name(keep_vars=True).items()}
        # Buffers outside the state dict belong to no one's model, so every client finds them as they began.
        self._scratch = [
            (module, name, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) not in names
        ]
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        trained = set(map(id, self.parameters))
        # Looked up each time, since a module may replace a buffer where it could have changed it in place.
        places = [name.rpartition(".") for key, name in names.items() if key not in trained]
        self._others = [(model.get_submodule(owner), name) for owner, _, name in places]
        self.trainable = sum(parameter.numel() for parameter in self.parameters)
        self.size = sum(tensor.numel() for tensor in self._tensors())
        self.received = [tensor.detach().clone() for tensor in self._tensors()]

    def by_name(self, *, keep_vars: bool = False) -> dict[str, Tensor]:
        """The state dict's tensors."""
        stored = self._model.state_dict(keep_vars=keep_vars)
        return {name: value for name, value in stored.items() if not name.endswith("_extra_state")}

    def read(self) -> np.ndarray:
        """The model's weights, as float64."""
        return torch.cat([tensor.detach().reshape(-1).double() for tensor in self._tensors()]).cpu().numpy()

    def write(self, weights: np.ndarray) -> None:
        """Load weights into the model, and keep them as `received`."""
        pieces = torch.tensor(weights).split([tensor.numel() for tensor in self.received])
        for tensor, piece in zip(self.received, pieces, strict=True):
            tensor.copy_((piece if tensor.is_floating_point() else piece.round()).view(tensor.shape))
        self.undo()

    @torch.no_grad()
    def undo(self) -> None:
        """Go back to what was last written."""
        for tensor, received in zip(self._tensors(), self.received, strict=True):
            tensor.copy_(received)
        for module, name, first in self._scratch:
            setattr(module, name, first.clone())

    @torch.no_grad()
    def change(self) -> Tensor:
        """Since the last `write`."""
        changes = []
        for now, then in zip(self._tensors(), self.received, strict=True):
            if now.requires_grad:
                changes.append(now - then)
            else:  # an attention mask holds −∞, and −∞ less −∞ is no change
                changes.append(torch.where(now == then, 0, now.double() - then.double()).float())
        return torch.cat([change.reshape(-1) for change in changes])

    def _tensors(self) -> list[Tensor]:
        return [*self.parameters, *(getattr(owner, name) for owner, name in self._others)]
