"""SCAFFOLD (Karimireddy et al. 2020), as local training of your own. `fedex_scaffold.yaml` runs it."""

import torch
from torch import Tensor, nn

from manyarms import LocalRound


class Scaffold:
    """Corrects each gradient by the difference between the server's control variate and this client's."""

    def shared(self, model: nn.Module) -> dict[str, Tensor]:
        """The server's control variate begins at 0."""
        return {
            name: torch.zeros_like(weight)
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }

    def train(self, model: nn.Module, local: LocalRound) -> None:
        weights = {name: model.get_parameter(name) for name in local.shared}
        sums = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        steps = 0
        for batch in local.batches:
            local.loss(batch).backward()
            for name, weight in weights.items():
                sums[name] += weight.grad
                weight.grad += local.shared[name] - local.state.get(name, 0)
            local.step()
            steps += 1
        for name, total in sums.items():  # the client's new control variate is its mean gradient
            local.shared[name] += local.participation * (total / steps - local.state.get(name, 0))
            local.state[name] = total / steps
