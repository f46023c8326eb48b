"""The RLlib engine: the same job, played by a real `Algorithm` and its env runners."""

import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from manyarms.bandits.simulate.problem import Problem
from manyarms.bandits.simulate.runner import EnvRunner, Totals
from manyarms.core.settings import Resources
from manyarms.distributed.actors import (
    hide_unreserved_gpus,
    install_bundle,
    translating_ray_errors,
    user_code,
)
from manyarms.distributed.placement import worker_bundle
from manyarms.errors import WorkerLost
from manyarms_models.rllib import LinearBandit, LinearBanditConfig
from manyarms_models.state import State


class _RunnerEnv(gymnasium.Env[Any, Any]):
    """A Gymnasium wrapper through which RLlib builds an `EnvRunner` on each worker and reads its spaces."""

    def __init__(self, context: Any) -> None:
        hide_unreserved_gpus()
        install_bundle(context["code"])
        worker = max(0, context.worker_index - 1)
        states = context["states"]
        self.state = states[worker] if states else None
        self.runner = EnvRunner(context["problem"], worker, self.state and self.state["arena"])
        self.observation_space, self.action_space = self.runner.spaces

    def close(self) -> None:
        self.runner.close()


class _StepwiseWorker(RolloutWorker):
    """An RLlib rollout worker that samples exactly one step at a time.

    RLlib's own sampler plays one step beyond each batch, and rounds to float32. That extra step would be
    decided without the latest reward, and would be lost by a checkpoint.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.env is not None:  # with remote runners, the driver's worker has no env
            self._runner: EnvRunner = self.env.unwrapped.runner
            self._stream = self.get_policy().model.regression.rng.bit_generator
            if state := self.env.unwrapped.state:
                self._stream.state = state["rng"]

    def sample(self) -> MultiAgentBatch:
        policy = self.get_policy()
        observations = policy.model.shape.batch_of([self._runner.observation])
        actions = policy.compute_actions(observations)[0]
        rewards = np.array([self._runner.act(actions[0].tolist())[0]])
        return SampleBatch(obs=observations, actions=actions, rewards=rewards).as_multi_agent()

    def take_stats(self) -> Totals:
        return self._runner.take_stats()

    def report(self) -> State:
        return {"arena": self._runner.get_state(), "rng": self._stream.state}


class _Algorithm(LinearBandit):
    def _setup_logdir(self) -> None:
        # Nothing is logged there, and RLlib would leave an empty folder in ~/ray_results for every run.
        self._logdir = tempfile.gettempdir()


class RLlibEngine:
    """Runs the bandit on RLlib.

    Each runner makes `batch` decisions, then the driver trains and syncs them.
    """

    def __init__(self, problem: Problem, resources: Resources, state: State | None) -> None:
        settings = problem.settings
        states = state["workers"] if state else None
        bundle = worker_bundle(resources)
        config = (
            LinearBanditConfig(_Algorithm)
            .environment(
                _RunnerEnv,
                env_config={"problem": problem, "states": states, "code": user_code()},
                disable_env_checking=True,
            )
            .env_runners(
                env_runner_cls=_StepwiseWorker,
                num_env_runners=settings.workers,
                num_cpus_per_env_runner=bundle["CPU"],
                num_gpus_per_env_runner=bundle.get("GPU", 0),
            )
            .resources(num_gpus=int(settings.device == "cuda" and not settings.workers))
            .training(
                alpha=settings.policy.alpha,
                ridge=settings.policy.ridge,
                model={"custom_model_config": {"seed": settings.seed}},
            )
            # A runner that RLlib restarted would begin its environment anew.
            .fault_tolerance(restart_failed_env_runners=False)
            .debugging(log_sys_usage=False)
        )
        config.kind = settings.policy.kind
        self._arms = problem.shape.arms
        self._stride = settings.steps_between_syncs
        self._workers = settings.workers
        with translating_ray_errors():
            self._algorithm = config.build_algo()
            if state:
                self._algorithm.get_policy().set_weights(state["posterior"])
                self._algorithm.env_runner_group.sync_weights(timeout_seconds=None)

    def play(self, steps: int) -> Totals:
        with translating_ray_errors():
            for done in range(0, steps, self._stride):
                self._algorithm.play(min(self._stride, steps - done))
        return sum(self._on_runners(_StepwiseWorker.take_stats), Totals.empty(self._arms))

    def get_state(self) -> State:
        """Return the `posterior`, and the state of the `workers`."""
        workers = self._on_runners(_StepwiseWorker.report)
        return {"posterior": self._algorithm.get_policy().get_weights(), "workers": workers}

    def hosts(self) -> list[str]:
        return sorted(set(self._on_runners(RolloutWorker.get_host)))

    def close(self) -> None:
        self._algorithm.stop()

    def _on_runners(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call `function` on every env runner.

        Raise `WorkerLost` if one has died, which RLlib would ignore.
        """
        group = self._algorithm.env_runner_group
        with translating_ray_errors():
            answers = group.foreach_env_runner(function, local_env_runner=not self._workers)
        if len(answers) < max(1, self._workers):
            raise WorkerLost("An RLlib env runner died.")
        return answers
