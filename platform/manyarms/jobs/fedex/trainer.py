"""Training and measuring one copy of the model on the federation's rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from manyarms.experiment.errors import SettingError
from manyarms.jobs.fedex.federation import Federation
from manyarms.jobs.fedex.hyperparameters import Hyperparameters
from manyarms.jobs.fedex.models import FlatWeights, build_model, seeded_torch
from manyarms.jobs.fedex.settings import FedExSettings

_ROWS_A_PASS = 4096


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """Cross-entropy, or the mean squared error in the target's own units."""
    accuracy: float | None


class Trainer:
    def __init__(self, settings: FedExSettings, federation: Federation, device: torch.device) -> None:
        self._federation, self._device = federation, device
        with seeded_torch(settings.seed % 2**63, torch.device("cpu")):
            model = build_model(settings.model, settings.folder, federation.x.shape[1], federation.outputs)
            self.model = model.to(device)
            self._check_model()
        self.weights = FlatWeights(self.model)
        modules = list(self.model.modules())
        self.dropouts = {m: m.p for m in modules if isinstance(m, nn.modules.dropout._DropoutNd)}
        self._normalises_batches = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in modules)

    @torch.no_grad()
    def evaluate(self, rows: np.ndarray) -> Evaluation:
        """The loss is NaN for no rows, and may be for a model that has diverged."""
        self.model.eval()
        classifies = self._federation.classes is not None
        loss = correct = 0.0
        for start in range(0, len(rows), _ROWS_A_PASS):
            x, y = self._tensors(rows[start : start + _ROWS_A_PASS])
            output = self.model(x)
            loss += self._loss(output, y).item() * len(y)
            correct += (output.argmax(dim=1) == y).sum().item() if classifies else 0
        count = len(rows) or np.nan
        return Evaluation(
            loss / count * self._federation.target_scale**2, correct / count if classifies else None
        )

    def train(self, rows: np.ndarray, settings: Hyperparameters, rng: np.random.Generator) -> None:
        """SGD as torch defines it, with momentum from zero, on the loss plus FedProx's (μ/2)‖y − x‖²."""
        self.model.train()
        for module, own_rate in self.dropouts.items():
            module.p = own_rate if settings.dropout is None else settings.dropout
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        received = [parameter.detach().clone() for parameter in parameters]
        velocities = [torch.zeros_like(parameter) for parameter in parameters]
        for batch in self._batches(rows, settings, rng):
            x, y = self._tensors(batch)
            gradients = torch.autograd.grad(self._loss(self.model(x), y), parameters, allow_unused=True)
            # torch.optim.SGD would do this, but takes seconds to import and costs more than a small step.
            with torch.no_grad():
                for weight, gradient, anchor, velocity in zip(
                    parameters, gradients, received, velocities, strict=True
                ):
                    if gradient is None:
                        continue
                    if settings.mu:
                        gradient = gradient.add(weight - anchor, alpha=settings.mu)
                    if settings.weight_decay:
                        gradient = gradient.add(weight, alpha=settings.weight_decay)
                    if settings.momentum:
                        gradient = velocity.mul_(settings.momentum).add_(gradient)
                    weight.add_(gradient, alpha=-settings.lr)

    def _batches(
        self, rows: np.ndarray, settings: Hyperparameters, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        fewest = 2 if self._normalises_batches else 1  # batch norm cannot train on a single row
        if len(rows) < fewest:
            return iter(())
        size = max(fewest, settings.batch_size)
        cuts = range(size, len(rows) - fewest + 1, size)
        epochs = itertools.count() if settings.steps else range(settings.epochs or 1)
        batches = (batch for _ in epochs for batch in np.split(rng.permutation(rows), cuts))
        return itertools.islice(batches, settings.steps)

    def _tensors(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        x, y = self._federation.x[rows], self._federation.y[rows]
        return torch.from_numpy(x).to(self._device), torch.from_numpy(y).to(self._device)

    def _loss(self, output: Tensor, y: Tensor) -> Tensor:
        if self._federation.classes is None:
            return functional.mse_loss(output.reshape(y.shape), y)
        return functional.cross_entropy(output, y)

    @torch.no_grad()
    def _check_model(self) -> None:
        """One pass shows that the model fits the data, and gives lazy modules their weights."""
        outputs = self._federation.outputs
        output = self.model.eval()(self._tensors(np.arange(2))[0])
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if shape not in ((2, outputs), (2,) if outputs == 1 else None):
            raise SettingError(
                "model", f"for 2 rows it gives {shape}; it must give a tensor of shape {(2, outputs)}."
            )
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise SettingError("model", "it has no parameters to train.")
