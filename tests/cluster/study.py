"""A user's folder: a table, a model of their own, and experiments that need both."""

import numpy as np
import pandas as pd
import yaml

_NETS = """\
from torch import nn


class Gated(nn.Module):
    def __init__(self, features, outputs, width):
        super().__init__()
        self.value, self.gate = nn.Linear(features, width), nn.Linear(features, width)
        self.out = nn.Linear(width, outputs)

    def forward(self, rows):
        return self.out(self.value(rows) * self.gate(rows).sigmoid())
"""
_TABLE = {"table": "visits.csv", "label": "choice"}
_FEDEX = {
    "job": "fedex",
    "device": "cpu",
    "workers": 2,
    "data": _TABLE | {"clients": 8},
    "rounds": 40,
    "clients_per_round": 4,
    "model": {"factory": "nets:Gated", "options": {"width": 8}},
    "space": {"lr": [0.1, 0.3]},
}
EXPERIMENTS = {
    "bandit": {"job": "bandit", "workers": 2, "sync_every": 50, "data": _TABLE},
    "fedex": _FEDEX,
    # Each trial runs whole on one node, so the worker must read the table itself.
    # They are long, or the first actor would finish them all while the second is still starting.
    "grid": _FEDEX | {"workers": 0, "rounds": 500, "seed": {"grid_search": [0, 1, 2, 3]}},
}


def write_study(folder):
    folder.mkdir()
    features = np.random.default_rng(0).normal(size=(900, 4))
    table = pd.DataFrame(features, columns=list("abcd"))
    table["choice"] = np.array(["news", "sport", "music"])[features[:, :3].argmax(axis=1)]
    table.to_csv(folder / "visits.csv", index=False)
    (folder / "nets.py").write_text(_NETS)
    for name, experiment in EXPERIMENTS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(experiment))
    return folder
