"""Taking a bandit out of an RLlib checkpoint."""

import pickle
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.policy.policy import Policy

from manyarms_models.bandits.arms import Arm, combination_names
from manyarms_models.bandits.linear import DiscreteBandit, ParametricBandit
from manyarms_models.rllib._scoring import LinearScoring

_MODULE = "learner_group/learner/rl_module/default_policy"
_POLICY = "policies/default_policy/policy_state.pkl"


def load_bandit(
    checkpoint: Any, *, arms: Iterable[Arm] | None = None, epsilon: float = 0.0, seed: int | None = None
) -> DiscreteBandit | ParametricBandit:
    """Read a checkpoint of `LinUCB`, `LinTS` or `LinearBandit`, of either API stack. It does not start Ray.

    RLlib's checkpoints are pickles, so read only those that you trust.

    Args:
        checkpoint: Its folder, or what `Algorithm.save` gave, or a Tune result or its `checkpoint`.
        arms: Names for the arms. By default they are numbered, and combinations are named like `"1,2"`.
        epsilon: The bandit's exploration floor.
        seed: Seeds its choices.

    Returns:
        A bandit on the CPU, with the algorithm's posterior, kind, α and ridge. For an observation with
        candidates, it takes `BanditShape.of(observation_space, action_space).features_of(observation)`,
        and its `rank` gives a slate.

    Raises:
        ValueError: If it is no such checkpoint, or `arms` does not fit it.
    """
    checkpoint = getattr(checkpoint, "checkpoint", checkpoint)
    if hasattr(checkpoint, "as_directory"):
        with checkpoint.as_directory() as folder:
            model = _read_model(Path(folder))
    elif isinstance(checkpoint, str | PathLike):
        model = _read_model(Path(checkpoint))
    else:
        raise ValueError(f"The checkpoint is {checkpoint!r}; give its folder.")
    shape = model.shape
    options: dict[str, Any] = {
        "kind": "thompson" if model.samples_theta else "ucb" if model.uses_ucb else "greedy",
        "alpha": model.regression.alpha,
        "ridge": model.regression.lambda_,
        "epsilon": epsilon,
        "seed": seed,
    }
    bandit: DiscreteBandit | ParametricBandit
    if shape.parametric:
        if arms is not None:
            raise ValueError("The checkpoint ranks candidates, which have no names. Leave out arms.")
        bandit = ParametricBandit(shape.features, **options)
    else:
        unnamed = combination_names(map(range, shape.action_sizes)) if shape.action_sizes else shape.arms
        bandit = DiscreteBandit(unnamed if arms is None else arms, shape.features, **options)
        if len(bandit.arms) != shape.arms:
            raise ValueError(f"The checkpoint has {shape.arms} arms, but arms names {len(bandit.arms)}.")
    bandit.set_posterior(model.regression.get_arrays())
    return bandit


def _read_model(folder: Path) -> LinearScoring:
    model = None
    if (folder / _MODULE).is_dir():
        model = RLModule.from_checkpoint((folder / _MODULE).resolve())
    elif (folder / _POLICY).is_file():
        state = pickle.loads((folder / _POLICY).read_bytes())
        state["policy_spec"]["config"]["num_gpus"] = 0
        model = Policy.from_state(state).model
    if not isinstance(model, LinearScoring):
        raise ValueError(f"{folder} holds no checkpoint of LinUCB, LinTS or LinearBandit.")
    return model
