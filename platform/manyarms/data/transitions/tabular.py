"""Tables with a row for each step: which columns play which role, and reading CSV."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from manyarms.data.tables import NEEDLESS_DECIMALS, Table, read_table
from manyarms.data.transitions.pieces import FLAGS, NAMES, VECTORS, Naming, Piece, Role, find_roles, loose
from manyarms.experiment.errors import InputError, suggestion

_TRUTHS = {"true": 1, "t": 1, "yes": 1, "y": 1, "1": 1, "false": 0, "f": 0, "no": 0, "n": 0, "0": 0}


def column_roles(present: Sequence[str], naming: Naming, where: str) -> dict[Role, list[str]]:
    """The columns of each role. Observations are one column, or several such as obs_0 and obs_1."""
    singles = {role: name for role, name in naming.items() if isinstance(name, str) or role not in VECTORS}
    groups = {role: _listed(names, present, where) for role, names in naming.items() if role not in singles}
    families = _families([name for name in present if name not in naming.values()])
    if "observations" not in naming and families["observations"]:
        groups["observations"] = list(families["observations"].values())
    if "next_observations" not in naming and "observations" in groups:
        following = _counterparts(groups["observations"], families, present, where)
        groups |= {"next_observations": following} if following else {}
    taken = {name for names in groups.values() for name in names[1:]}
    heads = {role: names[0] for role, names in groups.items()}
    found = find_roles([name for name in present if name not in taken], singles | heads, where)
    return {role: groups.get(role, [name]) for role, name in found.items()}


def _listed(names: Sequence[str], present: Sequence[str], where: str) -> list[str]:
    spelled = {loose(name): name for name in present}
    for name in names or [""]:
        if loose(name) not in spelled:
            raise InputError(f"{where}: it has no column {name!r}. {suggestion(name, present)}")
    return [name if name in present else spelled[loose(name)] for name in names]


def _families(present: Sequence[str]) -> dict[Role, dict[str, str]]:
    """The columns with each kind of observation's prefix, by what follows it. Numbered ones are in order."""
    families: dict[Role, dict[str, str]] = {role: {} for role in VECTORS}
    whole = {role for role in VECTORS for name in present if loose(name) in NAMES[role]}
    for name in present:
        for role in reversed(VECTORS):  # obs_next_0 is not one of the observations
            if match := re.fullmatch(rf"(?:{'|'.join(NAMES[role])})(?:[_.\[]+(.+?)|(\d+))\]?", loose(name)):
                if role not in whole and loose(name) not in NAMES["next_observations"]:
                    families[role][match[1] or match[2]] = name
                break
    for role, family in families.items():
        if all(suffix.isdecimal() for suffix in family):
            families[role] = dict(sorted(family.items(), key=lambda item: int(item[0])))
    return families


def _counterparts(
    seen: list[str], families: dict[Role, dict[str, str]], present: Sequence[str], where: str
) -> list[str]:
    """The next observation's column for each of these: next_obs_0 for obs_0, and next_speed for speed."""
    spelled = {loose(name): name for name in present}
    suffixes = {name: suffix for suffix, name in families["observations"].items()}
    found = {
        name: families["next_observations"].get(suffixes.get(name, "")) or spelled.get(f"next_{loose(name)}")
        for name in seen
    }
    if any(found.values()):
        for name in (name for name in seen if not found[name]):
            raise InputError(f"{where}: other features have a next value, but {name} has no next_{name}.")
    return [name for name in found.values() if name]


def csv_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    table = read_table(path)
    columns = column_roles(list(table.cells.columns), naming, table.name)
    arrays = {role: _values(table, role, names) for role, names in columns.items()}
    names = {role: names[0] if len(names) == 1 else role for role, names in columns.items()}
    yield Piece(table.name, arrays, names, lambda row: f"row {table.cells.index[row]}")


def _values(table: Table, role: Role, names: list[str]) -> np.ndarray:
    if role == "episode":
        episodes = table.texts(names[0])
        table.refuse(names[0], episodes == "", "every step needs its episode.")
        return pd.factorize(episodes)[0]
    if role in FLAGS:
        text = table.texts(names[0]).str.lower().str.replace(NEEDLESS_DECIMALS, r"\1", regex=True)
        table.refuse(names[0], ~text.isin(_TRUTHS), "it must be true or false, or 1 or 0.")
        return text.isin([word for word, truth in _TRUTHS.items() if truth]).to_numpy(bool)
    if len(names) == 1 and str(table.cells[names[0]].iloc[0]).lstrip().startswith("["):
        return _vectors(table, names[0])
    values = np.empty((len(table.cells), len(names)), np.float32 if role in VECTORS else np.float64)
    for index, name in enumerate(names):
        values[:, index] = _numbers(table, name)
    return values


def _numbers(table: Table, name: str) -> np.ndarray:
    numbers = table.numbers(name)
    if numbers is None:
        plain = pd.to_numeric(table.texts(name), errors="coerce").notna().to_numpy()
        table.refuse(name, ~plain, "it must be a number. Number the categories, from 0, or one-hot them.")
    assert numbers is not None
    table.refuse(name, np.isnan(numbers), "every step needs a number here.")
    return numbers


def _vectors(table: Table, name: str) -> np.ndarray:
    """A column of cells such as [0.1, 0.2], which is how pandas writes lists and arrays."""
    entries = table.texts(name).str.strip("[] \n").str.replace(r"\s*,\s*|\s+", " ", regex=True)
    widths = entries.str.count(" ").to_numpy(int) + 1
    table.refuse(name, widths != widths[0], f"it must have {widths[0]} values, as the first row has.")
    cells = entries.str.split(" ", expand=True).rename(columns=lambda index: f"{name}[{index}]")
    spread = replace(table, cells=cells, decimal_comma=False)
    return np.column_stack([_numbers(spread, column) for column in cells.columns])
