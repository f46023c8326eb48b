"""The bodies of Azure Personalizer's Rank and Reward protocol, and their meaning as contexts and items."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from manyarms.bandits.live.ids import MAX_ID_LENGTH
from manyarms.bandits.logs.dsjson import request_features
from manyarms_models.bandits.features import as_item
from manyarms_models.bandits.items import MAX_SLOTS

MAX_ACTIONS = 1000

Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
Features = list[dict[str, Any]]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]


class Body(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True)


class Action(Body):
    id: Id
    features: Features

    def as_item(self) -> dict[str, Any]:
        return as_item(self.id, request_features(self.features))


class Event(Body):
    actions: list[Action] = Field(
        min_length=1, max_length=MAX_ACTIONS, description="The first is the baseline."
    )
    context_features: Features | None = None
    event_id: str | None = Field(
        None, max_length=MAX_ID_LENGTH, description="A repeat gets the stored answer."
    )
    defer_activation: bool | None = None


class RankRequest(Event):
    excluded_actions: list[str] | None = None


class SlotRequest(Body):
    id: Id
    baseline_action: Id
    features: Features | None = None
    excluded_actions: list[str] | None = None

    def as_slot(self) -> dict[str, Any]:
        excluded = self.excluded_actions
        features = request_features(self.features)
        return {"id": self.id, "features": features, "excluded": excluded, "baseline": self.baseline_action}


class MultiSlotRankRequest(Event):
    slots: list[SlotRequest] = Field(min_length=1, max_length=MAX_SLOTS)


class RewardRequest(Body):
    value: Number


class SlotReward(RewardRequest):
    slot_id: Id


class MultiSlotRewardRequest(Body):
    reward: list[SlotReward] = Field(min_length=1, max_length=MAX_SLOTS)


class EraseRequest(Body):
    field: str = Field(description="A dotted path in contexts or items, such as user.id.")
    value: str | int | Number
    refit: bool = Field(False, description="Also teach the bandit afresh from what is left.")


class RankedAction(Body):
    id: str
    probability: float


class RankResponse(Body):
    ranking: list[RankedAction] = Field(description="The action to show, and then the others, best first.")
    event_id: str
    reward_action_id: str


class SlotResponse(Body):
    id: str
    reward_action_id: str


class MultiSlotRankResponse(Body):
    slots: list[SlotResponse]
    event_id: str


class Problem(Body):
    code: str
    message: str


class ErrorResponse(Body):
    error: Problem
