"""Building the learner that an experiment names."""

from typing import Any, cast

from manyarms.errors import SettingError, as_setting_error
from manyarms.experiment.imports import Reference
from manyarms.jobs.offline.plan import Plan
from manyarms.jobs.offline.settings import OfflineSettings
from manyarms_models.linear import DiscreteBandit, Kind, check_size
from manyarms_models.offline import (
    Bandit,
    BehaviourCloning,
    DiscreteBCQ,
    DiscreteCQL,
    Trainee,
    checked_widths,
    require_one_step,
)
from manyarms_models.seeding import seeded_globals

_NEURAL: dict[Any, Any] = {"bc": BehaviourCloning, "cql": DiscreteCQL, "bcq": DiscreteBCQ}


def factory_of(settings: OfflineSettings) -> Reference | None:
    text = settings.algorithm.factory
    return None if text is None else Reference("algorithm.factory", text, settings.folder)


def check_learner(settings: OfflineSettings, plan: Plan) -> None:
    """Raise what `build_learner` would. Ours are not built for this, since that would claim the GPU."""
    algorithm = settings.algorithm
    actions = plan.actions
    features = plan.log.observations.shape[1]
    if algorithm.factory is not None:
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
    if (factory := factory_of(settings)) is not None:
        with seeded_globals(seed, device):
            offered = {"actions": actions, "features": features, "transitions": log, "seed": seed}
            return _checked(factory.call(algorithm.options, "algorithm.options", **offered, device=device))
    arguments: dict[str, Any] = algorithm.arguments() | {"seed": seed, "device": device}
    with as_setting_error("algorithm"):
        if algorithm.is_bandit:
            return DiscreteBandit(actions, features, kind=cast(Kind, algorithm.kind), **arguments)
        return _NEURAL[algorithm.kind](
            actions, log.observations if algorithm.standardize else features, **arguments
        )


def _checked(learner: Any) -> Any:
    if isinstance(learner, Bandit):
        return learner
    with as_setting_error("algorithm.factory"):
        trainee = Trainee.of(learner)
        if not trainee.storable:
            raise SettingError(
                "algorithm.factory",
                "the learner needs state_dict() and load_state_dict(state), so that it can be stored.",
            )
        trainee.get_state()
        trainee.policy()
    return learner
