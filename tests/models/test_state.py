"""The one declaration of a setting, and the one way to get and set state."""

from collections import deque
from typing import Literal

import numpy as np
import pytest
import torch

from manyarms_models.settings import Probability, checked_settings
from manyarms_models.state import Stateful


class Trainer(Stateful):
    stored = ("rng", "model", "optimizer", "_losses")

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self._losses = deque(maxlen=2)

    def step(self):
        loss = self.model(torch.tensor(self.rng.normal(size=(4, 2))).float()).pow(3).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self._losses.append(loss.item())
        return list(self._losses)


def test_a_state_is_a_copy_from_which_another_object_takes_the_same_steps():
    original = Trainer(0)
    original.step()
    state = original.get_state()
    expected = [original.step() for _ in range(3)]
    for seed in (1, 2):  # the first copy's steps leave the state as it was
        copy = Trainer(seed)
        copy.set_state(state)
        assert [copy.step() for _ in range(3)] == expected


class Learner:
    @checked_settings
    def __init__(self, *, epsilon: Probability = 0.1, kind: Literal["a", "b"] = "a"):
        pass


def test_a_setting_is_kept_in_plain_form():
    learner = Learner(epsilon=np.float32(0.5))
    assert (type(learner.epsilon), learner.epsilon, learner.kind) == (float, 0.5, "a")


@pytest.mark.parametrize("given", [{"epsilon": 2}, {"epsilon": np.nan}, {"epsilon": "0.5"}, {"kind": "c"}])
def test_a_setting_outside_its_annotation_is_refused_by_name(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))} is .*; it must be"):
        Learner(**given)
