from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from manyarms.federated.data import load_federation
from manyarms.federated.data.settings import FederationData
from manyarms.federated.export import traceable_model
from manyarms.federated.user_code import UserCode
from tests.support import FEDEX, ROOT, folder_of


def test_a_tables_model_takes_raw_features_and_needs_no_table(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(500, 90, 300), "kind": rng.choice(["a", "b"], 300)})
    table["price"] = 3 * table["size"] + 200 * (table["kind"] == "b")
    table.loc[::9, "size"] = np.nan
    table.to_csv("t.csv", index=False)
    data = {"table": "t.csv", "target": "price", "clients": 4}
    result = run(FEDEX | {"data": data})
    test = table.iloc[load_federation(FederationData(**data), 0, UserCode(Path.cwd())).split.pooled.test]
    Path("t.csv").unlink()

    model = traceable_model(folder_of(result))
    assert model.metadata["features"] == ["size", "kind=a", "kind=b"]
    raw = np.column_stack([test["size"], test["kind"] == "a", test["kind"] == "b"])
    errors = model.module(torch.tensor(raw).float()).detach().numpy()[:, 0] - test["price"]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(result["test_rmse"], rel=1e-4)


def test_your_own_model_comes_with_an_example_of_its_input(run):
    model = traceable_model(folder_of(run(ROOT / "experiments/fedex_cnn.yaml", {"workers": 0, "rounds": 1})))
    assert model.module(*model.example.values()).shape == (2, 10)
    assert not any(module.training for module in model.module.modules())
