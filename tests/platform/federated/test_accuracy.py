"""Each model gives back its input, whose right answers are known, so the true accuracy is too."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as f

from manyarms import InputError
from manyarms.federated.data import load_federation
from manyarms.federated.data.federation import Rows
from manyarms.federated.data.settings import FederationData
from manyarms.federated.training.inputs import ModelInputs
from manyarms.federated.training.losses import Objective
from manyarms.federated.user_code import UserCode
from manyarms_models.seeding import CPU

RNG = np.random.default_rng(0)
SCORES = RNG.normal(size=(60, 3)).astype(np.float32)
CLASSES = RNG.integers(3, size=60)
TOP_1 = np.mean(SCORES.argmax(axis=1) == CLASSES)
LOGIT = SCORES[:, :1]
BITS = RNG.integers(2, size=60)
SIGN = np.mean((LOGIT[:, 0] > 0) == BITS)
PROBABILITY = 1 / (1 + np.exp(-LOGIT))
MAPS = RNG.normal(size=(60, 3, 3, 3)).astype(np.float32)
MASKS = RNG.integers(3, size=(60, 3, 3))
PIXELS = np.mean(MAPS.argmax(axis=1) == MASKS)
TAGS = RNG.integers(2, size=(60, 3))


def bce_by_hand(p, y):
    return -(y * p[:, 0].log() + (1 - y) * (1 - p[:, 0]).log()).mean()


def masked(o, y):
    return (f.cross_entropy(o, y, reduction="none") * (y != 0)).mean()


def focal(o, y):
    losses = f.cross_entropy(o, y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def hardest(o, y):
    return f.cross_entropy(o, y, reduction="none").topk(len(y) // 2).values.mean()


def bce_on(code, weight=lambda y: None):
    return lambda o, y: f.binary_cross_entropy_with_logits(o, code(y).float(), weight(y))


CASES = {
    "one against all": (bce_on(lambda y: f.one_hot(y, 3)), SCORES, CLASSES, TOP_1),
    "ordinal": (bce_on(lambda y: y[:, None] >= torch.arange(3)), SCORES, CLASSES, None),
    "padding": (masked, MAPS, MASKS, None),
    "zero weights": (
        bce_on(lambda y: y, lambda y: torch.tensor([1.0, 0, 1])),
        SCORES,
        TAGS,
        None,
    ),
    "focal and sure": (focal, 50 * SCORES, CLASSES, TOP_1),
    "hard examples": (hardest, SCORES, CLASSES, TOP_1),
    "adjusted": (lambda o, y: f.cross_entropy(o + torch.tensor([3, 0, -3]), y), SCORES, CLASSES, None),
    "soft margin on bits": (nn.SoftMarginLoss(), LOGIT, BITS, SIGN),
    "cross entropy": (nn.CrossEntropyLoss(), SCORES, CLASSES, TOP_1),
    "float classes": (lambda o, y: f.cross_entropy(o, y.long()), SCORES, CLASSES.astype("f"), TOP_1),
    "one-hot": (nn.CrossEntropyLoss(), SCORES, np.eye(3, dtype="f")[CLASSES], TOP_1),
    "one-hot integers": (nn.CrossEntropyLoss(), SCORES, np.eye(3, dtype=int)[CLASSES], TOP_1),
    "nll": (f.nll_loss, SCORES, CLASSES, TOP_1),
    "margin": (nn.MultiMarginLoss(), SCORES, CLASSES, TOP_1),
    "distances": (lambda o, y: f.cross_entropy(-o, y), -SCORES, CLASSES, None),
    "ignored class": (
        nn.CrossEntropyLoss(ignore_index=0),
        SCORES,
        CLASSES,
        np.mean((SCORES.argmax(axis=1) == CLASSES)[CLASSES != 0]),
    ),
    "label's margin": (lambda o, y: f.cross_entropy(o - f.one_hot(y, 3), y), SCORES, CLASSES, None),
    "pixels": (nn.CrossEntropyLoss(), MAPS, MASKS, PIXELS),
    "classes last": (
        lambda o, y: f.cross_entropy(o.movedim(-1, 1), y),
        np.moveaxis(MAPS, 1, -1),
        MASKS,
        PIXELS,
    ),
    "logit, integers": (nn.BCEWithLogitsLoss(), LOGIT, BITS, SIGN),
    "logit, floats": (nn.BCEWithLogitsLoss(), LOGIT, BITS.astype("f")[:, None], SIGN),
    "probability": (nn.BCELoss(), PROBABILITY, BITS, SIGN),
    "sigmoid in the loss": (
        lambda o, y: f.binary_cross_entropy(o[:, 0].sigmoid(), y.float()),
        LOGIT,
        BITS,
        SIGN,
    ),
    "plus or minus one": (nn.SoftMarginLoss(), LOGIT, (2 * BITS - 1).astype("f"), SIGN),
    "multi-label": (nn.BCEWithLogitsLoss(), SCORES, TAGS, np.mean((SCORES > 0) == TAGS)),
    "takes the model": (lambda m, x, y: f.cross_entropy(m(x), y), SCORES, CLASSES, TOP_1),
    "declares them before a margin": (
        lambda m, x, y: (f.cross_entropy(x - f.one_hot(y, 3), y), x),
        SCORES,
        CLASSES,
        TOP_1,
    ),
    "shifts its labels": (
        lambda o, y: f.cross_entropy(o[:, :, :-1], y[:, 1:]),
        MAPS[..., 0],
        MASKS[..., 0],
        np.mean(MAPS[:, :, :-1, 0].argmax(axis=1) == MASKS[:, 1:, 0]),
    ),
    "declares logits": (lambda m, x, y: (m(x).mean(), m(x)), SCORES, CLASSES, TOP_1),
    "by hand": (lambda o, y: -o.log_softmax(1).gather(1, y[:, None]).mean(), SCORES, CLASSES, TOP_1),
    "pixels by hand": (lambda o, y: -o.log_softmax(1).gather(1, y[:, None]).mean(), MAPS, MASKS, None),
    "hinge by hand": (lambda o, y: (1 - (2 * y - 1) * o[:, 0]).relu().mean(), LOGIT, BITS, None),
    "probability by hand": (bce_by_hand, PROBABILITY, BITS, None),
    "distances by hand": (lambda o, y: o.gather(1, y[:, None]).mean(), SCORES, CLASSES, None),
    "counts": (lambda o, y: f.poisson_nll_loss(o[:, 0], y.float()), LOGIT, CLASSES, None),
    "ratings": (lambda o, y: f.mse_loss(o[:, 0], y.float()), LOGIT, CLASSES, None),
    "reconstruction": (nn.BCELoss(), PROBABILITY, PROBABILITY, None),
    "a pretext task": (lambda o, y: f.cross_entropy(o, torch.zeros(len(o), dtype=int)), SCORES, SCORES, None),
    "hides its output": (lambda m, x, y: m(x).mean(), SCORES, CLASSES, None),
}


@pytest.mark.parametrize("name", CASES)
def test_an_accuracy_is_right_or_absent(name):
    loss, output, y, expected = CASES[name]
    model = nn.Identity()
    inputs = ModelInputs(model, Rows({"0": output}, y), CPU)
    classes = max(2, int(y.max()) + 1) if y.dtype.kind == "i" else 2
    batch, targets = inputs.load(np.arange(60))
    batch["0"].requires_grad_()
    correct, labels, _ = Objective(loss, inputs).measure(model, batch, targets, classes)[2]
    if expected is None:
        assert math.isnan(correct)
    else:
        assert correct / labels == pytest.approx(expected)


OWN = """
import numpy as np
from sklearn.metrics import roc_auc_score

def clients(dtype):
    return [(x + np.sign(x), (x[:, 0] > 0).astype(dtype)) for x in np.random.normal(size=(3, 60, 2))]

def noisy():
    return [(x[:, :2], x[:, 0] + x[:, 2] > 0) for x in np.random.normal(size=(3, 1500, 3))]

def auc(output, y):
    return roc_auc_score(y, output[:, 1] - output[:, 0])

def mean_error(output, y):
    return (output - y).square().mean().sqrt()

def ratings(output, y):
    return (output[:, 0] - y).square().mean()
"""
JOB = {"job": "fedex", "workers": 0, "rounds": 5, "model": {"kind": "linear"}}


@pytest.fixture
def _own_module(_in_a_scratch_folder):
    Path("own.py").write_text(OWN)


@pytest.mark.usefixtures("_own_module")
@pytest.mark.parametrize("dtype", ["float64", "uint8", "bool"])
@pytest.mark.parametrize("loss", ["torch.nn:CrossEntropyLoss", "torch.nn:BCEWithLogitsLoss"])
def test_torchs_losses_train_and_get_an_accuracy_whatever_the_labels_dtype(run, loss, dtype):
    data = {"factory": "own:clients", "options": {"dtype": dtype}}
    assert run(JOB, {"data": data, "model.loss": loss, "train.lr": 1})["test_accuracy"] == 1


@pytest.mark.usefixtures("_own_module")
def test_the_result_says_why_it_has_no_accuracy(run):
    result = run(
        JOB, {"data": {"factory": "own:clients", "options": {"dtype": "int"}}, "model.loss": "own:ratings"}
    )
    assert result["test_accuracy"] is None
    assert "evaluation.metric" in result["no_accuracy_reason"]


@pytest.mark.usefixtures("_own_module")
def test_your_own_metric_sees_all_rows_at_once(run):
    data = {"factory": "own:noisy"}
    result = run(JOB, {"data": data, "evaluation": {"metric": "own:auc", "finetune": True}})
    federation = load_federation(FederationData(**data), 0, UserCode(Path.cwd()))
    rows = federation.split.pooled.test
    assert len(rows) > 512  # more than one batch
    weights = torch.load("run-0/model.safetensors")["0.weight"].numpy()
    scores = federation.rows.x[rows] @ (weights[1] - weights[0])
    assert result["test_metric"] == pytest.approx(roc_auc_score(federation.rows.y[rows], scores), abs=1e-4)
    assert result["finetuned_test_metric"] > 0.7


@pytest.mark.usefixtures("_own_module")
def test_a_metric_sees_a_tables_target_in_its_own_units(run):
    Path("t.csv").write_text("x,y\n" + "".join(f"{n % 17},{1000 + 7 * n}\n" for n in range(200)))
    data = {"table": "t.csv", "target": "y", "clients": 4}
    result = run(JOB, {"data": data, "evaluation.metric": "own:mean_error"})
    assert result["test_metric"] == pytest.approx(result["test_rmse"], rel=1e-4)
    with pytest.raises(InputError, match="name this column as label"):
        run(JOB, {"data": data, "model.loss": "torch.nn:BCELoss"})
