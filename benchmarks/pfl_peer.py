"""The side of Apple's pfl in `fedex_speed`, run by torchrun in pfl's own environment."""

import json
import sys
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy

from benchmarks import fedex_work


class Classifier(torch.nn.Module):
    """With the two methods that pfl asks of a module."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return cross_entropy(self.network(x), y)

    @torch.no_grad()
    def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, Weighted]:
        return {"loss": Weighted(self.loss(x, y).item() * len(y), len(y))}


class ValidatedAveraging(FederatedAveraging):
    """Each client validates before and after it trains, as the other sides' do."""

    def __init__(self) -> None:
        super().__init__()
        self.losses: list[float] = []

    def train_one_user(self, initial: Any, model: PyTorchModel, dataset: Dataset, context: Any) -> Any:
        validation = dataset.metadata["validation"]
        self.losses.append(model.pytorch_model.metrics(*validation)["loss"].overall_value)
        trained = super().train_one_user(initial, model, dataset, context)
        model.pytorch_model.metrics(*validation)
        return trained


def main(name: str, rounds: int) -> None:
    torch.set_num_threads(1)
    shards = fedex_work.clients(fedex_work.CLIENTS, name)
    tensors = [{part: tuple(map(torch.from_numpy, rows)) for part, rows in shard.items()} for shard in shards]

    def dataset(user: int) -> Dataset:
        x, y = tensors[user]["train"]
        order = torch.randperm(len(y))
        return Dataset((x[order], y[order]), user_id=str(user), metadata=tensors[user])

    users = FederatedDataset(dataset, get_user_sampler("minimize_reuse", list(range(len(shards)))))
    module = Classifier(fedex_work.network(name))
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1.0))
    algorithm = ValidatedAveraging()
    algorithm.run(
        NNAlgorithmParams(
            rounds, evaluation_frequency=10**9, train_cohort_size=len(shards), val_cohort_size=0
        ),
        SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=fedex_work.LR, local_batch_size=fedex_work.BATCH_SIZE
        ),
        NNEvalHyperParams(local_batch_size=None),
    )
    losses = torch.tensor(algorithm.losses).view(rounds, -1).mean(dim=1)
    print(json.dumps({"losses": losses.tolist()}), flush=True)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()  # or a process may abort as it exits


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
