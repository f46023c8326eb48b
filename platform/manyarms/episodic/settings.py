"""The keys of an episodic-control experiment."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from manyarms.core.settings import Block, Count, JobSettings, Resources
from manyarms.errors import SettingError
from manyarms_models.episodic import LARGEST, Index

Episodes = Annotated[int, Field(ge=1, le=100_000)]


class MemorySettings(Block):
    capacity: Count = 50_000
    key_width: Count = 16
    neighbours: int = Field(50, ge=1, le=4096)
    delta: float = Field(1e-3, ge=1 / LARGEST, le=LARGEST)
    merge: bool = True
    merge_threshold: float = Field(0.01, ge=0, le=LARGEST)
    merge_rate: float = Field(0.1, ge=0, le=1)
    index: Index = "exact"

    @model_validator(mode="after")
    def _holds_the_neighbours(self) -> Self:
        if self.capacity < self.neighbours:
            raise SettingError("capacity", f"it must be at least neighbours, which is {self.neighbours:,}.")
        return self


class EncoderSettings(Block):
    hidden: list[Annotated[int, Field(ge=2, multiple_of=2)]] = Field(
        default_factory=lambda: [64], max_length=100
    )


class TrainSettings(Block):
    gamma: float = Field(0.99, ge=0, le=1)
    horizon: Count = 100
    lr: float = Field(2.5e-4, ge=0)
    memory_lr: float = Field(0.0, ge=0)
    batch_size: int = Field(32, ge=1, le=16_384)
    every: Count = 16
    replay: Count = 100_000


class ExplorationSettings(Block):
    warmup: Count = 500
    epsilon: float = Field(0.02, ge=0, le=1)
    decay_steps: int = Field(3000, ge=0)


class EvaluationSettings(Block):
    every: Count | None = None
    episodes: Episodes = 5
    confirm_episodes: Episodes = 20


class EpisodicSettings(JobSettings):
    env: str
    env_options: dict[str, Any] = Field(default_factory=dict)
    max_episode_steps: Count | None = None
    steps: Count = 8000
    memory: MemorySettings = MemorySettings()
    encoder: EncoderSettings = EncoderSettings()
    train: TrainSettings = TrainSettings()
    exploration: ExplorationSettings = ExplorationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()

    def worker_resources(self, workers: int) -> Resources:
        resources = super().worker_resources(workers)
        return replace(resources, device="cpu") if resources.device == "auto" else resources
