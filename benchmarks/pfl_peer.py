"""The side of Apple's pfl in `fedex_speed` and `fedex_pfl`, run in pfl's own environment."""

import json
import os
import sys
import time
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
from torch.nn.utils.rnn import pad_sequence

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


class Transformer(Classifier):
    """For a Hugging Face model. Each batch is cut to its longest row, as a collator would pad it."""

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        x = x[:, : int((x > 0).sum(dim=1).max())]
        return self.network.train(torch.is_grad_enabled())(input_ids=x, attention_mask=x > 0, labels=y).loss


class ValidatedAveraging(FederatedAveraging):
    """Each client validates before and after it trains, as the other sides' do."""

    def __init__(self) -> None:
        super().__init__()
        self.losses: list[float] = []
        self.clocks: list[float] = []

    def train_one_user(self, initial: Any, model: PyTorchModel, dataset: Dataset, context: Any) -> Any:
        self.clocks.append(time.process_time())
        validation = dataset.metadata["validation"]
        self.losses.append(model.pytorch_model.metrics(*validation)["loss"].overall_value)
        trained = super().train_one_user(initial, model, dataset, context)
        model.pytorch_model.metrics(*validation)
        return trained


def as_tensors(rows: Any) -> tuple[torch.Tensor, ...]:
    if isinstance(rows, tuple):
        return tuple(map(torch.from_numpy, rows))
    tokens = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return tokens, torch.tensor([row["labels"] for row in rows])


def train(network: torch.nn.Module, shards: list[Any], settings: dict[str, Any], rounds: int) -> None:
    torch.set_num_threads(1)
    tensors = [{part: as_tensors(rows) for part, rows in shard.items()} for shard in shards]

    def dataset(user: int) -> Dataset:
        x, y = tensors[user]["train"]
        order = torch.randperm(len(y))
        return Dataset((x[order], y[order]), user_id=str(user), metadata=tensors[user])

    users = FederatedDataset(dataset, get_user_sampler("minimize_reuse", list(range(len(shards)))))
    module = (Transformer if hasattr(network, "peft_config") else Classifier)(network)
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings["optimizer"]]
    model = PyTorchModel(module, optimizer, torch.optim.SGD(module.parameters(), lr=1.0))
    algorithm = ValidatedAveraging()
    algorithm.run(
        NNAlgorithmParams(
            rounds, evaluation_frequency=10**9, train_cohort_size=len(shards), val_cohort_size=0
        ),
        SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=settings["lr"], local_batch_size=settings["batch_size"]
        ),
        NNEvalHyperParams(local_batch_size=None),
    )
    losses = torch.tensor(algorithm.losses).view(rounds, -1).mean(dim=1)
    print(json.dumps({"losses": losses.tolist(), "clocks": algorithm.clocks[:: len(shards)]}), flush=True)


def main(name: str, rounds: str = "") -> None:
    """Take a model's name and the rounds under torchrun, or else the file that `fedex_pfl` wrote."""
    if not rounds:
        work = torch.load(name, weights_only=False)
        train(work["model"], work["clients"], work["train"], work["rounds"])
        return
    settings = {"optimizer": "sgd", "lr": fedex_work.LR, "batch_size": fedex_work.BATCH_SIZE}
    train(fedex_work.network(name), fedex_work.clients(fedex_work.CLIENTS, name), settings, int(rounds))
    torch.distributed.barrier()
    os._exit(0)  # the threads of torch.distributed sometimes abort an ordinary exit


if __name__ == "__main__":
    main(*sys.argv[1:])
