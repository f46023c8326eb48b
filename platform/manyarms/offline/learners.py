"""Building the learner that an experiment names."""

from collections.abc import Callable
from typing import Any, cast

from manyarms.core.imports import Reference
from manyarms.errors import SettingError, as_setting_error
from manyarms.offline.plan import Plan
from manyarms.offline.settings import OfflineSettings
from manyarms_models.bandits.linear import DiscreteBandit, Kind, check_size
from manyarms_models.offline import (
    IQL,
    BehaviourCloning,
    DiscreteBCQ,
    DiscreteCQL,
    LearnerAdapter,
    LinearLearner,
    checked_widths,
    require_one_step,
)
from manyarms_models.seeding import seeded_globals
from manyarms_models.spaces import Bounds

_NEURAL: dict[Any, Any] = {"bc": BehaviourCloning, "cql": DiscreteCQL, "bcq": DiscreteBCQ, "iql": IQL}


def own_code(settings: OfflineSettings) -> Reference | None:
    """The user's learner, or else their network."""
    algorithm = settings.algorithm
    key = "network" if algorithm.factory is None else "factory"
    text = None if algorithm.is_bandit else getattr(algorithm, key)
    return None if text is None else Reference(f"algorithm.{key}", text, settings.folder)


def network_of(settings: OfflineSettings) -> Callable[[int, int], Any] | None:
    """The user's network, as the learners take it."""
    if (reference := own_code(settings)) is None:
        return None
    options = settings.algorithm.options
    return lambda inputs, outputs: reference.call(
        options, "algorithm.options", inputs=inputs, outputs=outputs
    )


def check_learner(settings: OfflineSettings, plan: Plan) -> None:
    """Raise what `build_learner` would. Ours are not built for this, since that would claim the GPU."""
    algorithm = settings.algorithm
    actions = len(plan.actions.low) if isinstance(plan.actions, Bounds) else plan.actions
    features = plan.log.observations.shape[1]
    if own_code(settings):
        build_learner(settings.model_copy(update={"device": "cpu"}), plan)
    elif algorithm.is_bandit:
        with as_setting_error("algorithm.kind"):
            require_one_step(plan.log)
            check_size(actions, features)
    else:
        with as_setting_error("algorithm.hidden"):
            checked_widths(features, algorithm.hidden, actions)


def build_learner(settings: OfflineSettings, plan: Plan) -> Any:
    """It sees no held-out episode, not even to standardise by."""
    log = plan.training_log()
    actions = plan.actions
    algorithm = settings.algorithm
    features = log.observations.shape[1]
    seed = settings.seed
    device = settings.device_here()
    if algorithm.factory is not None and (factory := own_code(settings)):
        with seeded_globals(seed, device):
            offered = {"actions": actions, "features": features, "transitions": log, "seed": seed}
            return _checked(factory.call(algorithm.options, "algorithm.options", **offered, device=device))
    arguments: dict[str, Any] = algorithm.arguments() | {"seed": seed, "device": device}
    with as_setting_error("algorithm.network" if algorithm.network else "algorithm"):
        if algorithm.is_bandit:
            count = cast(int, actions)
            arms = log.action_names if log.action_names and len(log.action_names) == count else count
            return DiscreteBandit(arms, features, kind=cast(Kind, algorithm.kind), **arguments)
        examples = log.observations if algorithm.standardize else features
        return _NEURAL[algorithm.kind](actions, examples, network=network_of(settings), **arguments)


def _checked(learner: Any) -> Any:
    if isinstance(learner, LinearLearner):
        return learner
    with as_setting_error("algorithm.factory"):
        adapter = LearnerAdapter.of(learner)
        if not adapter.storable:
            raise SettingError(
                "algorithm.factory",
                "the learner needs state_dict() and load_state_dict(state), so that it can be stored.",
            )
        adapter.get_state()
        adapter.policy()
    return learner
