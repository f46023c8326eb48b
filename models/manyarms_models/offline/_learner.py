"""Adapters that give neural learners, bandits and users' own learners one interface for training."""

import copy
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from manyarms_models.bandits.linear import DiscreteBandit, ParametricBandit
from manyarms_models.offline._neural import NeuralLearner
from manyarms_models.offline._policy import OfflinePolicy, scores_are_finite
from manyarms_models.offline._transitions import Transitions
from manyarms_models.spaces import OneHot
from manyarms_models.state import State

LinearLearner = DiscreteBandit | ParametricBandit


class Policy(Protocol):
    """Anything that chooses actions."""

    def act(self, observations: np.ndarray, /) -> Any:
        """Choose actions.

        Args:
            observations: float32, (rows, features).

        Returns:
            For each row, a number from 0 or a continuous vector.
        """


class Learner(Policy, Protocol):
    """What `offline_trainer` trains. With torch's `state_dict` and `load_state_dict`, it can be stored."""

    def update(self, batch: Transitions, /) -> Any:
        """Learn from a batch.

        Args:
            batch: Rows of the log.

        Returns:
            The loss, or losses by name.
        """


class LearnerState:
    """The `state_dict` of a user's learner, as a file holds it. A file never names code to run.

    Args:
        learner: Anything with a `state_dict`.

    Raises:
        ValueError: If the `state_dict` holds anything but tensors, arrays, numbers and text.
    """

    def __init__(self, learner: Any) -> None:
        self._state = stored(learner.state_dict())

    def get_state(self) -> State:
        """Return what is written to the file.

        Returns:
            JSON values and arrays.
        """
        return {"state_dict": self._state}

    @staticmethod
    def from_state(state: State) -> Any:
        """Rebuild the `state_dict` from what a file holds.

        Args:
            state: What `get_state` returned.

        Returns:
            The `state_dict`, with its own types.
        """
        return restored(state["state_dict"])


class LearnerAdapter:
    """Gives the training loop one interface to update, copy and store any `Learner`.

    The policy of a user's learner is a deep copy of it, so evaluating never disturbs the training.

    Args:
        learner: The learner, which is trained in place.
    """

    def __init__(self, learner: Any) -> None:
        self.learner = learner

    @property
    def storable(self) -> bool:
        """Whether the learner has `state_dict` and `load_state_dict`."""
        return hasattr(self.learner, "state_dict") and hasattr(self.learner, "load_state_dict")

    def update(self, batch: Transitions) -> dict[str, float]:
        """Update the learner once.

        Args:
            batch: Rows of the log.

        Returns:
            Its losses by name.

        Raises:
            ValueError: If it gave anything but a loss or a dict of them.
        """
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
        """Check the weights for NaN, which an update can cause even after a finite loss.

        Args:
            batch: Rows on which a subclass may test the policy's outputs.

        Returns:
            Whether any weight is NaN.
        """
        weights = self.learner.parameters() if isinstance(self.learner, torch.nn.Module) else ()
        return any(not is_lazy(weight) and weight.isnan().any() for weight in weights)

    def policy(self) -> Any:
        """Copy the policy as it stands.

        Returns:
            A policy that later updates leave unchanged.

        Raises:
            ValueError: If the learner cannot be copied.
        """
        try:
            snapshot = copy.deepcopy(self.learner)
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"the learner cannot be copied, as keeping its best policy requires: {error} "
                "Keep that object outside it, detach any tensor that it keeps, or define __deepcopy__."
            ) from error
        return snapshot.eval() if isinstance(snapshot, torch.nn.Module) else snapshot

    def artifact(self, policy: Any) -> OfflinePolicy | LearnerState:
        """Convert a policy to a form that can be saved.

        Args:
            policy: What `policy` gave.

        Returns:
            An object that `manyarms.save` takes.
        """
        return LearnerState(policy)

    def policy_from(self, state: State) -> Any:
        """Rebuild a policy.

        Args:
            state: The state of its `artifact`.

        Returns:
            The policy.
        """
        policy = self.policy()
        policy.load_state_dict(LearnerState.from_state(state))
        return policy

    def get_state(self) -> State:
        """Take a snapshot of the learner and its optimisers.

        Returns:
            JSON values and arrays.
        """
        return {name: stored(part.state_dict()) for name, part in self._parts().items()}

    def set_state(self, state: State) -> None:
        """Restore the learner and its optimisers from a snapshot.

        Args:
            state: What `get_state` gave.
        """
        for name, part in self._parts().items():
            part.load_state_dict(restored(state[name]))

    def _parts(self) -> dict[str, Any]:
        """Return the learner and the optimisers that it holds, which its own `state_dict` leaves out."""
        held = vars(self.learner) if isinstance(self.learner, torch.nn.Module) else {}
        kinds = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler
        return {"": self.learner} | {name: part for name, part in held.items() if isinstance(part, kinds)}


class _BuiltIn(LearnerAdapter):
    """Adapts a built-in learner. Its policy uses the log's action names and the env's categories."""

    def __init__(self, learner: Any, log: Transitions, categories: OneHot | None) -> None:
        super().__init__(learner)
        self._log_terms = {"action_names": log.action_names, "categories": categories}

    def has_diverged(self, batch: Transitions) -> bool:
        return not scores_are_finite(self.policy(), batch.observations)

    def policy(self) -> OfflinePolicy:
        return self.learner.policy()._replace(**self._log_terms)

    def artifact(self, policy: OfflinePolicy) -> OfflinePolicy:
        return policy

    def policy_from(self, state: State) -> OfflinePolicy:
        policy = OfflinePolicy.from_state(state)
        network = getattr(self.learner, "network", None)
        return policy.with_network(network) if network else policy


def adapted(learner: Any, log: Transitions, rows: np.ndarray, categories: OneHot | None) -> LearnerAdapter:
    """Wrap a learner for training.

    Args:
        learner: A built-in learner, or any object with `update` and `act`.
        log: The log.
        rows: The rows of the log that the learner will be trained on.
        categories: How the environment's observations were expanded into the log's.

    Returns:
        The adapter that suits it.

    Raises:
        ValueError: If the learner lacks `update` or `act`, or is a bandit that the log does not fit.
    """
    if isinstance(learner, LinearLearner):
        return _BuiltIn(_BanditLearner(learner, log, rows), log, categories)
    if getattr(type(learner), "act", None) is NeuralLearner.act:
        learner.prepare(log if len(rows) == len(log) else log[rows])
        return _BuiltIn(learner, log, categories)
    for method in ("update(batch)", "act(observations)"):
        if isinstance(learner, type) or not callable(getattr(learner, method.partition("(")[0], None)):
            raise ValueError(f"the learner, {learner!r}, must be an object with the method {method}.")
    return LearnerAdapter(learner)


def actions_of(policy: Policy, observations: np.ndarray) -> np.ndarray:
    """Ask any policy for actions, without gradients.

    Args:
        policy: The policy.
        observations: float32, (rows, features).

    Returns:
        Its answer as an array, with numbers in place of an `OfflinePolicy`'s names.
    """
    if isinstance(policy, OfflinePolicy) and policy.action_names:
        policy = policy._replace(action_names=None)
    with torch.no_grad():
        chosen = policy.act(observations)
    return chosen.numpy(force=True) if isinstance(chosen, torch.Tensor) else np.asarray(chosen)


def stored(value: Any) -> Any:
    """Copy a value as JSON values and arrays, with tags from which `restored` rebuilds its types."""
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


def require_one_step(log: Transitions) -> None:
    """Check that every episode in a log has a single step, as a bandit requires.

    Args:
        log: The log.

    Raises:
        ValueError: If a row is not terminal.
    """
    for row in np.flatnonzero(~log.terminals)[:1]:
        raise ValueError(
            f"a bandit learns from one-step logs, but transition {row} is not terminal. "
            "Make every row terminal, or use CQL."
        )


class _BanditLearner:
    """Trains a bandit on one pass over the training rows, since a row learnt twice makes it overconfident.

    An action is an index into a `DiscreteBandit`'s arms. For a `ParametricBandit`, an observation is every
    candidate's features, concatenated, and an action is the index of a candidate.
    """

    def __init__(self, bandit: LinearLearner, log: Transitions, rows: np.ndarray) -> None:
        require_one_step(log)
        if bandit.encoding is not None:
            raise ValueError(
                "the bandit was built from example contexts. Set features to an observation's length."
            )
        self._bandit = bandit
        self._rows_left = len(rows)
        if isinstance(bandit, DiscreteBandit):
            self._logged = np.bincount(log.actions[rows], minlength=len(bandit.arms)) > 0
            return
        candidates, rest = divmod(log.observations.shape[1], bandit.features)
        if rest or log.actions.max() >= candidates:
            raise ValueError(
                f"observations has {log.observations.shape[1]} values, and actions go up to "
                f"{log.actions.max()}. Each candidate needs the bandit's {bandit.features} features."
            )
        self._logged = np.ones(candidates, bool)  # candidates share their weights, so none is unknown

    def update(self, batch: Transitions) -> dict[str, float]:
        """Learn the rows that are new. The loss is the squared error of the rewards expected beforehand."""
        bandit = self._bandit
        x = batch.observations
        new = slice(self._rows_left)
        if isinstance(bandit, DiscreteBandit):
            expected = (self._weights()[batch.actions] * x).sum(axis=1)
            if self._rows_left:
                bandit.learn(x[new], [bandit.arms[arm] for arm in batch.actions[new]], batch.rewards[new])
        else:
            played = x.reshape(len(batch), -1, bandit.features)[np.arange(len(batch)), batch.actions]
            expected = played @ self._weights()[0]
            if self._rows_left:
                bandit.learn(played[new], batch.rewards[new])
        self._rows_left = max(0, self._rows_left - len(batch))
        return {"loss": float(np.square(expected - batch.rewards).mean())}

    def policy(self) -> OfflinePolicy:
        """Copy the policy that takes the arm with the highest expected reward, and never explores."""
        weights = self._weights()
        if isinstance(self._bandit, ParametricBandit):
            weights = np.kron(np.eye(len(self._logged)), weights)
        # An unseen arm predicts 0, which would beat any negative reward.
        known = self._logged | weights.any(axis=1)
        actions, features = weights.shape
        layer = [weights.copy(), np.zeros(actions)]
        return OfflinePolicy(
            [layer], np.zeros(features), np.ones(features), allowed=None if known.all() else known
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the posterior, and how much of the pass is left."""
        return {"posterior": self._bandit.regression.get_arrays(), "rows_left": self._rows_left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from what another learner's `state_dict` returned."""
        self._bandit.regression.set_arrays(state["posterior"])
        self._rows_left = state["rows_left"]

    def _weights(self) -> np.ndarray:
        return self._bandit.regression.theta.numpy(force=True).reshape(-1, self._bandit.features)
