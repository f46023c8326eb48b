"""Recommender environments, whose action is a slate of candidates."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose, assert_equal

import manyarms
from manyarms_models.linear import BanditShape
from tests.support import crash, reproducible

RECOMMENDER = "ray.rllib.examples.envs.classes.multi_agent.bandit_envs_recommender_system:ParametricRecSys"
TASTE = np.array([1.0, -0.5, 0.0])
ITEMS = Box(-1, 1, (6, 3), np.float64)


class Shelf(gymnasium.Env):
    """Each candidate of the slate pays its own linear reward."""

    observation_space = Dict(item=ITEMS, item_id=MultiDiscrete([9] * 6), response=Box(-9, 9, (3,)))
    action_space = MultiDiscrete([6] * 3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        item = self.np_random.uniform(-1, 1, (6, 3))
        self.seen = {"item": item, "item_id": np.arange(6), "response": np.zeros(3, np.float32)}
        return self.seen, {}

    def step(self, slate):
        assert slate in self.action_space
        assert len(set(slate)) == 3
        paid = self.seen["item"] @ TASTE
        reward = paid[slate].sum()
        return self.seen, reward, True, False, {"regret": np.sort(paid)[-3:].sum() - reward}


class PricedShelf(Shelf):
    """The better a candidate is, the more it costs to show."""

    def __init__(self, cost=None):
        self.cost = cost

    def step(self, slate):
        seen, reward, *ends, info = super().step(slate)
        return seen, reward, *ends, info | {"cost": self.cost or 3 + seen["item"][slate, 0].sum()}


gymnasium.register("Shelf-v0", Shelf)
gymnasium.register("PricedShelf-v0", PricedShelf)
SHELF = {"job": "bandit", "data": {"env": "Shelf-v0"}, "steps": 200, "log_every": 40}


@pytest.mark.parametrize("batch", [1, 8])
def test_a_slate_holds_different_candidates_and_teaches_each_ones_reward(run, batch):
    experiment = SHELF | {"batch": batch}
    result = run(experiment)
    assert result["regret"] < 0.1 * result["random_regret"]
    assert sum(result["pulls"].values()) == result["steps"] == 200
    assert_allclose(manyarms.load("run-0/policy.safetensors").expected_rewards(np.eye(3)), TASTE, atol=0.03)
    assert reproducible(manyarms.resume(crash(experiment, "out"))) == reproducible(result)


def test_a_budget_bounds_the_cost_of_the_whole_slate(run):
    experiment = SHELF | {"data": {"env": "PricedShelf-v0"}, "steps": 600}
    assert run(experiment)["mean_cost"] > 3.9
    assert run(experiment | {"policy": {"budget": 3.0}})["mean_cost"] == pytest.approx(3, rel=0.04)


@pytest.mark.parametrize("cost", [-1.0, {"rent": 5}])
def test_without_a_budget_an_environment_may_mean_anything_by_cost(run, cost):
    assert run(SHELF | {"data": {"env": "PricedShelf-v0", "options": {"cost": cost}}})["mean_reward"] > 0.5


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_both_engines_learn_rllibs_recommender_alike(run):
    def experiment(steps, **options):
        data = {"env": RECOMMENDER, "options": {"embedding_size": 4, "user_time_budget": 1} | options}
        return {"job": "bandit", "data": data, "steps": steps, "policy": {"kind": "thompson", "alpha": 20}}

    single = run(experiment(4000))
    assert single["mean_reward"] > single["random_mean_reward"] + 3
    slates = experiment(200, num_docs_to_select_from=12, slate_size=2)
    assert reproducible(run(slates | {"engine": "rllib"})) == reproducible(run(slates))


def test_documents_are_in_the_order_of_their_numbers():
    documents = Dict({str(row): Box(0, 99, (1,)) for row in range(12)})
    shape = BanditShape.of(Dict(doc=documents, response=Discrete(2)), Discrete(12))
    observation = {"doc": {key: [int(key)] for key in documents}}
    assert_equal(shape.features_of(observation), [[row, 1] for row in range(12)])


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (Dict(item=ITEMS), MultiDiscrete([6, 5]), "in every slot"),
        (Dict(item=ITEMS), MultiDiscrete([6] * 7), "A slate of 7"),
        (Dict(item=ITEMS), MultiDiscrete([6, 6], start=[1, 1]), "starting at 0"),
        (Dict(doc=Dict(a=Box(0, 1, (2,)))), Discrete(1), "under the keys '0', '1'"),
        (Dict(doc=Dict({"0": Box(0, 1, (2,)), "1": Box(0, 1, (3,))})), Discrete(2), "equal 1-D Boxes"),
        (Box(0, 1, (2,)), MultiDiscrete([10] * 30), "combinations"),
    ],
)
def test_spaces_that_make_no_slate_are_refused(observations, actions, message):
    with pytest.raises(ValueError, match=message):
        BanditShape.of(observations, actions)
