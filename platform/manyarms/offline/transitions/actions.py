"""A log's actions: numbers from 0, names, or continuous vectors."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from manyarms.errors import InputError, did_you_mean
from manyarms.offline.transitions.pieces import Fit, Piece, loose
from manyarms_models.spaces import MAX_ACTIONS, Bounds

_MIN_FRACTIONAL_SHARE = 0.01
_IF_CONTINUOUS = "For continuous actions, use the algorithm iql, or bc with data.action_range."
_IF_NAMES = "If they are all names, list them in data.actions."


class ActionReader:
    """Checks a log's actions block by block, and finds out their kind where nothing else says it.

    They are then continuous if over 1% are fractions. A stray 1.5 among whole numbers is a fault.
    """

    def __init__(self, fit: Fit, first: Piece) -> None:
        self._fit = fit
        self._continuous = first.continuous if fit.continuous is None else fit.continuous
        self._count = fit.actions if isinstance(fit.actions, int) else MAX_ACTIONS
        self._codes = {name: code for code, name in enumerate(fit.action_names or ())}
        self._spellings: dict[str, str] = {}
        self._named: bool | None = None
        self._fractions = 0
        self._discrete_fault: InputError | None = None

    def convert(self, block: np.ndarray, describe: Callable[[int, int], str]) -> np.ndarray:
        """(rows, width) as float32, with codes for names. `describe(row, column)` starts an error."""
        is_text = block.dtype.kind in "SUO"
        if is_text and (self._continuous or block.shape[1] > 1):
            row = int(np.argmin(_look_like_numbers(block[:, 0])))
            raise InputError(f"{describe(row, 0)} A continuous action must be a number.")
        if not self._fit.action_names:
            self._require_one_kind(block, describe)
        if is_text or (block.shape[1] == 1 and _as_numbers(self._fit.action_names or ()).notna().any()):
            return self._encode(block[:, 0], describe)[:, None]
        if not self._continuous:
            self._fractions += int((block != np.trunc(block)).sum()) if block.dtype.kind == "f" else 0
            self._discrete_fault = self._discrete_fault or self._fault_if_discrete(block, describe)
            if self._discrete_fault and self._continuous is not None:
                raise self._discrete_fault
        elif isinstance(space := self._fit.actions, Bounds) and block.shape[1] != len(space.low):
            raise InputError(
                f"{describe(0, 0)} An action has {block.shape[1]} value(s), but {self._fit.owner}'s have "
                f"{len(space.low)}."
            )
        return block.astype(np.float32)

    def finish(self, converted: np.ndarray) -> tuple[np.ndarray, tuple[str, ...] | None]:
        """All the converted blocks as `Transitions.actions`, and any names. Unlisted names are sorted."""
        if self._continuous or self._fractions > _MIN_FRACTIONAL_SHARE * converted.size:
            return converted, None
        if self._discrete_fault:
            raise self._discrete_fault
        codes = converted[:, 0].astype(np.int64)
        if self._fit.action_names or not self._codes:
            return codes, self._fit.action_names
        return np.argsort(np.argsort(list(self._codes)))[codes], tuple(sorted(self._codes))

    def _require_one_kind(self, block: np.ndarray, describe: Callable[[int, int], str]) -> None:
        """A word among numbers is more likely a slip than a name."""
        is_text = block.dtype.kind in "SUO"
        are_names = ~_look_like_numbers(block[:, 0]) if is_text else np.zeros(1, bool)
        if self._named is None:
            self._named = bool(are_names.mean() > 0.5)
        if (odd := are_names != self._named).any() or is_text != self._named:
            others = (
                "Most actions are names" if self._named else "Most actions are numbers, but this is not one"
            )
            raise InputError(f"{describe(int(odd.argmax()), 0)} {others}. {_IF_NAMES}")

    def _fault_if_discrete(self, block: np.ndarray, describe: Callable[[int, int], str]) -> InputError | None:
        fit = self._fit
        if block.shape[1] > 1:
            return InputError(
                f"{describe(0, 0)} A discrete action is one number, and here a step has {block.shape[1]}. "
                f"{_IF_CONTINUOUS}"
            )
        known = isinstance(fit.actions, int)
        count = self._count
        limit = f"{fit.owner} has the actions" if known else "Actions are numbered within"
        for faulty, advice in (
            (
                block != np.trunc(block.astype(float)),
                f"A discrete action is a whole number. {_IF_CONTINUOUS}",
            ),
            ((block < 0) | (block >= np.int64(count)), f"{limit} 0 to {count - 1:,}."),
        ):
            if faulty.any():
                return InputError(f"{describe(int(faulty.argmax()), 0)} {advice}")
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
            raise ValueError(f"It is not among the actions. {did_you_mean(name, listed)}")
        if self._fit.has_own_order:
            raise ValueError(
                f"{self._fit.owner} has numbered actions. List their names in that order, in "
                "data.actions or in read_transitions' actions."
            )
        if (twin := self._spellings.setdefault(loose(name), name)) != name:
            raise ValueError(f"Another is {twin}. Spell them alike, or list both in data.actions.")
        if len(self._codes) == self._count:
            raise ValueError(f"That makes over {self._count:,} different actions, the limit.")
        return self._codes.setdefault(name, len(self._codes))


def _look_like_numbers(texts: np.ndarray) -> np.ndarray:
    return (
        pd.Series(texts).astype(str).str.fullmatch(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*").to_numpy(bool)
    )


def _as_numbers(values: object) -> pd.Series:
    return pd.to_numeric(pd.Series(values, dtype=object), errors="coerce")
