"""Serving from an actor, and choosing the next policy with a grid. They share one Ray."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray

import manyarms
from manyarms import DiscreteBandit, InputError, LiveBandit
from tests.support import ROOT, folder_of


def test_many_callers_share_an_actor_whose_store_outlives_it(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("manyarms.bandits.live.sqlite._LOCK_SECONDS", 60)  # ray.kill does not wait
    actor = ray.remote(LiveBandit).remote(tmp_path / "store", DiscreteBandit(3, 2))
    with ThreadPoolExecutor(6) as callers:
        ids = list(callers.map(lambda x: ray.get(actor.decide.remote(x)).id, np.ones((60, 2))))
    assert all(ray.get([actor.reward.remote(id, 1) for id in ids[:30]]))
    with pytest.raises(InputError, match="no decision"):
        ray.get(actor.reward.remote(10**9, 1))
    ray.kill(actor)
    with LiveBandit(tmp_path / "store") as live:
        assert [live.reward(id, 1) for id in ids] == [False] * 30 + [True] * 30
        assert live.snapshot().pulls.sum() == 60


def test_a_grid_chooses_forgetting_for_a_drift_and_the_winner_has_a_held_out_score(ray_cluster, run):
    grid = {"target.ridge": 1, "target.forgetting": {"grid_search": [1, 0.998]}, "target.batch": 50}
    result = run(ROOT / "experiments" / "evaluate_grid.yaml", grid | {"tune": {"concurrency": 1}})
    best = result["best"]
    assert best["varied"] == {"target.forgetting": 0.998}
    assert (best["result"]["rows"], best["result"]["verdict"]) == (1200, "better")
    assert (
        manyarms.load(folder_of(result) / "trials" / best["name"] / "policy.safetensors").forgetting == 0.998
    )
