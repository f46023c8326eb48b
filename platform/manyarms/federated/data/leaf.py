"""A federation from the JSON files of the LEAF benchmark (Caldas et al. 2018)."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manyarms.core.text import decode
from manyarms.errors import InputError, SettingError
from manyarms.federated.data.clients import from_datasets
from manyarms.federated.data.columns import as_array
from manyarms.federated.data.federation import Federation
from manyarms.federated.data.folders import leaf_files
from manyarms.federated.data.settings import FederationData
from manyarms.tables.files import whole_file

_KEY = "data.leaf"
_IMAGES = (".jpg", ".jpeg", ".png")

_Pairs = tuple[list[Any], list[Any]]
"""Inputs and targets."""


def from_leaf(data: FederationData, seed: int) -> Federation:
    """Make a client of each user. One that appears only among the held-out files is an unseen client.

    Whole-number targets are classes. Text is read as characters.
    """
    assert data.leaf is not None
    files = leaf_files(data.leaf)
    if "train" not in files:
        raise SettingError(_KEY, f"{data.leaf} has no JSON files, in itself or in a folder named train.")
    users: dict[str, dict[str, _Pairs]] = {}
    for part, paths in files.items():
        for user, x, y in (entry for path in paths for entry in _read(path)):
            inputs, targets = users.setdefault(user, {}).setdefault(part, ([], []))
            inputs += x
            targets += y
    unseen = {user for user, parts in users.items() if "train" not in parts}
    for user in unseen:
        own = users[user].values()
        users[user] = {"train": ([x for rows in own for x in rows[0]], [y for rows in own for y in rows[1]])}

    all_rows = [rows for parts in users.values() for rows in parts.values()]
    texts = (value for rows in all_rows for side in rows for value in side if isinstance(value, str))
    alphabet = "".join(sorted(set().union(*texts)))
    code_of = {character: code for code, character in enumerate(alphabet)}
    regresses = any(isinstance(value, float) and value % 1 for _, targets in all_rows for value in targets)
    # JSON may write 1.0 as 1, so one user's numbers can look whole where the others' are not.
    has_floats = any(not isinstance(x, str) and x.dtype.kind == "f" for inputs, _ in all_rows for x in inputs)

    def encoded(x: np.ndarray | str) -> np.ndarray:
        if isinstance(x, str):
            return np.array([code_of[character] for character in x], np.int32)
        return x.astype(np.float32, copy=False) if has_floats else x

    for inputs, targets in all_rows:
        inputs[:] = map(encoded, inputs)
        targets[:] = [float(code_of[y] if isinstance(y, str) else y) for y in targets]
    task = data.model_copy(update={"target" if regresses else "label": "y"})
    federation = from_datasets(users, task, seed, _KEY, data.leaf.name, unseen=unseen)
    return replace(federation, encoding={"alphabet": alphabet}) if alphabet else federation


def _read(path: Path) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Yield each user who has any rows, with their inputs and their targets."""
    try:
        stored = json.loads(decode(whole_file(path), path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise InputError(f"{path}: it is nested too deeply to be LEAF's data.") from None
    if not isinstance(stored, dict) or not isinstance(stored.get("user_data"), dict):
        raise InputError(f"{path}: this is no LEAF file, which has user_data with each user's x and y.")
    for user, rows in stored["user_data"].items():
        if not isinstance(rows, dict) or not all(isinstance(rows.get(side), list) for side in "xy"):
            raise InputError(f"{path}: user {user} must have the lists x and y.")
        try:
            if len(rows["x"]) != len(rows["y"]):
                raise ValueError(f"it has {len(rows['x']):,} inputs and {len(rows['y']):,} targets")
            if rows["y"]:
                yield user, list(map(_input, rows["x"])), list(map(_target, rows["y"]))
        except ValueError as error:
            raise InputError(f"{path}: user {user}: {error}. Read such data in a data.factory.") from None


def _input(x: Any) -> np.ndarray | str:
    if _is_tweet(x):
        return x[4]
    if not isinstance(x, str):
        return as_array(x)
    if x.lower().endswith(_IMAGES) and " " not in x:
        raise ValueError(f"its inputs name images, such as {x}")
    return x


def _is_tweet(x: Any) -> bool:
    """Recognise Sent140's fields: id, date, query, author, text and perhaps the original split."""
    if not (isinstance(x, list) and len(x) in (5, 6) and all(isinstance(field, str) for field in x)):
        return False
    return x[0].isdigit() and x[1][:1].isalpha()


def _target(y: Any) -> float | str:
    if isinstance(y, int | float) or (isinstance(y, str) and len(y) == 1):
        return y
    raise ValueError("a target must be a number or one character")
