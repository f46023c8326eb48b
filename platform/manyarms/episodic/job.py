"""The episodic-control job."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from manyarms.core.job import Exportable, Metrics, Result, Tunable
from manyarms.core.saved import load
from manyarms.distributed.actors import ActorPool, evaluate_policy
from manyarms.envs.sequential import SequentialEnv, episode_seeds
from manyarms.episodic.report import REPORTER
from manyarms.episodic.settings import EpisodicSettings
from manyarms.episodic.worker import Worker, new_learner, warn_if_episodes_start_alike
from manyarms.errors import RunError, SettingError
from manyarms_models.episodic import EpisodicPolicy, traceable_policy
from manyarms_models.exporting import Traceable
from manyarms_models.spaces import Bounds
from manyarms_models.state import State

_POLICY_FILE = "policy.safetensors"
_MIN_STEPS_PER_ROW = 500
_MAX_STEPS_PER_ROW = 20_000
_ROWS = 50
_MAX_VALUES_READ = 2**28
_CONFIRMATION_STREAM = 0
"""The seed stream of the confirmation episodes. Each evaluation uses its step number as its stream."""


class EpisodicJob(Tunable[EpisodicSettings], Exportable):
    settings_type = EpisodicSettings
    unit = "step"
    objectives: ClassVar = {"best_reward": "max", "reward": "max"}
    reporter = REPORTER

    def __init__(self, settings: EpisodicSettings) -> None:
        _check(settings)
        self.total = settings.steps
        self._every = settings.evaluation.every or min(
            max(_MIN_STEPS_PER_ROW, self.total // _ROWS), _MAX_STEPS_PER_ROW
        )
        evaluation = settings.evaluation.model_copy(update={"every": self._every})
        super().__init__(settings.model_copy(update={"evaluation": evaluation}))
        env = SequentialEnv.load(
            settings.env, settings.folder, settings.env_options, settings.max_episode_steps
        )
        if isinstance(env.actions, Bounds):
            raise SettingError(
                "env", f"{env.name} has continuous actions, but episodic control needs discrete actions."
            )
        warn_if_episodes_start_alike(env)
        new_learner(settings, env)  # refuses what is too large, or needs a missing extra
        self.description = f"{env.name}: {env.features:,} features, {env.actions:,} actions"
        self.fingerprint = repr((env.features, env.actions, env.step_limit))
        self._env = env
        self._running = ExitStack()

    def start(self, state: State | None) -> None:
        self._state = state
        self.done = state["latest"]["step"] if state else 0
        build = partial(Worker, self.settings, self._env, state and state["training"])
        self._pool = ActorPool.of_workers(build, self.settings.resources(), "EpisodicWorker")
        self._running.callback(self._pool.close)
        if not self.settings.workers:
            self._running.callback(self._pool.broadcast, Worker.close)

    def step(self) -> Metrics:
        """Train until the next evaluation, evaluate the greedy policy, and keep it if it is the best."""
        steps = min(self._every, self.total - self.done)
        trained, state = self._pool.broadcast(Worker.train, steps)[0]
        self.done += steps
        policy = state["learner"]["policy"]
        reward, deviation = self._evaluate(policy, self.done, self.settings.evaluation.episodes)
        best = self._state and self._state["best"]
        # On a tie, prefer the later policy, which has more experience.
        if not best or reward >= best["reward"]:
            best = {"reward": reward, "reward_std": deviation, "step": self.done, "policy": policy}
        row = {
            "step": self.done,
            "reward": reward,
            "reward_std": deviation,
            "best_reward": best["reward"],
        } | trained
        self.status = f"reward {reward:.4g}, best {best['reward']:.4g}"
        self._state = {"training": state, "best": best, "latest": row}
        return row

    def get_state(self) -> State | None:
        return self._state

    def result(self) -> Result:
        assert self._state is not None
        best = self._state["best"]
        latest = self._state["latest"]
        episodes = self.settings.evaluation.confirm_episodes
        confirmed, deviation = self._evaluate(best["policy"], _CONFIRMATION_STREAM, episodes)
        return {
            "data": self.description,
            "steps": self.done,
            **{key: latest[key] for key in ("episodes", "reward", "entries")},
            **{f"best_{key}": best[key] for key in ("reward", "reward_std", "step")},
            "confirmed_reward": confirmed,
            "confirmed_reward_std": deviation,
            "confirmed_episodes": episodes,
            "timing": {"hosts": self._pool.hosts()},
        }

    def artifacts(self) -> dict[str, Any]:
        assert self._state is not None
        return {_POLICY_FILE: EpisodicPolicy.from_state(self._state["best"]["policy"])}

    @staticmethod
    def traceable(folder: Path) -> Traceable:
        return traceable_policy(load(folder / _POLICY_FILE))

    def close(self) -> None:
        self._running.close()

    def _evaluate(self, policy: State, stream: int, episodes: int) -> tuple[float, float]:
        """Return the mean and the deviation of the returns. The workers share the episodes."""
        seeds = episode_seeds(self.settings.seed, stream, episodes)
        returns = evaluate_policy(self._pool, Worker.evaluate, policy, seeds)
        if not np.isfinite(returns).all():
            raise RunError(f"{self._env.name} gave a reward that is NaN or infinite in an evaluation.")
        return float(returns.mean()), float(returns.std())


def _check(settings: EpisodicSettings) -> None:
    if settings.steps < (warmup := settings.exploration.warmup):
        raise SettingError(
            "steps", f"nothing is learnt before step {warmup:,}. Raise it, or lower exploration.warmup."
        )
    if settings.train.batch_size * settings.memory.neighbours * settings.memory.key_width > _MAX_VALUES_READ:
        raise SettingError(
            "train.batch_size", "a batch's neighbours take over 1 GiB. Lower it, or memory.neighbours."
        )
    if settings.device == "cuda" and settings.memory.index == "faiss":
        raise SettingError("memory.index", "faiss works on the CPU. Use exact, or device: cpu.")
