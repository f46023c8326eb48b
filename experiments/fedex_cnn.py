"""The data, the model and the loss of fedex_cnn.yaml."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def writers(count: int) -> dict[str, TensorDataset]:
    """The digits, dealt to writers who press their pens unequally hard. torch comes seeded."""
    digits = load_digits()
    images = torch.tensor(digits.images / 16).unsqueeze(1)
    labels = torch.tensor(digits.target)
    shards = torch.randperm(len(labels)).tensor_split(count)
    return {
        f"writer {number}": TensorDataset(images[rows] * (0.5 + torch.rand(())), labels[rows])
        for number, rows in enumerate(shards, 1)
    }


def network(outputs: int, channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, channels, kernel_size=3, padding=1),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.0),  # the space sets its rate
        nn.Linear(channels * 4 * 4, outputs),
    )


def smoothed_loss(output: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(output, y, label_smoothing=0.05)
