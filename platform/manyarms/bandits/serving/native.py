"""The service's own routes, which mirror the calls of `LiveBandit`."""

import hashlib
from typing import Annotated, Any

from pydantic import ConfigDict, Field, StrictInt

from manyarms.bandits.live.calls import Activate, Decide, Rank, Reward
from manyarms.bandits.live.status import Status
from manyarms.bandits.serving.routing import Body, Id, Many, Number, Request, Routes

routes = Routes()

_SOME = Field(min_length=1)


class Strict(Body):
    model_config = ConfigDict(extra="forbid")


class Event(Strict):
    event_id: Id | None = Field(None, description="Your own id for it. A repeat gets the stored answer.")
    unit: Id | StrictInt | None = Field(None, description="The user. By default a field such as `user_id`.")
    defer: bool = Field(False, description="Learn nothing from it unless it is activated.")


class RankBody(Event):
    context: Any = Field(None, description="What is known before the decision, as an object.")
    items: Annotated[Many[Any], _SOME] = Field(
        description="Objects with a unique `id`. Their order is the baseline."
    )
    slots: StrictInt | Many[Any] = Field(
        1, description="How many, or an object for each with any of `id`, `features`, `excluded`, `baseline`."
    )


class DecideBody(Event):
    context: Any = Field({}, description="An object, or a list of numbers for a bandit that takes vectors.")
    allowed: Annotated[list[Id | StrictInt], Field(min_length=1, fail_fast=True)] | None = None


class ActivateBody(Strict):
    id: Id | StrictInt


class RewardBody(ActivateBody):
    value: Number
    slot: Id | StrictInt = 0
    cost: Number | None = None
    key: Id | None = Field(None, description="Makes a summed reward safe to send again.")


class RankReply(Body):
    id: str | int
    items: list[str | int]
    propensities: list[float]


class DecideReply(Body):
    id: str | int
    arm: str | int
    propensity: float


class Counted(Body):
    counted: bool


@routes.add("POST /v1/bandits/{name}/rank", RankReply)
async def v1_rank(request: Request, body: RankBody, name: str) -> Any:
    """Choose an item for each slot."""
    event_id = body.event_id or retry_key(request)
    bandit = await request.service.bandit(name)
    ranking = await bandit.submit(Rank(body.context, body.items, body.slots, event_id, body.unit, body.defer))
    return {"id": ranking.id, "items": ranking.items, "propensities": ranking.propensities}


@routes.add("POST /v1/bandits/{name}/reward", Counted)
async def v1_reward(request: Request, body: RewardBody, name: str) -> Any:
    """Report a decision's reward. A repeated reward does not count, nor does one after the window."""
    costs = {} if body.cost is None else {body.slot: body.cost}
    bandit = await request.service.bandit(name)
    call = Reward(body.id, {body.slot: body.value}, costs, body.key or retry_key(request))
    return {"counted": await bandit.submit(call)}


@routes.add("POST /v1/bandits/{name}/decide", DecideReply)
async def v1_decide(request: Request, body: DecideBody, name: str) -> Any:
    """Choose one of the bandit's arms."""
    event_id = body.event_id or retry_key(request)
    bandit = await request.service.bandit(name)
    decision = await bandit.submit(Decide(body.context, body.allowed, event_id, body.unit, body.defer))
    return decision._asdict()


@routes.add("POST /v1/bandits/{name}/activate", Counted)
async def v1_activate(request: Request, body: ActivateBody, name: str) -> Any:
    """Report that a deferred decision was shown. It does not count once its window has ended."""
    bandit = await request.service.bandit(name)
    return {"counted": await bandit.submit(Activate(body.id))}


@routes.add("GET /v1/bandits/{name}/status", Status)
async def v1_status(request: Request, name: str) -> Status:
    """Give the counts of decisions and rewards, the lift, the winning arm and the spending."""
    bandit = await request.service.bandit(name)
    return await bandit.read_status()


def retry_key(request: Request) -> str | None:
    """Derive an idempotency key from the request's retry header and body, or `None` without such a header."""
    if given := request.headers.get(b"idempotency-key") or request.headers.get(b"x-ms-client-request-id"):
        return hashlib.blake2b(given + b"\n" + request.content, digest_size=16).hexdigest()
    return None
