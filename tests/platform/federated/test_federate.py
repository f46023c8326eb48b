"""`manyarms.federate`, and what researchers change: frozen and personal weights, the client, the average."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import manyarms
from manyarms import InputError
from manyarms.federated.report import REPORTER
from manyarms.federated.training.weights import large_frozen_layers, through_onednn
from tests.support import FEDEX, ROOT, Crash, before_each_step

FULL_BATCH = {"batch_size": 1000}


def federate(model, clients, **keys):
    return manyarms.federate(model, clients, progress=False, **{"rounds": 8} | keys)


def signs(count=6, flipped=()):
    rows = torch.randn(count, 100, 4, generator=torch.Generator().manual_seed(0))
    return [(x, ((x[:, 0] > 0) ^ (client in flipped)).long()) for client, x in enumerate(rows)]


def network(frozen_width=16):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, frozen_width), nn.Linear(frozen_width, 8)).requires_grad_(False)
    return nn.Sequential(body, nn.Linear(8, 2))


def constant(values):
    """Clients for `nn.Linear(1, 1, bias=False)`, whose losses are (w - value)²."""
    return [(torch.ones(10, 1), torch.full((10,), float(value))) for value in values]


def same(one, other):
    return all(torch.equal(tensor, other.state_dict()[name]) for name, tensor in one.state_dict().items())


def test_it_trains_a_copy_and_leaves_the_callers_module_alone():
    model = network()
    before = copy.deepcopy(model)
    run = federate(model, signs())
    assert same(model, before)
    assert model.training
    x, y = signs(7)[-1]
    assert (run.model(x).argmax(dim=1) == y).float().mean() > 0.85
    assert run.result["tuner"] == "auto"
    assert (run.folder / "report.html").exists()
    before.load_state_dict(safetensors.torch.load_file(run.folder / "model.safetensors"))
    assert same(before, run.model)


def test_a_tilde_in_out_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    federate(network(), signs(), rounds=1, out="~/signs")
    assert (tmp_path / "home/signs/result.json").exists()


def test_the_same_call_resumes_and_another_is_refused():
    def crash(run, taken):
        run.checkpoint()
        if taken == 4:
            raise Crash

    keys = {"personal": ["1.bias"], "out": "out"}
    whole = federate(network(), signs(), personal=["1.bias"])
    with before_each_step(crash), pytest.raises(Crash):
        federate(network(), signs(), **keys)
    steps = []
    with before_each_step(lambda _, taken: steps.append(taken)):
        resumed, again = federate(network(), signs(), **keys), federate(network(), signs(), **keys)
    assert len(steps) == 4
    assert same(resumed.model, whole.model)
    assert same(again.model, whole.model)
    other_body = network()
    other_body[0][0].weight.add_(1)
    for model, clients in ((network(), signs(flipped=[0])), (other_body, signs())):
        with pytest.raises(InputError):
            federate(model, clients, **keys)


def test_an_edited_model_or_loss_never_gets_the_old_run_back():
    def call(activation=nn.ReLU, scale=1):
        model = nn.Sequential(nn.Linear(4, 4), activation(), nn.Linear(4, 2))
        return federate(
            model, signs(), loss=lambda z, y: scale * nn.functional.cross_entropy(z, y), rounds=1, out="out"
        )

    assert same(call().model, call().model)
    for edit in ({"activation": nn.Sigmoid}, {"scale": 100}):
        with pytest.raises(InputError):
            call(**edit)


def test_the_tuner_finds_the_rate_of_a_named_optimiser():
    assert federate(network(), signs(), train={"optimizer": "adamw"}).result["optimizer"] == "adamw"


def test_traffic_and_checkpoints_follow_the_trained_weights():
    sizes = []

    def measure(run, _):
        run.checkpoint()
        sizes.append(sum(path.stat().st_size for path in run.folder.path.rglob("*") if path.is_file()))

    with before_each_step(measure):
        run = federate(network(frozen_width=100_000), signs(), rounds=2, train={"lr": 0.1})
    assert run.result["federated_weights"] == 8 * 2 + 2
    assert max(sizes) < 50_000 < 5_000_000 < (run.folder / "model.safetensors").stat().st_size


@pytest.mark.slow
def test_workers_train_a_given_model_as_one_process_does(ray_cluster):
    keys = {"train": {"lr": 0.1}, "personal": ["1.bias"], "aggregate": "median"}
    here, remote = (federate(network(), signs(), workers=workers, **keys) for workers in (0, 2))
    torch.testing.assert_close(remote.model.state_dict(), here.model.state_dict())


def test_a_personal_head_serves_clients_that_disagree():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.body, model.head = nn.Linear(4, 8), nn.Linear(8, 2)
    clients = dict(zip("abcdef", signs(flipped=[0, 1, 2]), strict=True))
    shared, personal = federate(model, clients), federate(model, clients, personal=["head"])
    assert shared.result["test_accuracy"] < 0.7 < 0.85 < personal.result["test_accuracy"]
    assert torch.equal(personal.model.head.weight, model.head.weight)  # no client's head reached the server
    heads = safetensors.torch.load_file(personal.folder / "personal.safetensors")
    assert set(heads) == {f"{client}/head.{name}" for client in clients for name in ("weight", "bias")}
    with pytest.raises(InputError, match="personal.*nothing named haed.*head"):
        federate(model, clients, personal=["haed"])


@pytest.mark.parametrize(("aggregate", "expected"), [("mean", 202.6), ("median", 3), ("trimmed_mean", 4)])
def test_the_aggregate_is_that_of_the_clients_optima(aggregate, expected):
    keys = {"train": {"lr": 0.5}, "rounds": 1, "norm_guard": False, "aggregate": aggregate}
    run = federate(nn.Linear(1, 1, bias=False), constant([1, 2, 3, 7, 1000]), **keys)
    assert run.model.weight.item() == pytest.approx(expected, rel=1e-5)


def test_scaffold_removes_the_drift_of_long_local_training(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    from fedex_scaffold import Scaffold

    # The losses are (w - 1)² and 9 (w + 1)², whose sum is least at -0.8.
    clients = [(torch.ones(10, 1), torch.ones(10)), (torch.full((10, 1), 3.0), torch.full((10,), -3.0))]
    keys = {"train": {"lr": 0.02, "steps": 20}, "rounds": 25, "norm_guard": False}
    plain, corrected = (
        federate(nn.Linear(1, 1, bias=False), clients, client=client, **keys).model.weight.item()
        for client in (None, Scaffold)
    )
    assert corrected == pytest.approx(-0.8, abs=0.01)
    assert plain > -0.4


def test_the_spread_names_the_clients_that_the_model_fails():
    run = federate(nn.Linear(4, 2), signs(20, flipped=[3, 11]))
    spread = run.result["client_spread"]
    assert set(spread["worst_clients"]) == {"client_4", "client_12"}
    assert spread["worst_tenth"] < 0.2 < 0.8 < spread["deciles"][5]
    assert spread["mean"] == pytest.approx(run.result["test_accuracy"])  # all have as many test rows
    assert "worst tenth" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("model", "clients", "keys", "message"),
    [
        ("model", signs(), {}, "torch.nn.Module"),
        (nn.Linear(4, 2), 5, {}, "list or a dict"),
        (nn.Linear(4, 2), [], {}, "no client"),
        (nn.Linear(3, 2), signs(), {}, "fails on"),
        (nn.Linear(4, 2), signs(), {"round": 3}, "rounds"),
        (nn.Linear(4, 2), [(np.full((9, 4), np.nan), np.zeros(9, int))], {}, "not finite"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(tmp_path, model, clients, keys, message):
    with pytest.raises(InputError, match=message):
        federate(model, clients, out="out", **keys)
    assert not (tmp_path / "out").exists()


def test_the_page_opens_with_the_one_final_figure():
    run = federate(network(), signs(flipped=[0, 1]), train={"lr": 3.0})
    assert REPORTER.answer(run.result).endswith(f"test accuracy of {run.result['test_accuracy']:.1%}.")
    assert REPORTER.answer(run.result) in (run.folder / "report.html").read_text()
    assert sum("accuracy 0." in line for line in REPORTER.summary(run.result).values()) == 1


@pytest.mark.parametrize(("lr", "words"), [(1e6, "The model diverged"), (1e30, "The model is untrained")])
def test_the_answer_says_if_training_failed(run, lr, words):
    result = run(FEDEX, {"space": {"lr": [lr]}, "norm_guard": False, "rounds": 1})
    assert REPORTER.answer(result).startswith(words)


def test_seeds_share_a_data_digest_that_follows_the_rows(run, tmp_path):
    (tmp_path / "drawn.py").write_text(
        "import torch\ndef clients():\n    return [(x, x[:, 0]) for x in torch.randn(4, 20, 2)]"
    )
    for data in (FEDEX["data"], {"factory": "drawn:clients"}):
        assert (
            len({run(FEDEX | {"data": data, "rounds": 1, "seed": seed})["data_digest"] for seed in (0, 1)})
            == 1
        )
    digests = [
        federate(network(), signs(flipped=flipped), rounds=1, seed=seed).result["data_digest"]
        for seed, flipped in enumerate(([], [], [0]))
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("positions", [(), (3,)])
def test_frozen_layers_give_the_same_through_onednn(positions):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 400), nn.ReLU(inplace=True), nn.Linear(400, 2))
    model[1].bias = nn.Parameter(torch.randn(400, 2)[:, 0])  # which is not contiguous
    model[1].requires_grad_(False)
    x = torch.randn(5, *positions, 4, requires_grad=True)

    def gradients():
        """Differentiate twice, as a gradient penalty does."""
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), model[0].weight)

    def is_through_onednn():
        return "FrozenProduct" in repr(model[:2](x).grad_fn.next_functions)

    if not (layers := large_frozen_layers(model)):
        pytest.skip("this processor does not use oneDNN")
    assert layers == [model[1]]
    expected = gradients()
    with through_onednn(layers):
        assert is_through_onednn()
        torch.testing.assert_close(gradients(), expected, atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(torch.vmap(model)(x[None])[0], model(x), atol=1e-4, rtol=1e-3)
    assert not is_through_onednn()
