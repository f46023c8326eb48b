"""A log that is a table, in CSV, Parquet or xlsx. Cells are understood as in any other table."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd

from manyarms.bandits.logs.log import PROPENSITY_RULE, SMALLEST_PROPENSITY, Batch, Fields, FileLog, slot_frame
from manyarms.errors import InputError, SettingError
from manyarms.tables.files import container_at
from manyarms.tables.reader import table_pieces
from manyarms.tables.tables import NEEDLESS_DECIMALS, WHOLE_NUMBER, Table
from manyarms.tables.workbooks import require_sheets
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.items import MAX_SLOTS

_IF_TEXT = "it must be a number. If the column holds names, list it in data.categorical."


class TableLog(FileLog):
    from_file = True

    def __init__(self, path: Path, roles: Mapping[str, str], sheet: str | None = None) -> None:
        """`roles` names the columns of the `arm`, the `reward`, the `propensity` and perhaps the `position`.

        A propensity that is no column may be a number or a fraction, which then holds for every row.
        """
        super().__init__(path)
        self._roles = roles
        self._sheet = sheet
        self._container = container_at(path)
        require_sheets(self._container, path, sheet)

    def batches(self, fields: Fields) -> Iterator[Batch]:
        are_text = dict.fromkeys(fields.numbers, False) | dict.fromkeys(fields.texts, True)
        parquet = self._container == "parquet"
        numbered = None
        for table in table_pieces(self.path, self._sheet, lambda first: self._used(first, fields)):
            roles, columns = self._columns(table, fields)
            arms, names = _arms(table, roles["arm"], numbered)
            if numbered is None:
                numbered = all(isinstance(name, int) for name in names)
            rewards = table.only_numbers(roles["reward"])
            advice = "every row needs one. Give 0 where nothing was earned."
            table.refuse(roles["reward"], np.isnan(rewards), advice)
            propensities = self._propensities(table, roles.get("propensity"))
            slots = _slots(table, roles["position"]) if "position" in roles else None
            context = {}
            for name, column in columns.items():
                if name not in are_text:  # the first rows decide
                    are_text[name] = table.numbers(column) is None
                if are_text[name]:
                    known = [text for field, text in fields.categories if field == name]
                    context[name] = _texts(table, column, None if parquet else known)
                else:
                    context[name] = table.only_numbers(column, _IF_TEXT)
            frame = pd.DataFrame(context, index=table.cells.index)
            yield Batch(names, arms, rewards, propensities, frame, slots=slots)

    def _columns(self, table: Table, fields: Fields) -> tuple[dict[str, str], dict[str, str]]:
        """The column of each role, and that of each field."""
        named = dict(self._roles)
        if named["propensity"] not in table.cells and _as_number(named["propensity"]) is not None:
            del named["propensity"]
        roles = {role: table.column(f"data.{role}", name) for role, name in named.items()}
        if len(set(roles.values())) < len(roles):
            *others, last = roles
            raise SettingError("data", f"{', '.join(others)} and {last} must be different columns.")
        columns = {name: table.column("data.context", name) for name in fields.names or ()}
        for column in set(roles.values()) & set(columns.values()):
            raise SettingError("data.context", f"{column} was not known before the decision. Leave it out.")
        return roles, columns

    def _used(self, table: Table, fields: Fields) -> list[str]:
        roles, columns = self._columns(table, fields)
        return list(dict.fromkeys([*roles.values(), *columns.values()]))

    def _propensities(self, table: Table, column: str | None) -> np.ndarray:
        if column is None:
            given = self._roles["propensity"]
            if not SMALLEST_PROPENSITY <= (number := _as_number(given) or 0) <= 1:
                raise SettingError("data.propensity", f"it is {given}; {PROPENSITY_RULE}")
            return np.full(len(table.cells), number)
        propensities = table.only_numbers(column)
        table.refuse(column, ~((propensities >= SMALLEST_PROPENSITY) & (propensities <= 1)), PROPENSITY_RULE)
        return propensities


def _as_number(text: str) -> float | None:
    try:
        return float(Fraction(text) if "/" in text else text)
    except (ValueError, ArithmeticError):
        return None


def _slots(table: Table, column: str) -> pd.DataFrame:
    """Consecutive rows whose positions rise may be one ranking, and the intervals allow for that."""
    advice = f"it must be a whole number, from 0 or 1 for the best position, and under {MAX_SLOTS}."
    positions = table.only_numbers(column, advice)
    table.refuse(column, ~np.isin(positions, np.arange(MAX_SLOTS)), advice)
    return slot_frame(positions.astype(np.int64), np.diff(positions, prepend=np.inf) > 0, False)


def _arms(table: Table, column: str, numbered: bool | None) -> tuple[np.ndarray, list[Arm]]:
    """Only each arm's first row is judged, which is far less work.

    `numbered` is whether the first piece's arms were all whole numbers. Only then is 1.0 the arm 1 here.
    """
    try:
        codes, distinct = table.cells[column].factorize(use_na_sentinel=False)
    except TypeError:
        raise InputError(f"{table.name}: {column} holds lists or records; a row has one arm.") from None
    if isinstance(distinct.dtype, np.dtype) and distinct.dtype.kind == "i":
        return codes, distinct.tolist()
    firsts = np.unique(codes, return_index=True)[1]
    table = replace(table, cells=table.cells[[column]].iloc[firsts])
    indices, names = table.classes(column)
    if numbered is not None:
        texts = _as_written(table, column).str.strip()
        indices, renamed = (
            texts.str.replace(NEEDLESS_DECIMALS, r"\1", regex=True) if numbered else texts
        ).factorize()
        names = [int(name) if numbered and re.fullmatch(WHOLE_NUMBER, name) else name for name in renamed]
    return indices[codes], names


def _as_written(table: Table, column: str) -> pd.Series:
    return table.cells[column].astype("string[pyarrow]").fillna("")


def _texts(table: Table, column: str, known: list[str] | None) -> pd.Series:
    """Cells that are `known` names stay as they are. With `None` all do, for a format that has nulls."""
    texts = table.texts(column)
    written = _as_written(table, column)
    return written if known is None else texts.mask(written.isin(known), written)
