"""The common output of all log readers: arrays by role, not yet loaded or checked."""

import functools
import pickle
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from manyarms.errors import InputError, did_you_mean
from manyarms_models.offline import ActionName
from manyarms_models.spaces import ActionSpace, Bounds, OneHot

Role = Literal[
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminals",
    "timeouts",
    "dones",
    "episode",
    "step",
]
Naming: TypeAlias = Mapping[Role, str | Sequence[str]]
"""The user's own names for some roles. A table's observations and actions may be a list of columns."""

VECTORS: tuple[Role, ...] = ("observations", "next_observations")
FLAGS: tuple[Role, ...] = ("terminals", "timeouts", "dones")
_REQUIRED: tuple[Role, ...] = ("observations", "actions", "rewards")

NAMES: dict[Role, tuple[str, ...]] = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "act"),
    "rewards": ("rewards", "reward", "rew"),
    "next_observations": (
        *("next_observations", "next_observation", "next_obs", "new_obs", "obs_next"),
        *("next_states", "next_state"),
    ),
    "terminals": ("terminals", "terminal", "terminateds", "terminated", "terminations"),
    "timeouts": ("timeouts", "timeout", "truncateds", "truncated", "truncations"),
    "dones": ("dones", "done"),
    "episode": ("episode", "episode_id", "eps_id"),
    "step": ("step", "timestep", "t"),
}


@dataclass(frozen=True, eq=False)
class Fit:
    """What the environment, the learner or the experiment expects of a log.

    Attributes:
        owner: The name, for error messages, of whatever has these expectations.
        features: The length of an observation.
        actions: The action space.
        action_names: The actions' names, in the order of their numbers.
        categories: How to one-hot encode observations that are logged in the environment's raw form.
        has_own_order: Whether the actions' numbers already mean something, so names cannot just be sorted.
        needs_continuous: Whether the learner needs continuous actions. It is used if `actions` is unknown.
        infer_cuts: Whether to look for episodes that were cut short with no flag to say so.
    """

    owner: str = ""
    features: int | None = None
    actions: ActionSpace | None = None
    action_names: tuple[ActionName, ...] | None = None
    categories: OneHot | None = None
    has_own_order: bool = False
    needs_continuous: bool | None = None
    infer_cuts: bool = True

    def __eq__(self, other: object) -> bool:
        return pickle.dumps(self) == pickle.dumps(other)  # it holds arrays, whose == gives no single answer

    @property
    def continuous(self) -> bool | None:
        return self.needs_continuous if self.actions is None else isinstance(self.actions, Bounds)


@dataclass(frozen=True)
class Piece:
    """Consecutive steps of a log."""

    where: str
    arrays: Mapping[Role, Any]
    """The arrays by role, which may still be on disk.

    Each has `shape` and `dtype`, and is read once in order.
    """
    names: Mapping[Role, str]
    """What the file calls each array."""
    label: Callable[[int], str] = "row {}".format
    """Formats a row index for error messages, such as `row 3` or `line 3`."""
    columns: Mapping[Role, Sequence[str]] = field(default_factory=dict)
    """For a vector that spans several columns of a table, the names of those columns."""
    continuous: bool | None = None
    """Whether the actions are continuous, if the file says."""
    categories: OneHot | None = None
    """How to one-hot encode the observations, if the file says."""

    file: Path | None = None

    def place(self, row: int) -> str:
        return f"{self.where}, {self.label(row)}"


@functools.lru_cache(maxsize=4096)
def loose(name: object) -> str:
    """Normalise a column's name, so that case, blanks, hyphens and a leading `#` do not matter."""
    return "_".join(unicodedata.normalize("NFC", str(name)).casefold().lstrip("#").replace("-", " ").split())


def find_named(wanted: str, present: Collection[str], where: str) -> str:
    """Return the name in `present` that matches `wanted`, exactly or else ignoring case and spacing."""
    if wanted in present:
        return wanted
    for name in (name for name in present if loose(name) == loose(wanted)):
        return name
    raise InputError(f"{where}: it has no {wanted}. {did_you_mean(wanted, map(str, present))}")


def find_roles(present: Collection[str], naming: Naming, where: str) -> dict[Role, str]:
    """Return the name in the file for each role, such as rewards or terminals."""
    found: dict[Role, str] = {}
    for role, wanted in naming.items():
        if not isinstance(wanted, str):
            raise InputError(
                f"{where}: only a table's observations and actions can be a list of columns. Give one {role}."
            )
        found[role] = find_named(wanted, present, where)
    if len(named := [found[role] for role in _REQUIRED if role in found]) > len(set(named)):
        raise InputError(f"{where}: observations, actions and rewards must be different columns.")
    for role, usual in NAMES.items():
        free = [name for name in present if loose(name) in usual and name not in found.values()]
        if free and role not in found:
            found[role], *others = sorted(free, key=lambda name: usual.index(loose(name)))
            if others:
                problem = f"{where}: both {found[role]} and {others[0]} could be the {role}."
                if role in _REQUIRED:
                    raise InputError(f"{problem} Name one in columns.{role}.")
                warnings.warn(f"{problem} The first is taken. Name one in columns.{role}.", stacklevel=1)
    if "episode" not in found:
        found.pop("step", None)  # it only orders the rows of an episode
    for role in _REQUIRED:
        if role not in found:
            has = ", ".join(map(str, list(present)[:20])) or "nothing"
            raise InputError(
                f"{where}: it has no {role}, only {has}. Call them {' or '.join(NAMES[role][:3])}, "
                f"or give their name in columns.{role}."
            )
    return found


@contextmanager
def reporting_damage(where: object) -> Iterator[None]:
    """Turn an error that a library raises while it reads a file into an `InputError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # zipfile, numpy, h5py and Arrow let through whatever the damage causes
        raise InputError(f"{where}: the file is damaged ({error}).") from None
