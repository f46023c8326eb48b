"""Choosing the fastest way to train the user's own module that gives the same results as a plain loop."""

import logging
import math
import operator
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.func import functional_call, vmap
from torch.nn import functional

from manyarms.federated.data.federation import Federation, Rows
from manyarms.federated.hyperparameters import Hyperparameters
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.losses import logits_of
from manyarms.federated.training.optimizers import ClientOptimizer
from manyarms.federated.training.stacked import PerceptronTrainer, StackedTrainer
from manyarms.federated.training.tasks import PADDING, ClientState, Score, Task, TaskResult, Trainer
from manyarms_models.seeding import seeded_globals, state_of_globals

logger = logging.getLogger(__name__)

# vmap saves the fixed cost of each call into torch. That stops mattering once one client's step touches
# more numbers than this, in its weights and its activations together.
_MAX_STEP_SIZE = {"cpu": 2**16, "cuda": 2**22}
_MIN_CLIENTS = 3
_TOLERANCE = 1e-3
_RELUS = {nn.ReLU, functional.relu, torch.relu, "relu", "relu_"}
_RESHAPES = {nn.Flatten, nn.Identity, nn.Dropout, torch.flatten, getattr, operator.getitem}
_RESHAPES |= {"flatten", "view", "reshape", "size", "squeeze", "float"}


def fastest_trainer(looped: LoopedTrainer, federation: Federation, device: torch.device) -> Trainer:
    """Return a trainer that batches clients, if that is faster and matches `looped` in a test run."""
    stacked: StackedTrainer | None = None
    limit: float = _MAX_STEP_SIZE[device.type]
    reason = "it is too large for batching to be faster"
    if not looped.is_plain or not looped.objective.takes_output:
        reason = "its rows differ in length, its clients keep a state, or its loss needs the model"
    elif widths := _perceptron_widths(looped, federation):
        stacked, limit = PerceptronTrainer(widths, federation.rows, device), math.inf
    elif looped.weights.trainable <= limit:
        stacked = VmappedTrainer(looped, device)
    if stacked and not (reason := _disagreement(stacked, looped, federation.split.pooled.training, device)):
        logger.info("Clients train in batches.")
        return _MixedTrainer(stacked, looped, limit)
    logger.info("Clients train one by one, since the model cannot be batched: %s.", reason)
    return looped


class _MixedTrainer:
    """Batches the tasks for which that is faster, and runs the rest on a `LoopedTrainer`."""

    def __init__(self, stacked: StackedTrainer, looped: LoopedTrainer, max_step_size: float) -> None:
        self._stacked = stacked
        self._looped = looped
        self._max_step_size = max_step_size

    def use(self, rows: Rows) -> None:
        self._stacked.use(rows)
        self._looped.use(rows)

    def receive(self, weights: np.ndarray) -> None:
        self._stacked.receive(weights)
        self._looped.receive(weights)

    def train(self, tasks: Sequence[Task]) -> list[TaskResult]:
        suited = [self._suits(task) for task in tasks]
        if sum(suited) < _MIN_CLIENTS:
            return self._looped.train(tasks)
        stacked = iter(self._stacked.train(list(compress(tasks, suited))))
        looped = iter(self._looped.train(list(compress(tasks, map(operator.not_, suited)))))
        return [next(stacked if suits else looped) for suits in suited]

    def score(
        self, rows: Sequence[np.ndarray], states: Sequence[ClientState] = (), *, detailed: bool = False
    ) -> list[Score]:
        return (self._looped if detailed else self._stacked).score(rows, detailed=detailed)

    def _suits(self, task: Task) -> bool:
        step_size = self._looped.weights.trainable + task.batches.shape[1] * self._stacked.row_size
        drops = any(self._looped.dropout.rates(task.hyperparameters.dropout))
        return step_size <= self._max_step_size and not drops and not task.is_fine_tuning


class VmappedTrainer(StackedTrainer):
    """Runs many clients' copies of any small module at once, with `torch.func.vmap`."""

    def __init__(self, looped: LoopedTrainer, device: torch.device) -> None:
        self._looped = looped
        trainable = {name: each for name, each in looped.model.named_parameters() if each.requires_grad}
        self._names = list(trainable)
        super().__init__([tuple(each.shape) for each in trainable.values()], _activations(looped), device)

    def use(self, rows: Rows) -> None:
        self._looped.use(rows)

    def _fit(self, stack: list[Tensor], batches: np.ndarray, tasks: list[Task]) -> None:
        optimizer = ClientOptimizer(stack, self._received, [task.hyperparameters for task in tasks])
        self._looped.dropout.set(0)
        self._looped.model.train()
        try:
            for rows in batches:
                active = int((rows[:, 0] != PADDING).sum())
                weights = [tensor[:active].detach().requires_grad_() for tensor in stack]
                loss = self._losses(weights, rows[:active]).sum()
                optimizer.step(torch.autograd.grad(loss, weights, allow_unused=True))
        finally:
            self._looped.model.eval()

    @torch.no_grad()
    def _measure(self, stack: list[Tensor], rows: np.ndarray) -> np.ndarray:
        counts = (rows != PADDING).sum(axis=1)
        losses = np.where(counts > 0, self._losses(stack, rows).cpu().numpy(), 0) * counts
        return np.stack([losses, np.full(len(rows), math.nan)])

    def _losses(self, stack: list[Tensor], rows: np.ndarray) -> Tensor:
        """Return each client's mean loss.

        Padding repeats the client's first row, and is left out of the mean.
        """
        real = rows != PADDING
        batch, y = self._looped.inputs.load(np.where(real, rows, rows[:, :1]))
        output = vmap(self._forward)(stack, batch)
        return self._looped.objective.stacked(output, y, real)

    def _forward(self, weights: list[Tensor], batch: dict[str, Tensor]) -> Any:
        named = dict(zip(self._names, weights, strict=True))
        output = functional_call(self._looped.model, named, *self._looped.inputs.arguments(batch))
        return logits_of(output) if self._looped.objective.is_default else output


def _perceptron_widths(looped: LoopedTrainer, federation: Federation) -> list[int] | None:
    """Return the layers' widths, if tracing shows the model to be linear layers with ReLU between them."""
    model = looped.model
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    own = [id(each) for layer in layers for each in (layer.weight, layer.bias)]
    rows = federation.rows
    if own != list(map(id, looped.weights.parameters)) or not looped.objective.is_plain:
        return None
    if len(rows.inputs) > 1 or (rows.classifies and rows.y.ndim > 1):
        return None
    try:
        nodes = fx.Tracer().trace(nn.Sequential(model).train()).nodes
    except Exception:  # tracing runs the user's code on stand-ins for tensors, which may fail in any way
        return None
    finally:
        model.eval()
    modules = dict(nn.Sequential(model).named_modules())
    steps = [type(modules[n.target]) if n.op == "call_module" else n.target for n in list(nodes)[1:-1]]
    pattern = "".join(
        "L" if s is nn.Linear else "R" if s in _RELUS else "?" for s in steps if s not in _RESHAPES
    )
    if pattern != "R".join("L" * len(layers)):
        return None
    return [layers[0].in_features, *(layer.out_features for layer in layers)]


def _disagreement(
    stacked: StackedTrainer, looped: LoopedTrainer, rows: np.ndarray, device: torch.device
) -> str:
    """Train a few test clients both stacked and in a loop, and describe any mismatch.

    Return an empty string if the results agree.
    """

    def side_effects() -> object:
        return state_of_globals(), [buffer.tolist() for buffer in looped.model.buffers()]

    rng = np.random.default_rng(0)
    chosen = Hyperparameters(lr=0.01, batch_size=6, dropout=0)
    tasks = [Task.draw(rng.choice(rows, n), (rng.choice(rows, n),), chosen, rng) for n in (11, 8, 5)]
    weights = looped.initial.copy()
    trainable = looped.weights.trainable
    weights[:trainable] += rng.normal(0, 0.02, trainable)  # a zero may hide a whole branch
    try:
        with seeded_globals(0, device), warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap has no rule for an op
            stacked.receive(weights)
            looped.receive(weights)
            state = side_effects()
            together = stacked.train(tasks)
            if state != side_effects():
                return "it draws random numbers, or changes a buffer"
        alone = looped.train(tasks)
    except Exception as error:  # the loop will either handle this error or report it properly
        return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    finally:
        looped.receive(looped.initial)
    return "" if all(map(_agree, together, alone)) else "a row's output depends on the rest of its batch"


def _agree(stacked: TaskResult, looped: TaskResult) -> bool:
    gap = (stacked.update - looped.update).norm().item()
    same_loss = math.isclose(stacked.before.loss, looped.before.loss, rel_tol=_TOLERANCE / 100, abs_tol=1e-6)
    return same_loss and gap <= _TOLERANCE * looped.norm


def _activations(looped: LoopedTrainer) -> int:
    """Count the activations that autograd saves for each row of a batch."""

    def saved(rows: int) -> int:
        sizes = []

        def count(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel())
            return tensor.detach()

        with seeded_globals(0), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            looped.objective(looped.model, *looped.inputs.load(np.zeros(rows, int)))
        return sum(sizes)

    return max(1, saved(3) - saved(2))
