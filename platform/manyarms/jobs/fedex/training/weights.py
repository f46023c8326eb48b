"""A model's weights as one vector."""

import numpy as np
import torch
from torch import Tensor, nn


class FlatWeights:
    """A model's parameters and buffers in one order, with the trainable ones first."""

    def __init__(self, model: nn.Module) -> None:
        # Tied weights appear under several names, and must be counted once.
        names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        trained = set(map(id, self.parameters))
        # Looked up each time, since a module may replace a buffer where it could have changed it in place.
        places = [name.rpartition(".") for key, name in names.items() if key not in trained]
        self._others = [(model.get_submodule(owner), name) for owner, _, name in places]
        self.trainable = sum(parameter.numel() for parameter in self.parameters)
        self.received = [tensor.detach().clone() for tensor in self._tensors()]

    def read(self) -> np.ndarray:
        return torch.cat([tensor.detach().reshape(-1).double() for tensor in self._tensors()]).cpu().numpy()

    def write(self, weights: np.ndarray) -> None:
        pieces = torch.tensor(weights).split([tensor.numel() for tensor in self.received])
        for tensor, piece in zip(self.received, pieces, strict=True):
            tensor.copy_((piece if tensor.is_floating_point() else piece.round()).view(tensor.shape))
        self.undo()

    @torch.no_grad()
    def undo(self) -> None:
        """Go back to what was last written."""
        for tensor, received in zip(self._tensors(), self.received, strict=True):
            tensor.copy_(received)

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
