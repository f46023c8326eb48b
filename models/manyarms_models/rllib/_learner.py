"""The `Learner` of the linear bandits, for RLlib's new API stack."""

from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.policy.sample_batch import SampleBatch

from manyarms_models.checks import as_floats

_SOURCES = ("batch", "batches", "batch_refs", "episodes", "episodes_refs")


class LinearBanditLearner(TorchLearner):
    """Learns a `LinearBanditModule` by regression. It has no loss and no optimiser.

    `update` takes a batch with `obs`, `actions` and `rewards`, or episodes. It learns each row once, in order
    and in float64, so epochs, minibatches and learner connectors do not apply.
    """

    def configure_optimizers(self) -> None:
        """Do nothing, since a linear bandit has no optimiser."""

    def compute_loss_for_module(self, **_: Any) -> Any:
        raise TypeError("A linear bandit has no loss. Call update, which solves its regression.")

    def update(self, batch: Any = None, *, training_data: TrainingData | None = None, **options: Any) -> Any:
        # Keep the weights' sequence number at 0. A runner would ignore a restored posterior with a lower
        # number.
        data = training_data or TrainingData(**{key: options.get(key) for key in _SOURCES} | {"batch": batch})
        data.validate()
        data.solve_refs()
        for given in self._batches(data):
            learnt = given.as_multi_agent()
            for module_id, rows in learnt.policy_batches.items():
                rewards = as_floats("reward", rows[Columns.REWARDS])
                self.module[module_id].partial_fit(rows[Columns.OBS], rewards, rows[Columns.ACTIONS])
                self.metrics.log_value((module_id, "mean_reward"), float(rewards.mean()), window=1)
            self._log_steps_trained_metrics(learnt)
        return self.metrics.reduce()

    def _batches(self, data: TrainingData) -> list[Any]:
        if data.episodes is None:
            return [batch for batch in data.batches or [data.batch] if len(batch)]
        steps = [(episode, step) for episode in data.episodes for step in range(len(episode))]
        if not steps:
            return []
        observations = [episode.get_observations(step) for episode, step in steps]
        columns = {
            Columns.REWARDS: np.array([episode.get_rewards(step) for episode, step in steps]),
            Columns.ACTIONS: np.array([episode.get_actions(step) for episode, step in steps]),
            Columns.OBS: self.module[DEFAULT_MODULE_ID].shape.batch_of(observations),
        }
        return [SampleBatch(columns)]
