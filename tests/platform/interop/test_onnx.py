"""Exported files run in onnxruntime, and give what the run's own policy or model does."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

import manyarms
from manyarms.cli import app
from manyarms.federated.export import traceable_model
from tests.support import EPISODIC, FEDEX, folder_of

RNG = np.random.default_rng(0)
SEEN = RNG.normal([100, -5, 0], [30, 0.1, 1], (400, 3)).astype(np.float32)
CHOICES = 1 + (SEEN[:, 0] > 100) + (SEEN[:, 1] > -5)  # action 0 is never logged
NAMES = np.array(["", "call", "discount", "café"])
NETWORK = """
import torch

def gated(inputs, outputs, width):
    layers = torch.nn.Linear(inputs, width), torch.nn.LayerNorm(width), torch.nn.GELU(), torch.nn.Dropout(0.1)
    return torch.nn.Sequential(*layers, torch.nn.Linear(width, outputs))
"""
pytestmark = pytest.mark.filterwarnings("ignore:The log never shows")


def log_of(actions):
    return {"obs": SEEN, "action": actions, "reward": -np.abs(SEEN[:, 2]), "terminal": np.ones(400)}


def offline(actions, **algorithm):
    np.savez("log.npz", **log_of(actions))
    steps = {"epochs": 1, "updates_per_epoch": 60}
    return {"job": "offline", "data": {"transitions": "log.npz"}, "algorithm": algorithm} | steps


def outputs_of(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: inputs})[0]


def test_the_command_writes_a_policy_that_gives_the_same_names(run):
    folder = folder_of(run(offline(NAMES[CHOICES], kind="bcq")))
    assert CliRunner().invoke(app, ["export", str(folder), "--out", "policy.onnx"]).exit_code == 0
    expected = manyarms.load(folder / "policy.safetensors").act(SEEN)
    assert outputs_of("policy.onnx", SEEN).tolist() == expected.tolist()
    assert outputs_of("policy.onnx", SEEN[:1]).tolist() == [expected[0]]
    assert len(set(expected)) > 1
    assert sys.prefix.encode() not in Path("policy.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bandit", "continuous"])
def test_a_folder_of_offline_trainer_and_a_policy_are_exported(kind):
    actions = CHOICES if kind == "bandit" else SEEN[:, :2] / 7
    learner = manyarms.DiscreteBandit(4, 3) if kind == "bandit" else manyarms.IQL(actions, SEEN, seed=0)
    summary = manyarms.offline_trainer(
        learner, log_of(actions), epochs=1, updates_per_epoch=30, progress=False
    )
    source, policy = (summary.folder, summary.policy) if kind == "bandit" else [learner.policy()] * 2
    assert outputs_of(manyarms.export(source, "policy.onnx"), SEEN) == pytest.approx(
        policy.act(SEEN), abs=1e-4
    )


@pytest.mark.slow
def test_a_network_of_your_own_is_rebuilt_from_the_experiment(run):
    Path("nets.py").write_text(NETWORK)
    folder = folder_of(run(offline(CHOICES, kind="bc", network="nets:gated", options={"width": 8})))
    policy = manyarms.load(folder / "policy.safetensors").with_network(
        lambda inputs, outputs: sys.modules["nets"].gated(inputs, outputs, 8)
    )
    assert outputs_of(manyarms.export(folder, "policy.onnx"), SEEN).tolist() == policy.act(SEEN).tolist()


@pytest.mark.slow
def test_an_episodic_policy_takes_its_memories_along(run):
    folder = folder_of(run(EPISODIC))
    seen = RNG.normal(0, 0.1, (200, 4)).astype(np.float32)
    expected = manyarms.load(folder / "policy.safetensors").act(seen)
    assert outputs_of(manyarms.export(folder, "policy.onnx"), seen).tolist() == expected.tolist()


@pytest.mark.slow
def test_a_fedex_model_takes_raw_features(run):
    rows = np.column_stack([SEEN, CHOICES])
    np.savetxt("rows.csv", rows, delimiter=",", header="a,b,c,label", comments="", fmt="%g")
    folder = folder_of(run(FEDEX | {"data": {"table": "rows.csv", "label": "label", "clients": 4}}))
    expected = traceable_model(folder).module(torch.tensor(SEEN)).detach().numpy()
    assert outputs_of(manyarms.export(folder, "model.onnx"), SEEN) == pytest.approx(expected, abs=1e-4)
    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["features"]) == ["a", "b", "c"]


def test_what_cannot_be_exported_is_named(run, monkeypatch):
    policy = manyarms.DiscreteCQL(2, 3).policy()
    bandit = folder_of(run({"job": "bandit", "data": {"env": "manyarms/Wheel-v0"}, "steps": 5}))
    manyarms.save(policy, "policy.safetensors")
    for source, out, message in [
        (bandit, "model.onnx", "has no model to export"),
        ("nowhere", "model.onnx", "is not a run folder"),
        (policy, "nowhere/model.onnx", "a folder that exists"),
        (policy, "policy.safetensors", "is no ONNX file"),
    ]:
        with pytest.raises(manyarms.InputError, match=message):
            manyarms.export(source, out)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ValueError, match=r"manyarms\[onnx\]"):
        manyarms.export(policy, "model.onnx")
