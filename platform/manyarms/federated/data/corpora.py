"""Federations from published corpora: LEAF's JSON files, and plays with a client for each speaker."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manyarms.core.read_cache import read_once
from manyarms.core.text import decode
from manyarms.errors import InputError, SettingError
from manyarms.federated.data.clients import from_datasets
from manyarms.federated.data.columns import as_array
from manyarms.federated.data.federation import (
    Federation,
)
from manyarms.federated.data.folders import leaf_files
from manyarms.federated.data.settings import FederationData
from manyarms.tables.files import whole_file

_KEY = "data.leaf"
_IMAGES = (".jpg", ".jpeg", ".png")

_Pairs = tuple[list[Any], list[Any]]
"""Inputs and targets."""
_DEFAULT_WINDOW = 40
_DEFAULT_MIN_CHARACTERS = 2000
_MAX_NAME_LENGTH = 60


def from_leaf(data: FederationData, seed: int) -> Federation:
    """Build a federation with a client for each LEAF user.

    A user who appears only in the validation or test files becomes an unseen client.

    Whole-number targets are classes. Text is read as characters.
    """
    assert data.leaf is not None
    files = leaf_files(data.leaf)
    if "train" not in files:
        raise SettingError(_KEY, f"{data.leaf} has no JSON files, in itself or in a folder named train.")
    users: dict[str, dict[str, _Pairs]] = {}
    for part, paths in files.items():
        for user, x, y in (entry for path in paths for entry in _read(path, data.version)):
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


def _read(path: Path, version: int) -> Iterator[tuple[str, list[Any], list[Any]]]:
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
                x = [_composed(_input(each), version) for each in rows["x"]]
                yield _composed(user, version), x, [_target(_composed(each, version)) for each in rows["y"]]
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


def _composed(value: Any, version: int) -> Any:
    """Normalise text to NFC, because some programs store accents as separate characters."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) and version > 1 else value


def _is_tweet(x: Any) -> bool:
    """Recognise Sent140's fields: id, date, query, author, text and perhaps the original split."""
    if not (isinstance(x, list) and len(x) in (5, 6) and all(isinstance(field, str) for field in x)):
        return False
    return x[0].isdigit() and x[1][:1].isalpha()


def _target(y: Any) -> float | str:
    if isinstance(y, int | float) or (isinstance(y, str) and len(y) == 1):
        return y
    raise ValueError("a target must be a number or one character")


def from_play(data: FederationData, seed: int) -> Federation:
    """Build a federation with a client for each speaker of a play, for next-character prediction.

    Each speaker's text is cut into windows, whose targets are the same windows shifted by one character.
    Windows do not overlap and are split by position, so no held-out character is ever a training target.
    """
    assert data.play is not None
    speeches, unattributed = read_play(data.play, data.version)
    window = data.window or _DEFAULT_WINDOW
    min_characters = max(data.min_characters or _DEFAULT_MIN_CHARACTERS, window + 1)
    texts = {speaker: text for speaker, text in speeches.items() if len(text) >= min_characters}
    if not texts:
        longest = max(map(len, speeches.values()))
        raise SettingError(
            "data.min_characters",
            f"no speaker says {min_characters:,} characters; the most is {longest:,}. Lower it.",
        )
    alphabet = "".join(sorted(set().union(*texts.values())))
    clients = {}
    for speaker, text in texts.items():
        codes = _code_points(alphabet).searchsorted(_code_points(text))
        end = (len(text) - 1) // window * window
        clients[speaker] = (codes[:end].reshape(-1, window), codes[1 : end + 1].reshape(-1, window))
    federation = from_datasets(clients, data, seed, "data.play", data.play.name, shuffle=False)
    description = (
        f"{data.play.name}: {len(texts):,} speakers with {min_characters:,} characters or more (of "
        f"{len(speeches):,}), {len(federation.rows.y):,} windows of {window:,}, "
        f"{len(alphabet):,} different characters"
    ) + (f"; {unattributed:,} paragraph(s) without a speaker left out" if unattributed else "")
    encoding = {"alphabet": alphabet}
    return replace(federation, outputs=len(alphabet), description=description, encoding=encoding)


@read_once
def read_play(path: Path, version: int = 2) -> tuple[dict[str, str], int]:
    """Return all that each speaker says, and the number of paragraphs without a speaker.

    Empty lines separate speeches. A speech's first line is its speaker: `Name:`, or a name in capitals.
    """
    text = "\n".join(line.strip() for line in _composed(decode(whole_file(path), path), version).splitlines())
    spoken: dict[str, list[str]] = {}
    unattributed = 0
    for paragraph in filter(None, re.split(r"\n{2,}", text.strip())):
        first, _, speech = paragraph.partition("\n")
        if len(first) <= _MAX_NAME_LENGTH and (first.endswith(":") or first.isupper()):
            spoken.setdefault(first.rstrip(":. "), []).append(f"{speech}\n" if speech else "")
        else:
            unattributed += 1
    if not any(map(any, spoken.values())):
        raise InputError(
            f"{path}: found no speech. Put an empty line between speeches, and start each with a line that "
            "holds only the speaker, such as `HAMLET:`."
        )
    return {speaker: "".join(parts) for speaker, parts in spoken.items()}, unattributed


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)
