"""How each kind of bandit is asked about candidates, and taught a logged reward."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from manyarms.bandits.live import contexts
from manyarms.bandits.live.queries import LoggedReward
from manyarms.core.saved import stored_class, stored_name
from manyarms_models import checks
from manyarms_models.bandits.features import leaves, merged
from manyarms_models.bandits.items import MAX_PRODUCTS, ItemBandit, slot_probabilities
from manyarms_models.bandits.linear import ParametricBandit
from manyarms_models.bandits.named import Bandit

AnyBandit: TypeAlias = Bandit | ParametricBandit | ItemBandit


class Preferences(NamedTuple):
    """What a bandit thinks of some candidates in one context."""

    scores: np.ndarray
    probabilities: Callable[[np.ndarray], np.ndarray]
    """From the mask of those that may fill a slot, each one's probability of doing so."""


def copy_of(bandit: Any) -> AnyBandit:
    """A user's subclass is copied as its parent, which is what the store would give back."""
    if not isinstance(bandit, AnyBandit):
        raise ValueError(
            f"A LiveBandit takes a bandit, such as an ItemBandit, not a {type(bandit).__name__}."
        )
    return stored_class(stored_name(bandit), "").from_state(bandit.get_state())


def untrained(bandit: AnyBandit) -> AnyBandit:
    """A bandit with the same arms, features, options and random stream, which has learnt nothing."""
    state = bandit.get_state()
    encoding = getattr(bandit, "encoding", None)
    blank = type(bandit)(**state["arguments"] | ({"features": encoding} if encoding else {}))
    copy = type(bandit).from_state(state)
    copy.set_posterior(blank.get_posterior())
    return copy


def checked_context(bandit: AnyBandit, context: Any) -> contexts.Context:
    return contexts.checked(context, bandit) if isinstance(bandit, Bandit) else contexts.nested(context)


def in_slot(context: Any, features: Any) -> Any:
    """The context of an `ItemBandit` for a slot that may have features of its own."""
    return merged([context, {"slot": features}]) if features else context


def preferences(bandit: AnyBandit, context: Any, items: Sequence[dict[str, Any]], slot: Any) -> Preferences:
    """`slot` is its features, which only an `ItemBandit` uses."""
    if isinstance(bandit, ItemBandit):
        scores = bandit.scores(in_slot(context, slot), items)
        return Preferences(scores, lambda left: slot_probabilities(scores, left, bandit.epsilon))
    if isinstance(bandit, ParametricBandit):
        rows = np.array([_vector(bandit, context, item) for item in items])
        return Preferences(bandit.expected_rewards(rows), lambda left: bandit.probabilities(rows, left))
    arms = np.array(_arm_indices(bandit, [item["id"] for item in items]))

    def probabilities(left: np.ndarray) -> np.ndarray:
        allowed = np.zeros(len(bandit.arms), bool)
        allowed[arms[left]] = True
        return bandit.probabilities(context, allowed)[arms]

    return Preferences(bandit.expected_rewards(context)[arms], probabilities)


def slot_preferences(
    bandit: AnyBandit, context: Any, items: Sequence[dict[str, Any]], slots: Sequence[Any]
) -> list[Preferences]:
    """The `preferences` for each slot's features. Slots that are alike share theirs."""
    distinct = [features for index, features in enumerate(slots) if features not in slots[:index]]
    if len(distinct) == 1 or not isinstance(bandit, ItemBandit):
        return [preferences(bandit, context, items, slots[0])] * len(slots)
    values = sum(1 + _count_values(in_slot(context, features)) for features in distinct)
    if values * (len(items) + _count_values(list(items))) > MAX_PRODUCTS:
        raise ValueError(f"The slots' contexts times the items have over {MAX_PRODUCTS:,} values, the limit.")
    found = [preferences(bandit, context, items, features) for features in distinct]
    return [found[distinct.index(features)] for features in slots]


def teach(bandit: AnyBandit, reward: LoggedReward, *, may_not_fit: bool) -> bool:
    """Have the bandit learn a reward.

    Args:
        bandit: The learner.
        reward: What to learn.
        may_not_fit: The bandit has changed since the decision, so it may lack its arm or its features.

    Returns:
        False if it does lack them. Any other failure is raised.
    """
    context = contexts.unpacked(reward.context)
    item = json.loads(reward.item) if reward.item else {"id": reward.arm}
    try:
        if isinstance(bandit, ItemBandit):
            context = in_slot(contexts.as_fields(context), json.loads(reward.slot_features or "{}"))
            if may_not_fit:
                bandit.scores(context, [item])
        elif isinstance(bandit, ParametricBandit):
            vector = _vector(bandit, context, item)
        else:
            x = bandit.encode(context)
            known = reward.arm in bandit.arms or reward.item is None
            arm = reward.arm if known else bandit.arms[_arm_indices(bandit, [reward.arm])[0]]
            if arm not in bandit.arms:
                return False
    except ValueError:
        if may_not_fit:
            return False
        raise
    value = min(max(reward.value, -bandit.limit), bandit.limit)  # a sum, or another kind's, may be beyond it
    if isinstance(bandit, ItemBandit):
        bandit.learn(context, item, value, reward.slot)
    elif isinstance(bandit, ParametricBandit):
        bandit.learn(vector, value)
    else:
        bandit.learn(x, arm, value)
    return True


def _count_values(tree: Any) -> int:
    return sum(1 for _ in leaves(tree))


def _arm_indices(bandit: Bandit, ids: Sequence[Any]) -> list[int]:
    """Ids come over HTTP as text, so "7" also names the arm 7."""
    indices: dict[Any, int] = {str(arm): index for index, arm in enumerate(bandit.arms)}
    indices |= {arm: index for index, arm in enumerate(bandit.arms)}
    for id in ids:
        if id not in indices:
            raise ValueError(f"The item {id!r} is none of the bandit's arms. Add it, or use an ItemBandit.")
    if len({indices[id] for id in ids}) < len(ids):
        raise ValueError("Two items name the same arm.")
    return [indices[id] for id in ids]


def _vector(bandit: ParametricBandit, context: Any, item: dict[str, Any]) -> np.ndarray:
    """An item's `features`, or else the encoding of its fields and the context's."""
    if isinstance(item.get("features"), list):
        vector = np.array(item["features"], object)
    elif bandit.encoding is not None and isinstance(context, dict):
        unused = {"id"} - set(bandit.encoding.fields)
        vector = bandit.encoding.encode(context | {name: item[name] for name in item.keys() - unused})
    else:
        raise ValueError(f"The item {item['id']!r} needs `features`, a list of {bandit.features} numbers.")
    return checks.as_features("An item's features", vector, bandit.features, (1,))
