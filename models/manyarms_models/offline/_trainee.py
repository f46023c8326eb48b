"""What the loop asks of a learner, and how it copies and stores any that answers."""

import copy
from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from manyarms_models.offline._bandits import BanditLearner
from manyarms_models.offline._neural import NeuralLearner
from manyarms_models.offline._policy import OfflinePolicy, scores_are_finite
from manyarms_models.offline._transitions import Transitions
from manyarms_models.state import State


class Policy(Protocol):
    def act(self, observations: np.ndarray, /) -> Any:
        """Observations (rows, features) → an action for each."""


class Learner(Policy, Protocol):
    """With torch's `state_dict` and `load_state_dict` too, it can be stored and its run resumed."""

    def update(self, batch: Transitions, /) -> Any:
        """Learn from a batch, and give the loss, or losses by name."""


class LearnerState:
    """The `state_dict` of a user's learner, as a file holds it. A file never names code to run."""

    def __init__(self, learner: Any) -> None:
        self._state = stored(learner.state_dict())

    def get_state(self) -> State:
        return {"state_dict": self._state}

    @staticmethod
    def from_state(state: State) -> Any:
        return restored(state["state_dict"])


class Trainee:
    """A learner of the user's. A policy is a deep copy of it, so evaluating never disturbs the training."""

    def __init__(self, learner: Any) -> None:
        self.learner = learner

    @classmethod
    def of(cls, learner: Any) -> "Self | _BuiltIn":
        for method in ("update(batch)", "act(observations)"):
            if isinstance(learner, type) or not callable(getattr(learner, method.partition("(")[0], None)):
                raise ValueError(f"the learner, {learner!r}, must be an object with the method {method}.")
        built_in = getattr(type(learner), "act", None) in (NeuralLearner.act, BanditLearner.act)
        return _BuiltIn(learner) if built_in else cls(learner)

    @property
    def storable(self) -> bool:
        return hasattr(self.learner, "state_dict") and hasattr(self.learner, "load_state_dict")

    def update(self, batch: Transitions) -> dict[str, float]:
        answer = self.learner.update(batch)
        losses = answer if isinstance(answer, Mapping) else {"loss": answer}
        try:
            return {
                str(name): float(loss.item() if isinstance(loss, torch.Tensor) else loss)
                for name, loss in losses.items()
            }
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"update gave {answer!r}. It must give a loss, or a dict of losses.") from None

    def has_diverged(self, batch: Transitions) -> bool:
        """An update may ruin the weights, though the loss that it gave, from before its step, was finite."""
        weights = self.learner.parameters() if isinstance(self.learner, torch.nn.Module) else ()
        return any(not is_lazy(weight) and weight.isnan().any() for weight in weights)

    def policy(self) -> Any:
        try:
            twin = copy.deepcopy(self.learner)
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"the learner cannot be copied, as keeping its best policy requires: {error} "
                "Keep that object outside it, detach any tensor that it keeps, or define __deepcopy__."
            ) from error
        return twin.eval() if isinstance(twin, torch.nn.Module) else twin

    def product(self, policy: Any) -> OfflinePolicy | LearnerState:
        """A policy in the form that `manyarms.save` takes."""
        return LearnerState(policy)

    def policy_from(self, state: State) -> Any:
        """The policy whose product had this state."""
        policy = self.policy()
        policy.load_state_dict(LearnerState.from_state(state))
        return policy

    def get_state(self) -> State:
        return {name: stored(part.state_dict()) for name, part in self._parts().items()}

    def set_state(self, state: State) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(restored(state[name]))

    def _parts(self) -> dict[str, Any]:
        """A module's own `state_dict` leaves out the optimisers that it holds, and resuming needs them."""
        held = vars(self.learner) if isinstance(self.learner, torch.nn.Module) else {}
        kinds = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler
        return {"": self.learner} | {name: part for name, part in held.items() if isinstance(part, kinds)}


class _BuiltIn(Trainee):
    def has_diverged(self, batch: Transitions) -> bool:
        return not scores_are_finite(self.policy(), batch.observations)

    def policy(self) -> OfflinePolicy:
        return self.learner.policy()

    def product(self, policy: OfflinePolicy) -> OfflinePolicy:
        return policy

    def policy_from(self, state: State) -> OfflinePolicy:
        return OfflinePolicy.from_state(state)


def actions_of(policy: Policy, observations: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        chosen = policy.act(observations)
    return chosen.numpy(force=True) if isinstance(chosen, torch.Tensor) else np.asarray(chosen)


def stored(value: Any) -> Any:
    """A copy as JSON values and arrays. Each container is tagged, so that `restored` gives its type back."""
    if isinstance(value, torch.Tensor):
        exact = value.float() if value.dtype == torch.bfloat16 else value  # numpy lacks that type
        return {"tensor": exact.numpy(force=True).copy(), "bfloat16": exact is not value}
    if isinstance(value, Mapping):
        return {"dict": [[stored(key), stored(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [stored(item) for item in value]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.copy()
    if value is None or isinstance(value, str | int | float | np.number | np.bool_):
        return value
    raise ValueError(
        f"state_dict holds a {type(value).__name__}. Nothing is pickled, so it may hold only tensors, "
        "arrays of numbers, numbers and text, in dicts, lists and tuples."
    )


def restored(value: Any) -> Any:
    match value:
        case {"tensor": array, "bfloat16": halved}:
            return torch.tensor(array, dtype=torch.bfloat16 if halved else None)
        case {"dict": pairs}:
            return {restored(key): restored(item) for key, item in pairs}
        case {"list": items}:
            return [restored(item) for item in items]
        case {"tuple": items}:
            return tuple(map(restored, items))
    return value.copy() if isinstance(value, np.ndarray) else value
