"""What every format's reader gives: arrays by role, not yet read or checked."""

import pickle
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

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

PICKLE_ADVICE = (
    "RLlib's compressed columns are pickles, and loading one can run any code. "
    "Write the log again with output_compress_columns=[]."
)


class Rows(Protocol):
    """An array that may still be on the disk. It is read once, in slices, from first to last."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Fit:
    """What the environment, the learner or the experiment expects of a log."""

    owner: str = ""
    features: int | None = None
    actions: ActionSpace | None = None
    action_names: tuple[ActionName, ...] | None = None
    """In the order of their numbers."""
    categories: OneHot | None = None
    """How to expand observations that are logged as the environment gives them."""
    has_own_order: bool = False
    """Its actions' numbers already mean something, so names cannot just be sorted."""
    needs_continuous: bool | None = None
    """The learner's kind of actions, for where `actions` is unknown."""

    infer_cuts: bool = True
    """Whether to look for episodes that were cut short with no flag to say so."""

    def __eq__(self, other: object) -> bool:
        return pickle.dumps(self) == pickle.dumps(other)  # it holds arrays, whose == gives no single answer

    @property
    def continuous(self) -> bool | None:
        return self.needs_continuous if self.actions is None else isinstance(self.actions, Bounds)


@dataclass(frozen=True)
class Piece:
    """Consecutive steps of a log."""

    where: str
    arrays: Mapping[Role, Rows]
    names: Mapping[Role, str]
    """What the file calls each."""
    label: Callable[[int], str] = "row {}".format
    """What the user would call one of its rows."""
    columns: Mapping[Role, Sequence[str]] = field(default_factory=dict)
    """What a table calls each value of a vector."""
    continuous: bool | None = None
    """Whether the actions are, if the file says."""
    categories: OneHot | None = None
    """How to expand the observations, if the file says."""

    file: Path | None = None

    def place(self, row: int) -> str:
        return f"{self.where}, {self.label(row)}"


def loose(name: object) -> str:
    """Normalise a column's name, so that case, blanks, hyphens and a leading `#` do not matter."""
    return "_".join(unicodedata.normalize("NFC", str(name)).casefold().lstrip("#").replace("-", " ").split())


def find_roles(present: Collection[str], naming: Naming, where: str) -> dict[Role, str]:
    """Return the name in the file for each role, such as rewards or terminals."""
    spelled = {loose(name): name for name in present}
    found: dict[Role, str] = {}
    for role, wanted in naming.items():
        if not isinstance(wanted, str):
            raise InputError(
                f"{where}: only a table's observations and actions can be a list of columns. Give one {role}."
            )
        if wanted not in present and loose(wanted) not in spelled:
            raise InputError(f"{where}: it has no {wanted}. {did_you_mean(wanted, map(str, present))}")
        found[role] = wanted if wanted in present else spelled[loose(wanted)]
    if len(named := [found[role] for role in _REQUIRED if role in found]) > len(set(named)):
        raise InputError(f"{where}: observations, actions and rewards must be different columns.")
    for role, usual in NAMES.items():
        free = [name for name in present if loose(name) in usual and name not in found.values()]
        if free and role not in found:
            found[role], *others = sorted(free, key=lambda name: usual.index(loose(name)))
            if others and role in _REQUIRED:
                raise InputError(
                    f"{where}: both {found[role]} and {others[0]} could be the {role}. "
                    f"Name one in columns.{role}."
                )
            if others:
                warnings.warn(
                    f"{where} has both {found[role]} and {others[0]}, and the first is taken. "
                    f"Name one in columns.{role}.",
                    stacklevel=1,
                )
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
def reporting_damage(path: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn the errors that a library raises on a damaged file into an `InputError`."""
    expected: tuple[type[Exception], ...] = (
        EOFError,
        KeyError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        *errors,
    )
    try:
        yield
    except InputError:
        raise
    except expected as error:
        raise InputError(f"{path}: the {kind} file is damaged ({error}).") from None
