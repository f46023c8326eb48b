"""The keys of an episodic-control experiment."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from manyarms.core.settings import Block, Count, JobSettings, Resources, block_of
from manyarms.errors import SettingError
from manyarms_models.episodic import LARGEST, Exploration, NeuralDictionary, NeuralEpisodicControl
from manyarms_models.settings import Probability

Episodes = Annotated[int, Field(ge=1, le=100_000)]


class MemorySettings(block_of(NeuralDictionary, without=("dtype", "merge", "merge_rate"))):  # type: ignore[misc]
    capacity: Count = 50_000
    """The most entries for each action. Older steps are dropped."""
    key_width: Count = 16
    """The length of a key."""
    neighbours: int = Field(10, ge=1, le=4096)
    """How many of the nearest entries a value is read from."""
    delta: float = Field(1e-3, ge=1 / LARGEST, le=LARGEST)
    """The δ in the kernel's weights, 1 / (distance² + δ)."""
    merge: bool = True
    """Whether steps with nearly the same key share one entry."""
    merge_rate: Probability = 0.0
    """The discount on older steps in a merged entry. At 0, all of its steps have equal weight."""

    @model_validator(mode="after")
    def _holds_the_neighbours(self) -> Self:
        if self.capacity < self.neighbours:
            raise SettingError("capacity", f"it must be at least neighbours, which is {self.neighbours:,}.")
        return self


class EncoderSettings(Block):
    hidden: list[Annotated[int, Field(ge=2, multiple_of=2)]] = Field(
        default_factory=lambda: [64], max_length=100
    )
    """The widths of the hidden layers, which must be even. `[]` gives a linear encoder."""


class TrainSettings(block_of(NeuralEpisodicControl)):  # type: ignore[misc]
    """The keys under `train`."""


class ExplorationSettings(block_of(Exploration)):  # type: ignore[misc]
    """The keys under `exploration`."""


class EvaluationSettings(Block):
    every: Count | None = None
    """Steps between evaluations of the greedy policy. By default `steps` / 50, within 500 to 20,000."""
    episodes: Episodes = 5
    """Episodes in each evaluation. They do not count towards `steps`, and nothing is learnt from them."""
    confirm_episodes: Episodes = 20
    """Fresh episodes that the best policy plays at the end."""


class EpisodicSettings(JobSettings):
    env: str
    """A Gymnasium ID, `module:ID` or `module:Class`, with discrete actions."""
    env_options: dict[str, Any] = Field(default_factory=dict)
    """The environment's keyword arguments."""
    max_episode_steps: Count | None = None
    """The step limit of an episode. By default the environment's own limit, or else 10,000."""
    steps: Count = 8000
    """Training steps in all, the warm-up included."""
    memory: MemorySettings = MemorySettings()
    """The settings of the differentiable neural dictionaries, one for each action."""
    encoder: EncoderSettings = EncoderSettings()
    """The network that turns an observation into a key."""
    train: TrainSettings = TrainSettings()
    """How returns are computed, and how the encoder learns."""
    exploration: ExplorationSettings = ExplorationSettings()
    """When the agent acts at random."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """How the greedy policy is tested."""

    def worker_resources(self, workers: int) -> Resources:
        resources = super().worker_resources(workers)
        return replace(resources, device="cpu") if resources.device == "auto" else resources
