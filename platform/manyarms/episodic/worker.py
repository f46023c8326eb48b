"""Where the learner and its environment live: in this process, or in an actor."""

import statistics
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from manyarms.envs.sequential import SequentialEnv
from manyarms.episodic.episode import Episode, checked_observation
from manyarms.episodic.settings import EpisodicSettings
from manyarms.errors import RunError, as_setting_error
from manyarms_models.devices import resolve_device
from manyarms_models.episodic import (
    Diverged,
    Encoder,
    EpisodicPolicy,
    NECConfig,
    NeuralDictionarySet,
    NeuralEpisodicControl,
)
from manyarms_models.state import State

_DIVERGENCE_ADVICE = "Lower train.lr and train.memory_lr, or scale the rewards down."


@dataclass(frozen=True)
class TrainingStats:
    """The statistics of some steps of training, and the worker's state after them."""

    episodes: int
    """All that have ended since the run began."""
    train_reward: float | None
    loss: float | None
    epsilon: float
    entries: list[int]
    state: State


class Worker:
    """Every worker can evaluate a policy. Worker 0 also trains it."""

    def __init__(
        self, settings: EpisodicSettings, env: SequentialEnv, state: State | None, index: int
    ) -> None:
        self._env = env
        # One step is far too little work for a GPU, so `auto` leaves it alone.
        self._device = settings.device_here().type if settings.device == "cuda" else "cpu"
        self._trainer = None if index else _Trainer(settings, env, state, self._device)

    def train(self, steps: int) -> TrainingStats | None:
        return self._trainer.train(steps) if self._trainer else None

    def evaluate(self, seeds: list[int], policy: State) -> np.ndarray:
        """The greedy return of an episode for each seed. It plays a copy, so training is untouched."""
        act = partial(self._act, EpisodicPolicy.from_state(policy, device=self._device))
        return self._env.play(act, seeds).ravel()

    def close(self) -> None:
        if self._trainer:
            self._trainer.episode.close()

    def _act(self, policy: EpisodicPolicy, observations: np.ndarray) -> np.ndarray:
        try:
            return policy.act(observations)
        except ValueError:
            for observation in observations:  # it may be the environment's fault
                checked_observation(self._env, observation)
            raise RunError(
                f"Training diverged: in an evaluation a key became NaN or huge. {_DIVERGENCE_ADVICE}"
            ) from None


class _Trainer:
    def __init__(
        self, settings: EpisodicSettings, env: SequentialEnv, state: State | None, device: str
    ) -> None:
        self._env = env
        self._seed = settings.seed
        self._learner = new_learner(settings, env, state and state["learner"], device)
        self.episode = Episode(env, settings.seed, state["episode"]["number"] if state else 0)
        if state and not self.episode.replay(state["episode"]):
            self._learner.cut_episode()
            self._next_episode()

    def train(self, steps: int) -> TrainingStats:
        learner = self._learner
        returns = []
        losses = []
        end = learner.steps + steps
        while learner.steps < end:
            with self.episode.segment():
                while learner.steps < end and not self.episode.over:
                    losses.append(self._step())
            if self.episode.over:
                returns.append(self.episode.history.total)
                self._next_episode()
        return TrainingStats(
            episodes=self.episode.number,
            train_reward=_mean(returns),
            loss=_mean([loss for loss in losses if loss is not None]),
            epsilon=learner.epsilon,
            entries=[len(memory) for memory in learner.policy.memories],
            state={"learner": learner.get_state(), "episode": self.episode.get_state()},
        )

    def _step(self) -> float | None:
        try:
            return self._learner.observe(self.episode.step(self._learner.explore(self.episode.observation)))
        except Diverged as error:
            raise RunError(
                f"Training diverged at step {self._learner.steps:,}: {error} {_DIVERGENCE_ADVICE}"
            ) from None

    def _next_episode(self) -> None:
        self.episode.close()
        self.episode = Episode(self._env, self._seed, self.episode.number + 1)


def new_learner(
    settings: EpisodicSettings, env: SequentialEnv, state: State | None = None, device: str = "cpu"
) -> NeuralEpisodicControl:
    train = settings.train
    exploration = settings.exploration
    config = NECConfig(
        **train.model_dump(exclude={"every", "replay"}),
        train_every=train.every,
        replay_capacity=train.replay,
        warmup=exploration.warmup,
        epsilon=exploration.epsilon,
        epsilon_steps=exploration.decay_steps,
    )
    policy_seed, learner_seed = np.random.SeedSequence(settings.seed).generate_state(2).tolist()
    if state:
        policy = EpisodicPolicy.from_state(state["policy"], device=device)
    else:
        policy = _new_policy(settings, env, policy_seed, device)
    with as_setting_error("train.replay"):
        bounds = env.observation_space.low, env.observation_space.high
        learner = NeuralEpisodicControl(policy, bounds, config, learner_seed)
    if state:
        learner.restore(state)
    return learner


def _new_policy(settings: EpisodicSettings, env: SequentialEnv, seed: int, device: str) -> EpisodicPolicy:
    memory = settings.memory
    with as_setting_error("memory"):
        options = memory.model_dump(exclude={"neighbours", "delta"})
        memories = NeuralDictionarySet(cast(int, env.actions), **options, seed=seed, device=device)
    with as_setting_error("encoder.hidden"):
        encoder = Encoder([env.features, *settings.encoder.hidden, memory.key_width], seed)
    return EpisodicPolicy(encoder.to(resolve_device(device)), memories, memory.neighbours, memory.delta)


def _mean(numbers: list[float]) -> float | None:
    return statistics.fmean(numbers) if numbers else None
