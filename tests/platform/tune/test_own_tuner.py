"""A plain Tuner may lose one of Ray's CPUs, so these have a Ray of their own and need only one."""

from pathlib import Path

import pytest
from ray import tune

import manyarms
from tests.support import DIGITS, reproducible

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_the_trainable_runs_and_checkpoints_under_a_plain_tuner(run, tmp_path):
    experiment = DIGITS | {"log_every": 100, "policy": {"kind": "thompson", "alpha": 0.25}}
    results = tune.Tuner(
        manyarms.trainable(experiment),
        param_space={"policy": {"alpha": tune.grid_search([0.25, 30])}},
        tune_config=tune.TuneConfig(
            metric="mean_reward", mode="max", reuse_actors=True, max_concurrent_trials=1
        ),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path / "tune"),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        ),
    ).fit()
    best = results.get_best_result()
    alone = run(experiment)
    assert (best.metrics["mean_reward"], best.metrics["pulls"]) == (alone["mean_reward"], alone["pulls"])
    first = Path(best.path, "checkpoint_000000")
    assert reproducible(manyarms.resume(first, progress=False)) == reproducible(alone)


@pytest.mark.slow
def test_the_searcher_under_a_plain_tuner(tmp_path):
    space = {"inner": {"x": tune.randint(0, 3)}, "codec": tune.choice(["a", "b"]), "fixed": 7}
    results = tune.Tuner(
        lambda config: {"cost": config["inner"]["x"] + config["fixed"]},
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="cost",
            mode="min",
            num_samples=10,
            search_alg=manyarms.KnobSearcher(constraints=["inner.x != 1"]),
            max_concurrent_trials=1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    ).fit()
    assert sorted((r.metrics["cost"], r.config["codec"]) for r in results) == [
        (7, "a"),
        (7, "b"),
        (9, "a"),
        (9, "b"),
    ]
