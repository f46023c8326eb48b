"""The FedEx policy of a run: its initial state, and the actor that holds it."""

from typing import Any

import numpy as np

from manyarms.core.job import Metrics
from manyarms.core.saved import load
from manyarms.distributed.actors import ActorPool
from manyarms.errors import SettingError
from manyarms.federated.settings import FedExSettings
from manyarms.interop.federatedscope import import_federatedscope
from manyarms_models.federated import AutoFedPolicy, FedExPolicy, PFedExPolicy, restore_policy
from manyarms_models.federated.aggregation import Reports
from manyarms_models.federated.fedex import ArmSampler
from manyarms_models.federated.pfedex import state_after_update
from manyarms_models.settings import settings_of
from manyarms_models.state import State

_KEY = "fedex.start_from"


def initial_policy(settings: FedExSettings, clients: int) -> State:
    """Return the state of a new policy, or of the one in `fedex.start_from`.

    The policy's options always come from the experiment, never from the file.
    """
    given = settings.fedex
    kind: Any = PFedExPolicy if given.psn else FedExPolicy
    options = {name: getattr(given, "pi_lr" if name == "lr" else name) for name in settings_of(kind)}
    options["seed"] = settings.seed
    new = kind(settings.search_space, *[clients] * given.psn, **options)
    if (path := given.start_from) is None:
        return new.get_state()
    if path.suffix == ".safetensors":
        stored = load(path)
        stored = stored.fedex or stored if isinstance(stored, AutoFedPolicy) else stored
    elif (path.suffix == ".pt") != given.psn:
        raise SettingError(
            _KEY, "a *_pfedex.pt file goes with psn: true, and a *_fedex.yaml file with psn: false."
        )
    else:
        stored = import_federatedscope(path, settings.search_space, **options)
    if type(stored) is not kind:
        raise SettingError(
            _KEY, f"the file holds a {type(stored).__name__}, but psn asks for a {kind.__name__}."
        )
    if stored.space.factors != new.space.factors:
        raise SettingError(_KEY, f"the saved policy was trained on another space: {stored.space.definition}.")
    if isinstance(stored, PFedExPolicy) and stored.clients != clients:
        raise SettingError(
            _KEY, f"the saved policy has {stored.clients:,} clients, but the data has {clients:,}."
        )
    return stored.get_state() | {"arguments": new.arguments()}


class PolicyActor:
    """The server's handle on the policy, which lives in this process unless `remote`.

    Attributes:
        state: The policy's state after its latest update. A lost actor is rebuilt from this state.
        current: A local copy of the policy, from which the server samples without calling the actor.
    """

    def __init__(self, state: State, *, remote: bool) -> None:
        self.state = state
        self.current = restore_policy(state)
        # The actor needs almost no CPU, and imports no module that needs torch.
        options = {"num_cpus": 0} if remote else None
        self._actor = ActorPool(lambda _: restore_policy(state), 1, options, "FedExPolicy")

    def learn(self, clients: np.ndarray, arms: np.ndarray, reports: Reports) -> Metrics:
        """Update the policy, and return its entropy and probabilities."""
        (self.state,) = self._actor.broadcast(state_after_update, clients, arms, reports)
        policy = self.current
        policy.set_state(self.state)
        probabilities = {
            factor.name: dict(zip(factor.labels, theta.tolist(), strict=True))
            for factor, theta in zip(policy.space.factors, policy.mean_theta, strict=True)
        }
        return {"entropy": policy.entropy, "mle": policy.mle, "probabilities": probabilities}

    def likeliest(self, seen: np.ndarray, unseen: int) -> np.ndarray:
        """Return each seen client's likeliest arms, then the overall likeliest for each unseen client."""
        overall = np.tile([theta.argmax() for theta in self.current.mean_theta], (unseen, 1))
        return np.concatenate([ArmSampler.of(self.current, seen).likeliest(), overall])

    def close(self) -> None:
        self._actor.close()
