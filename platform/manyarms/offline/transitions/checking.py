"""Validating and joining a log's pieces block by block, so that little extra memory is needed."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import psutil

from manyarms.errors import InputError, did_you_mean
from manyarms.offline.transitions.pieces import FLAGS, VECTORS, Fit, Piece, Role, loose, reporting_damage
from manyarms.tables.tables import LARGEST
from manyarms_models.offline import ActionName
from manyarms_models.spaces import MAX_ACTIONS, MAX_FEATURES, Bounds, OneHot

_MIN_FRACTIONAL_SHARE = 0.01
_MAX_FRACTIONAL_ACTIONS = 256
_NUMERAL = r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*"
_IF_CONTINUOUS = "For continuous actions, use the algorithm iql, or bc with data.action_range."
_IF_NAMES = "If they are all names, list them in data.actions."
Arrays: TypeAlias = dict[Role, np.ndarray]
Checked: TypeAlias = tuple[Arrays, tuple[ActionName, ...] | None, list[int]]
"""The arrays, the names of the actions if they have any, and the first row of each file after the first."""

_BLOCK_BYTES = 2**20
_TYPES: dict[Role, Any] = (
    dict.fromkeys((*VECTORS, "actions", "rewards"), np.float32)
    | dict.fromkeys(FLAGS, np.bool_)
    | dict.fromkeys(("episode", "step"), np.int64)
)


class ActionReader:
    """Validates a log's actions block by block, and infers whether they are continuous if that is unknown.

    Actions are inferred to be continuous if over 1% are fractions. A stray 1.5 among integers is an error.
    """

    def __init__(self, fit: Fit, first: Piece) -> None:
        self._fit = fit
        self._continuous = first.continuous if fit.continuous is None else fit.continuous
        self._count = fit.actions if isinstance(fit.actions, int) else MAX_ACTIONS
        self._codes = {str(name): code for code, name in enumerate(fit.action_names or ())}
        self._spellings: dict[str, str] = {}
        self._named: bool | None = None
        self._numbers_as_text = False
        self._fractions = 0
        is_one_number = math.prod(first.arrays["actions"].shape[1:]) == 1
        self.dtype = np.float64 if is_one_number and not self._continuous else np.float32
        """The type of the converted blocks. float32 would merge large ids."""
        self._discrete_fault: InputError | None = None

    def convert(self, block: np.ndarray, describe: Callable[[int, int], str]) -> np.ndarray:
        """Check a block of actions, and replace names with codes. `describe(row, column)` starts an error."""
        is_text = block.dtype.kind in "SUO"
        if is_text and (self._continuous or block.shape[1] > 1):
            row = int(np.argmin(_look_like_numbers(block[:, 0])))
            raise InputError(f"{describe(row, 0)} A continuous action must be a number.")
        if not self._fit.action_names:
            self._require_one_kind(block, describe)
        if is_text or (block.shape[1] == 1 and _as_numbers(self._fit.action_names or ()).notna().any()):
            return self._encode(block[:, 0], describe)[:, None].astype(self.dtype)
        if not self._continuous:
            self._fractions += int((block != np.trunc(block)).sum()) if block.dtype.kind == "f" else 0
            self._discrete_fault = self._discrete_fault or self._fault_if_discrete(block, describe)
            if block.dtype == np.float32 and self._fractions and self.dtype == np.float64:
                values, places = np.unique(block, return_inverse=True)
                if len(values) <= _MAX_FRACTIONAL_ACTIONS:  # 0.1 must not come back as 0.10000000149
                    block = values.astype(str).astype(float)[places]
        elif isinstance(space := self._fit.actions, Bounds) and block.shape[1] != len(space.low):
            raise InputError(
                f"{describe(0, 0)} An action has {block.shape[1]} value(s), but {self._fit.owner}'s have "
                f"{len(space.low)}."
            )
        return block.astype(self.dtype)

    def finish(self, converted: np.ndarray) -> tuple[np.ndarray, tuple[ActionName, ...] | None]:
        """Return the joined blocks as `Transitions.actions`, with the action names if there are any.

        Names are sorted, unless the user listed them.
        """
        fractional = self._fractions > _MIN_FRACTIONAL_SHARE * converted.size
        if self._continuous or (fractional and self._continuous is None):
            return converted.astype(np.float32, copy=False), None
        if self._discrete_fault:
            # Numbers that do not count from 0, such as -1, 0 and 1, are the actions' names.
            values, codes = np.unique(converted[:, 0], return_inverse=True)
            most = min(self._count, _MAX_FRACTIONAL_ACTIONS, len(codes) // 2) if fractional else self._count
            is_numbered = self._fit.has_own_order or self._fit.action_names or converted.shape[1] > 1
            is_inexact = (self._fractions and not fractional) or np.abs(values).max() > 2**53
            if is_numbered or is_inexact or len(values) > most:
                raise self._discrete_fault
            return codes, tuple(values.tolist() if fractional else map(int, values))
        codes = converted[:, 0].astype(np.int64)
        if self._fit.action_names or not self._codes:
            return codes, self._fit.action_names
        return np.argsort(np.argsort(list(self._codes)))[codes], tuple(sorted(self._codes))

    def _require_one_kind(self, block: np.ndarray, describe: Callable[[int, int], str]) -> None:
        """Refuse a mix of words and numbers, which is more likely a typing error than a name."""
        is_text = block.dtype.kind in "SUO"
        are_names = ~_look_like_numbers(block[:, 0]) if is_text else np.zeros(1, bool)
        if self._named is None:
            self._named = bool(are_names.mean() > 0.5)
            self._numbers_as_text = is_text and not are_names.any()
        if self._numbers_as_text and is_text:
            return
        if (odd := are_names != self._named).any() or is_text != self._named:
            most = "names" if self._named else "numbers, but this is not one"
            raise InputError(f"{describe(int(odd.argmax()), 0)} Most actions are {most}. {_IF_NAMES}")

    def _fault_if_discrete(self, block: np.ndarray, describe: Callable[[int, int], str]) -> InputError | None:
        fit = self._fit
        if block.shape[1] > 1:
            return InputError(
                f"{describe(0, 0)} A discrete action is one number, and here a step has {block.shape[1]}. "
                f"{_IF_CONTINUOUS}"
            )
        for row in np.flatnonzero(block != np.trunc(block.astype(float)))[:1]:
            return InputError(f"{describe(row, 0)} A discrete action is a whole number. {_IF_CONTINUOUS}")
        limit = (
            f"{fit.owner} has the actions" if isinstance(fit.actions, int) else "Actions are numbered within"
        )
        for row in np.flatnonzero((block < 0) | (block >= np.int64(self._count)))[:1]:
            return InputError(f"{describe(row, 0)} {limit} 0 to {self._count - 1:,}.")
        return None

    def _encode(self, values: np.ndarray, describe: Callable[[int, int], str]) -> np.ndarray:
        places, distinct = pd.factorize(values, use_na_sentinel=False)
        codes = np.empty(len(distinct), np.float32)
        for place, value in enumerate(distinct):
            try:
                codes[place] = self._code(value)
            except ValueError as error:
                raise InputError(f"{describe(int((places == place).argmax()), 0)} {error}") from None
        return codes[places]

    def _code(self, value: object) -> int:
        name = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
        if name.lower() in ("", "nan") or pd.isna(value):
            raise ValueError("Every step needs its action.")
        if name in self._codes:
            return self._codes[name]
        if listed := self._fit.action_names:
            for code in np.flatnonzero(_as_numbers(listed) == _as_numbers([name])[0])[:1]:
                return int(code)
            raise ValueError(f"It is not among the actions. {did_you_mean(name, self._codes)}")
        if self._fit.has_own_order:
            raise ValueError(
                f"The log names its actions, but {self._fit.owner} numbers them from 0. "
                "List their names in that order, in data.actions or in read_transitions' actions."
            )
        if not self._numbers_as_text and (twin := self._spellings.setdefault(loose(name), name)) != name:
            raise ValueError(f"Another is {twin}. Spell them alike, or list both in data.actions.")
        if len(self._codes) == self._count:
            raise ValueError(f"The log has more different actions than the limit of {self._count:,}.")
        return self._codes.setdefault(name, len(self._codes))


def _look_like_numbers(texts: np.ndarray) -> np.ndarray:
    return pd.Series(texts).astype(str).str.fullmatch(_NUMERAL).to_numpy(bool)


def _as_numbers(values: object) -> pd.Series:
    return pd.to_numeric(pd.Series(values, dtype=object), errors="coerce")


def joined(pieces: Iterable[Piece], fit: Fit, where: str) -> Checked:
    """Check the arrays of all the pieces, and concatenate them."""
    buffers: dict[Role, bytearray] = {}  # which grow in place, unlike arrays
    first = None
    total = 0
    file_starts: dict[Path | None, int] = {}
    for piece in pieces:
        if not (rows := _checked_shapes(piece, fit)):
            continue
        if first is None:
            first = piece
            actions = ActionReader(fit, piece)
        _require_alike(piece, first)
        file_starts.setdefault(piece.file, total)
        total += rows
        values = _features(first, fit) + _width(first, "actions") // 2
        require_memory(where, total, values, held=sum(map(len, buffers.values())))
        for role in piece.arrays:
            buffer = buffers.setdefault(role, bytearray())
            for block in _blocks(piece, role, fit, actions):
                buffer += block.data.cast("B")
    if first is None:
        raise InputError(f"{where}: it holds no transitions.")
    if len(buffers.get("step", b"")) < 8 * total:  # some pieces number no steps, so the rows keep their order
        buffers.pop("step", None)
    types = _TYPES | {"actions": actions.dtype}
    flat = {role: np.frombuffer(buffer, types[role]) for role, buffer in buffers.items()}
    arrays = {role: array.reshape(total, -1) if role in VECTORS else array for role, array in flat.items()}
    arrays["actions"], names = actions.finish(arrays["actions"].reshape(total, -1))
    return arrays, names, list(file_starts.values())[1:]


def checked_in_place(piece: Piece, fit: Fit) -> Checked:
    """Check arrays that are in memory. If their types and shapes are right, only the actions are copied."""
    arrays: Arrays = {role: np.asarray(array) for role, array in piece.arrays.items() if role != "actions"}
    ready = all(a.dtype == _TYPES[role] and a.ndim == 1 + (role in VECTORS) for role, a in arrays.items())
    if not ready or not _checked_shapes(piece, fit) or _categories(piece, fit):
        return joined([piece], fit, piece.where)
    actions = ActionReader(fit, piece)
    for role in arrays:
        for _ in _blocks(piece, role, fit, actions):
            pass
    arrays["actions"], names = actions.finish(np.concatenate(list(_blocks(piece, "actions", fit, actions))))
    return arrays, names, []


def _categories(piece: Piece, fit: Fit) -> OneHot | None:
    as_given = fit.categories and _width(piece, "observations") == len(fit.categories.counts) != fit.features
    return piece.categories or (fit.categories if as_given else None)


def _features(piece: Piece, fit: Fit) -> int:
    """Return the length of an observation, once any categories are one-hot."""
    categories = _categories(piece, fit)
    return categories.features if categories else _width(piece, "observations")


def _width(piece: Piece, role: Role) -> int:
    return math.prod(piece.arrays[role].shape[1:])


def _checked_shapes(piece: Piece, fit: Fit) -> int:
    """Check a piece's shapes and types, and return its number of rows."""
    for role, array in piece.arrays.items():
        if not array.shape:
            raise InputError(f"{piece.where}: {piece.names[role]} is one value. It needs one for each step.")
    rows = piece.arrays["observations"].shape[0]
    features = _width(piece, "observations")
    for role, array in piece.arrays.items():
        name = piece.names[role]
        width = _width(piece, role)
        if (length := array.shape[0]) != rows:
            raise InputError(
                f"{piece.place(min(rows, length))}: {name} has {length:,} rows, but "
                f"{piece.names['observations']} has {rows:,}. Every array needs one row for each step."
            )
        if not rows:
            continue
        shaped = f"{piece.place(0)}: {name} has the shape {array.shape[1:]}"
        if array.dtype.kind not in ("biufSUO" if role in ("episode", "actions") else "biuf"):
            raise InputError(f"{piece.place(0)}: {name} holds {array.dtype}; it must hold numbers.")
        if role not in (*VECTORS, "actions"):
            if width != 1:
                raise InputError(f"{shaped}. It must be one value a step.")
        elif not 0 < (length := width if role == "actions" else _features(piece, fit)) <= MAX_FEATURES:
            raise InputError(f"{shaped}, which makes {length:,} values; it must be 1 to {MAX_FEATURES:,}.")
        elif role in VECTORS and fit.features not in (None, length):
            raise InputError(f"{shaped}, but {fit.owner}'s observations have ({fit.features},).")
        elif role in VECTORS and width != features:
            raise InputError(f"{shaped}, but the observations have ({features},).")
    return rows


def _require_alike(piece: Piece, first: Piece) -> None:
    for role in sorted((piece.arrays.keys() ^ first.arrays.keys()) - {"step"}):
        has, lacks = (piece, first) if role in piece.arrays else (first, piece)
        raise InputError(f"{lacks.place(0)}: {has.names[role]} is missing, though {has.place(0)} has it.")
    for role in ("observations", "actions"):
        if (width := _width(piece, role)) != (wanted := _width(first, role)):
            raise InputError(
                f"{piece.place(0)}: {piece.names[role]} has {width} values, "
                f"but {first.place(0)} has {wanted}."
            )
        for here, there in zip(piece.columns.get(role, ()), first.columns.get(role, ()), strict=False):
            if loose(here) != loose(there):
                raise InputError(
                    f"{piece.where}: it has {here} where {first.where} has {there}. "
                    f"List the columns in columns.{role}, which then gives their order."
                )


def require_memory(where: str, rows: int, features: int, held: int = 0) -> None:
    """Refuse a log that would not fit in memory. `held` is the bytes that are already read."""
    needed = rows * (8 * features + 32)
    if needed > 64 * _BLOCK_BYTES and needed > (free := psutil.virtual_memory().available + held):
        raise InputError(
            f"{where}: {rows:,} transitions need {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB "
            "is free. Use fewer."
        )


def _blocks(piece: Piece, role: Role, fit: Fit, actions: ActionReader) -> Iterator[np.ndarray]:
    array = piece.arrays[role]
    categories = _categories(piece, fit) if role in VECTORS else None
    size = max(1, _BLOCK_BYTES // (8 * (categories.features if categories else _width(piece, role))))
    for start in range(0, array.shape[0], size):
        with reporting_damage(piece.where):
            block = array[start : start + size]
        block = block.reshape(len(block), -1)
        describe = partial(_describe, piece, role, block, start)
        for faulty, advice in _rules(role, block, categories):
            if faulty.any():
                raise InputError(f"{describe(*np.argwhere(faulty)[0].tolist())} {advice}")
        if role == "episode":
            yield _episode_codes(block[:, 0])
        elif role == "actions":
            yield np.ascontiguousarray(actions.convert(block, describe))
        else:
            yield categories.encode(block) if categories else np.ascontiguousarray(block, _TYPES[role])


def _describe(piece: Piece, role: Role, block: np.ndarray, start: int, row: int, column: int) -> str:
    name = piece.names[role] + (f"[{column}]" if block.shape[1] > 1 else "")
    name = piece.columns[role][column] if role in piece.columns else name
    return f"{piece.place(start + row)}: {name} is {str(block[row, column])[:60] or 'blank'}."


def _rules(role: Role, block: np.ndarray, categories: OneHot | None) -> Iterator[tuple[np.ndarray, str]]:
    """Yield which values break each rule, and what to do about it."""
    floats = block.dtype.kind == "f"
    if role == "episode":
        yield pd.isna(block), "Every step needs its episode."
        return
    if floats:
        yield ~(np.abs(block) <= np.float32(LARGEST)), f"It must be a number within ±{LARGEST:g}."
    if role in FLAGS and block.dtype != bool:
        yield (block != 0) & (block != 1), "It must be true or false, or 1 or 0."
    elif role == "step":
        faulty = (block != np.trunc(block)) | (np.abs(block) > 2.0**62)
        yield faulty, "A step's number must be a whole one. If this is something else, rename it."
    elif categories:
        yield categories.unknown(block), "It is none of the observation space's categories."


def _episode_codes(names: np.ndarray) -> np.ndarray:
    """Convert episode names to integers that are the same in every block."""
    kind = names.dtype.kind
    if kind in "biu" or (kind == "f" and np.abs(names).max() < 2.0**62 and not (names % 1).any()):
        return names.astype(np.int64)
    return pd.util.hash_array(names.astype(str).astype(object)).view(np.int64)
