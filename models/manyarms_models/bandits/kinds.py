"""The registry of bandit kinds. Importing it loads none of them."""

import functools
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from manyarms_models.settings import settings_of

KINDS: dict[str, str] = {
    "auto": "manyarms_models.bandits.auto:AutoBandit",
    "ucb": "manyarms_models.bandits.linear:DiscreteBandit",
    "thompson": "manyarms_models.bandits.linear:DiscreteBandit",
    "greedy": "manyarms_models.bandits.linear:DiscreteBandit",
    "random": "manyarms_models.bandits.linear:DiscreteBandit",
    "episodic": "manyarms_models.bandits.knn:EpisodicBandit",
}
"""The class of each kind that has named arms. Saved files refer to a class by name, so never rename one."""

_ITEMS = "manyarms_models.bandits.items:ItemBandit"
_PARAMETRIC = "manyarms_models.bandits.linear:ParametricBandit"


def bandit_class(kind: str) -> Any:
    """Return the class of one of `KINDS`, or of `items`."""
    return pkgutil.resolve_name(_ITEMS if kind == "items" else KINDS[kind])


def default_options(kind: str) -> dict[str, Any]:
    """Return the options that a kind takes, with their defaults."""
    return {name: each.default for name, each in settings_of(bandit_class(kind)).items() if name != "kind"}


def make_bandit(
    kind: str, arms: Any, features: Any, options: Mapping[str, Any], *, seed: int, device: str = "cpu"
) -> Any:
    """Build a bandit.

    Args:
        kind: One of `KINDS`, or `items`, which needs neither arms nor features.
        arms: Their names or their number. `None` means that each decision brings candidates with vectors.
        features: The length of a vector, example contexts, or an `Encoding`.
        options: The kind's settings.
        seed: Seeds its choices.
        device: Where it computes, if the kind can choose.

    Raises:
        ValueError: If an option is out of range, or the kind cannot rank candidates.
    """
    cls = bandit_class(kind)
    if arms is None and kind != "items":
        if kind != "auto" and "kind" not in keywords(cls):
            raise ValueError(f"{kind} needs fixed arms, and these are candidates. Leave the kind out.")
        cls = pkgutil.resolve_name(_PARAMETRIC)
        kind = "ucb" if kind == "auto" else kind
    offered = {"arms": arms, "features": features, "kind": kind, "seed": seed, "device": device}
    if kind == "items" and hasattr(features, "texts"):
        options = {"categorical": list(features.texts), **options}
    return cls(
        **options, **{name: offered[name] for name in offered.keys() & inspect.signature(cls).parameters}
    )


def class_paths() -> dict[str, str]:
    """Return `module:Class` of every kind, by the name under which files store it."""
    return {path.rpartition(":")[2]: path for path in KINDS.values()}


@functools.cache
def keywords(cls: type) -> dict[str, Any]:
    """Return the keyword-only arguments of a constructor, with their defaults."""
    parameters = inspect.signature(cls).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
