"""The routes of Azure Personalizer's Rank and Reward protocol. They serve the bandit `default`."""

import functools
import secrets
import time
from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from manyarms.bandits.live.calls import MAX_ID_LENGTH, Activate, Rank, Reward
from manyarms.bandits.logs.dsjson import request_features
from manyarms.bandits.serving.native import retry_key
from manyarms.bandits.serving.routing import Body, Id, Many, Number, Request, Routes
from manyarms_models.bandits.features import as_item
from manyarms_models.bandits.items import Ranking

routes = Routes()

Features = Many[dict[str, Any]]
Ids = Annotated[list[str], Field(fail_fast=True)]
_SOME = Field(min_length=1)


class Camel(Body):
    """An object whose keys are in camel case. .NET writes them in other cases, which mean the same."""

    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True)

    @classmethod
    def read_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        known = _keys_by_lower_case(cls)
        renamed = {known.get(key.lower(), key): value for key, value in given.items()}
        if len(renamed) < len(given):
            raise ValueError("it has one key twice, in different letter cases")
        return renamed


@functools.cache
def _keys_by_lower_case(model: type[Camel]) -> dict[str, str]:
    return {to_camel(name).lower(): to_camel(name) for name in model.model_fields}


class Action(TypedDict):  # a request has many, and a dict is much cheaper than a model
    id: Annotated[Id, Field(validation_alias=AliasChoices("id", "Id", "ID", "iD"))]
    features: Annotated[Features, Field(validation_alias=AliasChoices("features", "Features", "FEATURES"))]


class RankRequest(Camel):
    actions: Annotated[Many[Action], _SOME] = Field(description="The first is the baseline.")
    context_features: Features | None = None
    excluded_actions: Ids | None = None
    event_id: str | None = Field(
        None, max_length=MAX_ID_LENGTH, description="A repeat gets the stored answer."
    )
    defer_activation: bool | None = None


class SlotRequest(Camel):
    id: Id
    baseline_action: Id
    features: Features | None = None
    excluded_actions: Ids | None = None


class MultiSlotRankRequest(RankRequest):
    slots: Annotated[Many[SlotRequest], _SOME]


class RewardRequest(Camel):
    value: Number


class SlotReward(RewardRequest):
    slot_id: Id


class MultiSlotRewardRequest(Camel):
    reward: Annotated[Many[SlotReward], _SOME]


class RankedAction(Camel):
    id: str
    probability: float


class RankResponse(Camel):
    ranking: list[RankedAction] = Field(description="The action to show, and then the others, best first.")
    event_id: str
    reward_action_id: str


class SlotResponse(Camel):
    id: str
    reward_action_id: str


class MultiSlotRankResponse(Camel):
    slots: list[SlotResponse]
    event_id: str


@routes.add("POST /rank", RankResponse, 201)
async def rank(request: Request, body: RankRequest) -> Any:
    """Choose the action to show."""
    ranking = await _rank(request, body, 1)
    probabilities = {ranking.items[0]: 0.0} | ranking.probabilities
    if body.excluded_actions:
        probabilities |= {action["id"]: 0.0 for action in body.actions if action["id"] not in probabilities}
    ranked = [{"id": str(id), "probability": probability} for id, probability in probabilities.items()]
    return {"ranking": ranked, "eventId": ranking.id, "rewardActionId": ranked[0]["id"]}


@routes.add("POST /events/{event_id}/reward", status=204)
async def reward(request: Request, body: RewardRequest, event_id: str) -> None:
    """Report what the action earned. A repeat is accepted, and changes nothing."""
    bandit = await request.service.bandit()
    await bandit.submit(Reward(event_id, {0: body.value}, {}, retry_key(request)))


@routes.add("POST /multislot/rank", MultiSlotRankResponse, 201)
async def rank_slots(request: Request, body: MultiSlotRankRequest) -> Any:
    """Choose a different action for each slot."""
    excluded = set(body.excluded_actions or ())
    slots = [
        {
            "id": slot.id,
            "features": request_features(slot.features),
            "excluded": slot.excluded_actions,
            "baseline": None if slot.baseline_action in excluded else slot.baseline_action,
        }
        for slot in body.slots
    ]
    ranking = await _rank(request, body, slots)
    filled = [
        {"id": slot.id, "rewardActionId": str(id)}
        for slot, id in zip(body.slots, ranking.items, strict=False)
    ]
    return {"slots": filled, "eventId": ranking.id}


@routes.add("POST /multislot/events/{event_id}/reward", status=204)
async def reward_slots(request: Request, body: MultiSlotRewardRequest, event_id: str) -> None:
    """Report what some of the slots earned."""
    rewards = {reward.slot_id: reward.value for reward in body.reward}
    if len(rewards) < len(body.reward):
        raise ValueError("Two rewards have the same slotId.")
    bandit = await request.service.bandit()
    await bandit.submit(Reward(event_id, rewards, {}, retry_key(request)))


@routes.add("POST /events/{event_id}/activate", status=204)
@routes.add("POST /multislot/events/{event_id}/activate", status=204)
async def activate(request: Request, event_id: str) -> None:
    """Report that a deferred ranking was shown."""
    bandit = await request.service.bandit()
    await bandit.submit(Activate(event_id))


async def _rank(request: Request, body: RankRequest, slots: Any) -> Ranking:
    excluded = set(body.excluded_actions or ())
    offered = [action for action in body.actions if action["id"] not in excluded]
    if not offered:
        raise ValueError("Every action is excluded.")
    items = [as_item(action["id"], request_features(action["features"])) for action in offered]
    # Ids that rise with time keep the store's index compact.
    event_id = body.event_id or retry_key(request) or f"{time.time_ns():x}{secrets.token_hex(8)}"
    context = request_features(body.context_features)
    bandit = await request.service.bandit()
    return await bandit.submit(Rank(context, items, slots, event_id, None, bool(body.defer_activation)))
