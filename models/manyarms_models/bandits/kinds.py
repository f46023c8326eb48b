"""The registry of bandit kinds. Importing it loads none of them."""

import functools
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

KINDS: dict[str, str] = {
    "auto": "manyarms_models.bandits.auto:AutoBandit",
    "ucb": "manyarms_models.bandits.linear:DiscreteBandit",
    "thompson": "manyarms_models.bandits.linear:DiscreteBandit",
    "greedy": "manyarms_models.bandits.linear:DiscreteBandit",
    "random": "manyarms_models.bandits.linear:DiscreteBandit",
    "episodic": "manyarms_models.bandits.knn:EpisodicBandit",
}
"""Each kind's class, which is imported on first use. Files name the class, so its name never changes."""


def bandit_class(kind: str) -> Any:
    """The class of one of `KINDS`."""
    return pkgutil.resolve_name(KINDS[kind])


def default_options(kind: str) -> dict[str, Any]:
    """The options that a kind takes, with their defaults."""
    defaults = keywords(bandit_class(kind))
    return {name: default for name, default in defaults.items() if name not in ("kind", "seed", "device")}


def make_bandit(
    kind: str, arms: Any, features: Any, options: Mapping[str, Any], *, seed: int, device: str = "cpu"
) -> Any:
    """A new bandit of one of `KINDS`."""
    cls = bandit_class(kind)
    offered = {"kind": kind, "seed": seed, "device": device}
    return cls(arms, features, **options, **{name: offered[name] for name in offered.keys() & keywords(cls)})


def class_paths() -> dict[str, str]:
    """`module:Class` of every kind, by the name under which files store it."""
    return {path.rpartition(":")[2]: path for path in KINDS.values()}


@functools.cache
def keywords(cls: type) -> dict[str, Any]:
    """The keyword-only arguments of a constructor, with their defaults."""
    parameters = inspect.signature(cls).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
