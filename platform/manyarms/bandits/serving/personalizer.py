"""The routes of Azure Personalizer's Rank and Reward protocol."""

import hashlib
import secrets
import time
from typing import Any

import pydantic_core
from fastapi import APIRouter, Request, Response

from manyarms.bandits.logs.dsjson import request_features
from manyarms.bandits.serving import schemas
from manyarms.bandits.serving.guard import LimitedRoute
from manyarms.bandits.serving.service import service_of

router = APIRouter(route_class=LimitedRoute, tags=["Rank and reward"])


@router.post("/rank", status_code=201, response_model=schemas.RankResponse)
async def rank(body: schemas.RankRequest, request: Request) -> Response:
    """Choose the action to show."""
    excluded = set(body.excluded_actions or ())
    items = [action.as_item() for action in body.actions if action.id not in excluded]
    if not items:
        raise ValueError("Every action is excluded.")
    ranking = await _rank(body, items, 1, request)
    probabilities = {ranking.items[0]: 0.0} | ranking.probabilities
    probabilities |= {action.id: 0.0 for action in body.actions if action.id not in probabilities}
    ranked = [{"id": str(id), "probability": probability} for id, probability in probabilities.items()]
    return _created({"ranking": ranked, "eventId": ranking.id, "rewardActionId": ranked[0]["id"]})


@router.post("/events/{event_id:path}/reward", status_code=204)
async def reward(event_id: str, body: schemas.RewardRequest, request: Request) -> Response:
    """Report what the action earned. One that comes too late or twice is accepted, and changes nothing."""
    return await _reward(event_id, {0: body.value}, request)


@router.post("/multislot/rank", status_code=201, response_model=schemas.MultiSlotRankResponse)
async def rank_slots(body: schemas.MultiSlotRankRequest, request: Request) -> Response:
    """Choose a different action for each slot."""
    items = [action.as_item() for action in body.actions]
    ranking = await _rank(body, items, [slot.as_slot() for slot in body.slots], request)
    filled = zip(body.slots, ranking.items, strict=False)  # a repeated eventId may come with other slots
    slots = [{"id": slot.id, "rewardActionId": str(id)} for slot, id in filled]
    return _created({"slots": slots, "eventId": ranking.id})


@router.post("/multislot/events/{event_id:path}/reward", status_code=204)
async def reward_slots(event_id: str, body: schemas.MultiSlotRewardRequest, request: Request) -> Response:
    """Report what some of the slots earned."""
    rewards = {reward.slot_id: reward.value for reward in body.reward}
    if len(rewards) < len(body.reward):
        raise ValueError("Two rewards have the same slotId.")
    return await _reward(event_id, rewards, request)


@router.post("/events/{event_id:path}/activate", status_code=204)
@router.post("/multislot/events/{event_id:path}/activate", status_code=204, name="activate_slots")
async def activate(event_id: str, request: Request) -> Response:
    """Say that a deferred ranking was shown."""
    service = service_of(request)
    async with service.turn:
        service.live.activate(event_id)
    return Response(status_code=204)


async def _rank(body: schemas.Event, items: list[dict[str, Any]], slots: Any, request: Request) -> Any:
    # Ids that rise with time keep the store's index compact.
    event_id = body.event_id or await _retry_key(request) or f"{time.time_ns():x}{secrets.token_hex(8)}"
    context = request_features(body.context_features)
    service = service_of(request)
    async with service.turn:
        return service.live.rank(
            context, items, slots=slots, event_id=event_id, defer=bool(body.defer_activation)
        )


async def _reward(event_id: str, rewards: dict[Any, float], request: Request) -> Response:
    key = await _retry_key(request)
    service = service_of(request)
    async with service.turn:
        service.live.reward(event_id, rewards, key=key)
    return Response(status_code=204)


async def _retry_key(request: Request) -> str | None:
    """The same for each attempt at one call, if the client marks them so."""
    given = request.headers.get("idempotency-key") or request.headers.get("x-ms-client-request-id")
    return given and hashlib.blake2b(f"{given}\n".encode() + await request.body(), digest_size=16).hexdigest()


def _created(content: dict[str, Any]) -> Response:
    return Response(pydantic_core.to_json(content), 201, media_type="application/json")
