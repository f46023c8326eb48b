"""The learner and its training episode, in this process or in an actor."""

import statistics
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, cast

import numpy as np

from manyarms.core.job import Metrics
from manyarms.envs.making import Env
from manyarms.envs.replay import ActionHistory
from manyarms.envs.sequential import SequentialEnv
from manyarms.episodic.settings import EpisodicSettings
from manyarms.errors import RunError, as_setting_error
from manyarms_models.episodic import (
    LARGEST,
    Diverged,
    Encoder,
    EpisodicPolicy,
    Exploration,
    NeuralDictionarySet,
    NeuralEpisodicControl,
    Transition,
)
from manyarms_models.seeding import seeded_globals
from manyarms_models.state import State

_STARTS_COMPARED = 6
_DIVERGENCE_ADVICE = "Lower train.lr and train.memory_lr, or scale the rewards down."


class Episode:
    """One training episode, in a new copy of the environment with its own seed.

    It is saved as its actions, and restored by replaying them.

    Its steps fall into segments, between which the policy is evaluated. The global generators, which an
    environment may draw from, are seeded anew for each segment.
    """

    def __init__(self, factory: SequentialEnv, run_seed: int, number: int) -> None:
        self.number = number
        self.over = False
        self.history = ActionHistory(factory.name, cast(int, factory.actions))
        self._factory = factory
        self._run_seed = run_seed
        self._segment_starts: list[int] = []
        self._env: Env = factory.make()
        with seeded_globals(self._seed(0)):
            self.observation = checked_observation(factory, self._env.reset(seed=self._seed(1))[0])

    @contextmanager
    def segment(self) -> Iterator[None]:
        """Seed the global generators for the steps that are taken inside the block."""
        self._segment_starts.append(len(self.history))
        with seeded_globals(self._seed(1 + len(self._segment_starts))):
            yield

    def step(self, action: int) -> Transition:
        before = self.observation
        observation, reward, terminated, truncated, _ = self._env.step(action)
        rewards = np.asarray(reward, float)
        if rewards.size != 1 or not abs(earned := rewards.item()) <= LARGEST:
            raise RunError(
                f"{self._factory.name} gave the reward {reward}; "
                f"it must be one finite number within ±{LARGEST:g}."
            )
        self.observation = checked_observation(self._factory, observation)
        self.over = bool(terminated or truncated)
        self.history.append(action, earned)
        return Transition(before, action, earned, self.observation, bool(terminated), bool(truncated))

    def get_state(self) -> State:
        return {
            "number": self.number,
            "segments": np.split(self.history.actions, self._segment_starts)[1:],
            "observation": self.observation,
            "total": self.history.total,
        }

    def replay(self, state: State) -> bool:
        """Replay the stored actions, and tell whether they reproduce the stored return and observation."""

        def actions() -> Iterator[int]:
            for stored in state["segments"]:
                with self.segment():
                    yield from (action for action in stored.tolist() if not self.over)

        def confirm(same_return: bool) -> bool:
            return same_return and not self.over and np.array_equal(self.observation, state["observation"])

        return self.history.replay(self.step, actions(), state["total"], confirm)

    def close(self) -> None:
        self._env.close()

    def _seed(self, purpose: int) -> int:
        stream = np.random.SeedSequence(self._run_seed, spawn_key=(0, self.number, purpose))
        return int(stream.generate_state(1)[0])


def checked_observation(factory: SequentialEnv, observation: Any) -> np.ndarray:
    array = np.asarray(observation, float)
    shape = factory.observation_space.shape
    if array.shape != shape or not (np.abs(array) <= LARGEST).all():
        raise RunError(
            f"{factory.name} gave the observation {array}; it must have the shape {shape}, "
            f"and be finite and within ±{LARGEST:g}."
        )
    return array.astype(np.float32)


def warn_if_episodes_start_alike(factory: SequentialEnv) -> None:
    """Warn if every episode would start from the same observation.

    This happens if the environment ignores its seed, and varies its starts by a generator or a counter that
    restarts in each new copy.
    """

    def start(env: Env, seed: int) -> bytes:
        with seeded_globals(seed):
            return np.asarray(env.reset(seed=seed)[0]).tobytes()

    with closing(factory.make()) as env:
        starts = [start(env, 0) for _ in range(_STARTS_COMPARED)]
    if len(set(starts)) == 1:
        return
    for seed in range(1, _STARTS_COMPARED):
        with closing(factory.make()) as env:
            if start(env, seed) != starts[0]:
                return
    warnings.warn(
        f"{factory.name} ignores the seed of its reset, and each episode is played in a new copy, so all "
        "will start alike. Call super().reset(seed=seed) there, and draw from self.np_random.",
        stacklevel=1,
    )


class Worker:
    """Every worker can evaluate a policy. Worker 0 also trains it."""

    def __init__(
        self, settings: EpisodicSettings, env: SequentialEnv, state: State | None, index: int
    ) -> None:
        self._settings = settings
        self._env = env
        # One step is far too little work for a GPU, so `auto` leaves it alone.
        self._device = settings.device_here().type if settings.device == "cuda" else "cpu"
        self._trains = index == 0
        if self._trains:
            self._learner = new_learner(settings, env, state and state["learner"], self._device)
            self._episode = Episode(env, settings.seed, state["episode"]["number"] if state else 0)
            if state and not self._episode.replay(state["episode"]):
                self._learner.cut_episode()
                self._next_episode()

    def train(self, steps: int) -> tuple[Metrics, State]:
        """Train for `steps` steps, and return the metrics and the new state.

        Workers other than worker 0 return empty dicts.
        """
        if not self._trains:
            return {}, {}
        learner = self._learner
        returns = []
        losses = []
        end = learner.steps + steps
        while learner.steps < end:
            with self._episode.segment():
                while learner.steps < end and not self._episode.over:
                    if (loss := self._step()) is not None:
                        losses.append(loss)
            if self._episode.over:
                returns.append(self._episode.history.total)
                self._next_episode()
        metrics = {
            "episodes": self._episode.number,
            "train_reward": statistics.fmean(returns) if returns else None,
            "loss": statistics.fmean(losses) if losses else None,
            "epsilon": learner.epsilon,
            "entries": {str(action): len(memory) for action, memory in enumerate(learner.policy.memories)},
        }
        return metrics, {"learner": learner.get_state(), "episode": self._episode.get_state()}

    def evaluate(self, seeds: list[int], policy: State) -> np.ndarray:
        """Play one greedy episode for each seed with a copy of the policy, and return their returns."""
        act = partial(self._act, EpisodicPolicy.from_state(policy, device=self._device))
        return self._env.play(act, seeds).ravel()

    def close(self) -> None:
        if self._trains:
            self._episode.close()

    def _act(self, policy: EpisodicPolicy, observations: np.ndarray) -> np.ndarray:
        try:
            return policy.act(observations)
        except ValueError:
            for observation in observations:  # it may be the environment's fault
                checked_observation(self._env, observation)
            raise RunError(
                f"Training diverged: in an evaluation a key became NaN or huge. {_DIVERGENCE_ADVICE}"
            ) from None

    def _step(self) -> float | None:
        learner = self._learner
        try:
            transition = self._episode.step(learner.explore(self._episode.observation))
            return learner.observe(transition, is_last=learner.steps + 1 == self._settings.steps)
        except Diverged as error:
            raise RunError(
                f"Training diverged at step {learner.steps:,}: {error} {_DIVERGENCE_ADVICE}"
            ) from None

    def _next_episode(self) -> None:
        self._episode.close()
        self._episode = Episode(self._env, self._settings.seed, self._episode.number + 1)


def new_learner(
    settings: EpisodicSettings, env: SequentialEnv, state: State | None = None, device: str = "cpu"
) -> NeuralEpisodicControl:
    policy_seed, learner_seed = np.random.SeedSequence(settings.seed).generate_state(2).tolist()
    if state:
        policy = EpisodicPolicy.from_state(state["policy"], device=device)
    else:
        policy = _new_policy(settings, env, policy_seed, device)
    with as_setting_error("train.replay"):
        bounds = env.observation_space.low, env.observation_space.high
        exploration = Exploration(**settings.exploration.model_dump())
        learner = NeuralEpisodicControl(
            policy, bounds, exploration, **settings.train.model_dump(), seed=learner_seed
        )
    if state:
        learner.set_state(state)
    return learner


def _new_policy(settings: EpisodicSettings, env: SequentialEnv, seed: int, device: str) -> EpisodicPolicy:
    memory = settings.memory
    with as_setting_error("memory"):
        options = memory.model_dump(exclude={"neighbours", "delta"})
        memories = NeuralDictionarySet(cast(int, env.actions), **options, seed=seed, device=device)
    with as_setting_error("encoder.hidden"):
        encoder = Encoder([env.features, *settings.encoder.hidden, memory.key_width], seed)
    return EpisodicPolicy(encoder.to(device), memories, memory.neighbours, memory.delta, env.categories)
