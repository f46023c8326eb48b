import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from numpy.testing import assert_allclose

import manyarms
from manyarms import FedExPolicy, InputError
from manyarms.interop.federatedscope import export_federatedscope, import_federatedscope
from tests.federatedscope import Network
from tests.support import FEDEX, FIXTURES, rows_of

FILES = FIXTURES / "fedex"
SPACE = FILES / "space_factored.yaml"
TAGGED = (FILES / "adaptive_fedex.yaml").read_text()


@pytest.mark.parametrize("name", ["auto", "adaptive"])
def test_both_kinds_of_checkpoint_import_and_export(name):
    theirs = yaml.unsafe_load((FILES / f"{name}_fedex.yaml").read_text())
    policy = import_federatedscope(FILES / f"{name}_fedex.yaml", SPACE, sched=name, diff=True)
    assert (policy.rounds, policy.entropy) == (12, theirs["entropy"][-1])
    export_federatedscope(policy, "out_fedex.yaml")
    ours = yaml.safe_load(Path("out_fedex.yaml").read_text())
    assert_allclose(np.concatenate(ours.pop("z")), np.concatenate(theirs.pop("z")), atol=1e-14)
    assert ours == theirs


def test_an_imported_policy_goes_on_with_its_baseline_and_step_sizes():
    options = {"sched": "adaptive", "diff": True, "gamma": 0.7}
    rng = np.random.default_rng(0)
    policy = FedExPolicy({"lr": [1, 2, 3]}, **options)
    rounds = [(rng.integers(3, size=4), rng.random(4), rng.random(4), [5] * 4) for _ in range(6)]
    for feedback in rounds[:5]:
        policy.update(*feedback)
    export_federatedscope(policy, "p_fedex.yaml")
    imported = import_federatedscope("p_fedex.yaml", {"lr": [1, 2, 3]}, **options)
    for each in (policy, imported):
        each.update(*rounds[5])
    assert_allclose(imported.theta, policy.theta)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TAGGED + "extra: !!python/object/apply:os.mkdir [ran]\n", "the tag .* is not allowed"),
        (TAGGED.replace("- f8", "- O8"), r"line \d+: this is no numpy number"),
        (TAGGED.replace("-1.1610591989552754", ".nan"), "not finite"),
        (TAGGED.replace("  - -0.3756456298004873\n", ""), r"have \[1, 3, 4\] choices"),
        (TAGGED.replace("- 0.255\n", ""), "damaged"),
        (TAGGED.partition("z:")[0], r"Give the \*_pfedex.pt"),
        ("lr: [1]", "no FedEx checkpoint"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_bad_checkpoint_is_refused_and_nothing_in_it_runs(text, message):
    Path("p_fedex.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        import_federatedscope("p_fedex.yaml", SPACE)
    assert not Path("ran").exists()


def save_personalised(clients):
    network = Network([2, 3, 4])
    codes = torch.randn(clients, 8)
    network(codes)
    torch.save({"client_encodings": codes, "policy_net": network.state_dict()}, "p_pfedex.pt")
    return network.eval()(codes)


def test_a_personalised_checkpoint_gives_the_same_probabilities():
    expected = save_personalised(5)
    policy = import_federatedscope("p_pfedex.pt", SPACE)
    for ours, theirs in zip(policy.theta, expected, strict=True):
        assert_allclose(ours, theirs.detach(), rtol=1e-4)
    assert policy.entropy == pytest.approx(
        sum(torch.special.entr(t).sum().item() for t in expected) / 5, rel=1e-4
    )
    with pytest.raises(InputError, match=r"have \[2, 3, 4\] choices"):
        import_federatedscope("p_pfedex.pt", FILES / "space_flat.yaml")


def test_a_pickle_that_names_a_function_is_not_run():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"client_encodings": Trap()}, "p_pfedex.pt")
    with pytest.raises(InputError, match="no pFedEx checkpoint"):
        import_federatedscope("p_pfedex.pt", SPACE)
    assert not Path("ran").exists()


def test_a_run_starts_from_their_files_or_from_ours(run):
    experiment = FEDEX | {"space": SPACE, "rounds": 1, "fedex": {"sched": "constant", "eta0": 1e-9}}
    first = run(experiment, {"fedex.start_from": FILES / "adaptive_fedex.yaml"})
    second = run(experiment, {"fedex.start_from": "run-0/policy.safetensors"})
    for result in (first, second):
        assert rows_of(result)[0]["probabilities"]["model.dropout"]["0.0"] == pytest.approx(
            np.exp(-1.16105920)
        )
    with pytest.raises(InputError, match="another space"):
        manyarms.check(FEDEX, overrides={"fedex.start_from": "run-0/policy.safetensors"})

    personal = {"fedex": {"psn": True, "pi_lr": 0, "start_from": "p_pfedex.pt"}}
    save_personalised(5)
    with pytest.raises(InputError, match="5 clients, but the data has 12"):
        run(experiment, personal)
    save_personalised(12)
    assert len(run(experiment, personal)["client_configs"]) == 12
