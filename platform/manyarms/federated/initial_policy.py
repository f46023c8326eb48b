"""The policy that a run begins with: a new one, or one from a file."""

from typing import Any

from manyarms.core.saved import load
from manyarms.errors import SettingError
from manyarms.federated.settings import FedExSettings
from manyarms.interop.federatedscope import import_federatedscope
from manyarms_models.federated import AutoFedPolicy, FedExPolicy, PFedExPolicy
from manyarms_models.state import State

_KEY = "fedex.start_from"


def initial_policy(settings: FedExSettings, clients: int) -> State:
    """What was learnt may come from a file. The options are always the experiment's."""
    given = settings.fedex
    options: dict[str, Any] = given.model_dump(include={"gamma", "diff", "ratio", "cutoff", "first_baseline"})
    options |= {"seed": settings.seed} | (
        {"lr": given.pi_lr} if given.psn else {"sched": given.sched, "eta0": given.eta0}
    )
    new = (
        PFedExPolicy(settings.search_space, clients, **options)
        if given.psn
        else FedExPolicy(settings.search_space, **options)
    )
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
    if type(stored) is not type(new):
        raise SettingError(
            _KEY, f"it holds a {type(stored).__name__}, but psn asks for a {type(new).__name__}."
        )
    if stored.space.factors != new.space.factors:
        raise SettingError(_KEY, f"its policy has another space: {stored.space.definition}.")
    if isinstance(stored, PFedExPolicy) and stored.clients != clients:
        raise SettingError(_KEY, f"its policy has {stored.clients:,} clients, but the data has {clients:,}.")
    return stored.get_state() | {"options": new.get_state()["options"]}
