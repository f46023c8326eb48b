"""Logs that are tables, in files or in memory, and the table of their items."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manyarms.bandits.logs.files import BYTES_OF_A_ROW, FileLog
from manyarms.bandits.logs.log import (
    PROPENSITY_RULE,
    SMALLEST_PROPENSITY,
    Batch,
    Fields,
    Log,
    slot_frame,
    unit_hashes,
)
from manyarms.errors import InputError, SettingError
from manyarms.tables.files import File
from manyarms.tables.reader import Columns, TableFile, frame_columns, frame_pieces, read_table
from manyarms.tables.tables import WHOLE_NUMBER, Table, find_column, find_name, warn_of_lookalikes
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.features import MISSING, as_item
from manyarms_models.bandits.items import MAX_SLOTS

_IF_TEXT = "it must be a number. If the column holds names, list it in data.categorical."
_FIRST_BYTES = 2**18
_EXACT_FLOATS = 2**53


class _TabularLog(Log):
    """A log with columns for the arm, the reward and the context, parsed like any other table.

    Attributes:
        roles: The columns of the `arm` and the `reward`, and perhaps of the `propensity`, the `position` and
            the `cost`. A propensity that is no column may be a number or a fraction, for every row.
    """

    from_file = True
    roles: dict[str, str]

    def with_types(self, fields: Fields, later: Sequence["_TabularLog"] = ()) -> Fields:
        """Infer whether each field is text, a number or a vector, from its first non-missing values."""
        features = set(fields.names or ())
        others = {*fields.raw, *filter(None, [fields.unit])} - features
        texts = set(fields.texts)
        vectors = dict(fields.vectors)
        undecided = (features | others) - texts - fields.numbers - vectors.keys()
        tables = (
            table
            for log in (self, *later)
            for table in log._tables(dict.fromkeys(log._columns(fields)), _FIRST_BYTES)
        )
        while undecided and (table := next(tables, None)):
            for name in sorted(undecided):
                column = table.column("data.context", name)
                if name in others:
                    texts |= set() if _has_exact_numbers(table, column) else {name}
                elif length := table.vector_length(column):
                    vectors[name] = length
                elif (numbers := table.numbers(column)) is None:
                    texts.add(name)
                elif np.isnan(numbers).all():
                    continue
                undecided.remove(name)
        return replace(
            fields,
            texts=frozenset(texts),
            numbers=frozenset((features | others) - texts - vectors.keys()),
            vectors=frozenset(vectors.items()),
        )

    def batches(self, fields: Fields) -> Iterator[Batch]:
        fields = self.with_types(fields)
        roles = self._role_columns()
        for table in self._tables(self._columns(fields), None):
            arms, names = _arms(table, roles["arm"])
            rewards = table.only_numbers(roles["reward"])
            table.refuse(roles["reward"], np.isnan(rewards), "every row needs one. Give 0 for no reward.")
            context = {name: _field(table, name, fields) for name in fields.names or ()}
            targets = {name: _probabilities(table, name) for name in fields.target_probabilities}
            raw = {name: self._raw(table, name, fields) for name in fields.raw}
            yield Batch(
                names,
                arms,
                rewards,
                self._propensities(table, roles.get("propensity")),
                pd.DataFrame(context, table.cells.index, copy=False),
                slots=_slots(table, roles["position"]) if "position" in roles else None,
                units=_units(table, fields.unit, fields) if fields.unit else None,
                costs=_costs(table, roles["cost"]) if "cost" in roles else None,
                target_probabilities=pd.DataFrame(targets, copy=False) if targets else None,
                raw=pd.DataFrame(raw, copy=False) if raw else None,
            )

    @abstractmethod
    def _tables(self, columns: Columns, size: int | None) -> Iterator[Table]:
        """Yield the rows as `TableFile.pieces` does."""

    @abstractmethod
    def _raw(self, table: Table, name: str, fields: Fields) -> pd.Series:
        """Return a column with the type that pandas would give it."""

    def _find(self, key: str, name: str) -> str:
        return find_column(key, name, self.field_names, self.path)

    def _role_columns(self) -> dict[str, str]:
        named = dict(self.roles)
        if (given := named.get("propensity", "")) not in self.field_names and _as_number(given) is not None:
            del named["propensity"]
        return {role: self._find(f"data.{role}", name) for role, name in named.items()}

    def _columns(self, fields: Fields) -> Columns:
        roles = self._role_columns()
        if len(set(roles.values())) < len(roles):
            *others, last = roles
            raise SettingError("data", f"{', '.join(others)} and {last} must be different columns.")
        names = (*fields.raw, *(fields.names or ()))
        used = {self._find("data.context", name): name in fields.numbers for name in names}
        for column in used.keys() & roles.values():
            raise SettingError("data.context", f"{column} was not known before the decision. Leave it out.")
        if fields.unit:
            used.setdefault(self._find("data.unit", fields.unit), fields.unit in fields.numbers)
        used |= {self._find("target.column", name): True for name in fields.target_probabilities}
        return used | {column: role != "arm" for role, column in roles.items()}

    def _propensities(self, table: Table, column: str | None) -> np.ndarray:
        if "propensity" not in self.roles:
            return np.full(len(table.cells), np.nan)
        if column is None:
            given = self.roles["propensity"]
            if not SMALLEST_PROPENSITY <= (number := _as_number(given) or 0) <= 1:
                raise SettingError("data.propensity", f"it is {given}; {PROPENSITY_RULE}")
            return np.full(len(table.cells), number)
        propensities = table.only_numbers(column)
        table.refuse(column, ~((propensities >= SMALLEST_PROPENSITY) & (propensities <= 1)), PROPENSITY_RULE)
        return propensities


class TableLog(_TabularLog, FileLog):
    """A table in a file."""

    def __init__(
        self,
        path: File,
        roles: Mapping[str, str],
        sheet: str | None = None,
        partition: Mapping[str, str] | None = None,
    ) -> None:
        """Open the file. `partition` adds constant columns, taken from folders named `column=value`."""
        FileLog.__init__(self, path)
        self.roles = dict(roles)
        self._sheet = sheet
        self._partition = partition or {}

    @cached_property
    def field_names(self) -> list[str]:
        return [*self._stored_names, *(name for name in self._partition if name not in self._stored_names)]

    @cached_property
    def _stored_names(self) -> list[str]:
        return TableFile(self.path, self._sheet).column_names()

    def _tables(self, columns: Columns, size: int | None) -> Iterator[Table]:
        stored = {name: numeric for name, numeric in columns.items() if name in self._stored_names}
        added = {name: [self._partition[name]] for name in columns if name not in stored}
        for table in TableFile(self.path, self._sheet).pieces(stored, size):
            codes = np.zeros(len(table.cells), np.int8)
            constants = {name: pd.Categorical.from_codes(codes, value) for name, value in added.items()}
            yield replace(table, cells=table.cells.assign(**constants)) if constants else table

    def _raw(self, table: Table, name: str, fields: Fields) -> pd.Series:
        column = table.column("data.context", name)
        cells = table.cells[column]
        if table.has_nulls and column in self._stored_names:
            return cells.astype(cells.cat.categories.dtype) if cells.dtype == "category" else cells
        with suppress(InputError):
            if name in fields.numbers:
                numbers = pd.Series(table.only_numbers(column), cells.index)
                if cells.dtype != float and str(cells.iloc[0]).strip().lower() in ("true", "false"):
                    return numbers.astype("boolean" if numbers.hasnans else bool)
                is_whole = (numbers.abs() < _EXACT_FLOATS).all() and not (numbers % 1).any()
                return numbers.astype(np.int64) if is_whole else numbers
        texts = pd.Series(_texts(table, column, ()), cells.index)
        values = texts.astype(object).mask(texts == "")
        with suppress(ValueError, OverflowError):
            if name not in (fields.names or ()) and pd.to_numeric(values).abs().max() >= _EXACT_FLOATS:
                return pd.to_numeric(values)  # long ids, which were read as text to keep all their digits
        return values


class FrameLog(_TabularLog):
    """A pandas frame or an Arrow table, whose first row has the number `first`."""

    def __init__(self, frame: Any, roles: Mapping[str, str], first: int = 1) -> None:
        super().__init__("the data frame")
        self.roles = dict(roles)
        self._frame = frame
        self._first = first

    @cached_property
    def field_names(self) -> list[str]:
        return frame_columns(self._frame, self.path)

    def split(self, size: int) -> list[Log]:
        rows = size // BYTES_OF_A_ROW
        by_position = getattr(self._frame, "iloc", self._frame)
        starts = range(0, max(1, len(self._frame)), rows)
        return [FrameLog(by_position[start : start + rows], self.roles, start + 1) for start in starts]

    def _tables(self, columns: Columns, size: int | None) -> Iterator[Table]:
        return frame_pieces(self._frame, self.path, self._first, columns)

    def _raw(self, table: Table, name: str, fields: Fields) -> pd.Series:
        return table.cells[table.column("data.context", name)]


def read_catalogue(path: Path, id_column: str, categorical: Collection[str]) -> dict[str, dict[str, Any]]:
    """Read each item with its features, by the text of its id.

    Args:
        path: A table with a row for each item.
        id_column: The log's name for the ids. The table may call them `id` instead.
        categorical: Columns that are names, though they look like numbers.
    """
    table = read_table(path)
    if not (key := find_name(id_column, table.cells.columns) or find_name("id", table.cells.columns)):
        raise SettingError(
            "data.items", f"{table.name} needs the items' ids in a column named {id_column} or id."
        )
    indices, ids = table.classes(key)
    table.refuse(key, pd.Series(indices).duplicated(), "an earlier row has that id. Give each item one row.")
    columns = {}
    for name in table.cells.columns.drop(key):
        is_declared = find_name(name, categorical)
        if not is_declared and (length := table.vector_length(name)):
            columns[name] = [None if each is None else each.tolist() for each in table.vectors(name, length)]
        elif not is_declared and (numbers := table.numbers(name)) is not None:
            columns[name] = np.where(np.isnan(numbers), np.array(None), numbers).tolist()
        else:
            texts = table.texts(name)
            warn_of_lookalikes(table.name, name, texts.unique())
            columns[name] = [text or None for text in texts]
    return {
        str(ids[index]): as_item(ids[index], {name: values[row] for name, values in columns.items()})
        for row, index in enumerate(indices)
    }


def _has_exact_numbers(table: Table, column: str) -> bool:
    """Tell whether a column holds only numbers, and no ids so long that floats would round them."""
    with suppress(InputError):
        return (numbers := table.numbers(column)) is not None and not (np.abs(numbers) >= _EXACT_FLOATS).any()
    return False


def _as_number(text: str) -> float | None:
    try:
        return float(Fraction(text) if "/" in text else text)
    except (ValueError, ArithmeticError):
        return None


def _distinct(table: Table, column: str) -> tuple[np.ndarray, list[str]]:
    """Return a column's codes and distinct texts, like `Table.factorize` but faster and without trimming."""
    cells = table.cells[column].array
    try:
        codes, distinct = (
            (cells.codes, cells.categories) if _uses_every_category(cells) else pd.factorize(cells)
        )
        values = distinct.tolist()
        if any(isinstance(value, bytes | tuple) for value in values):
            raise TypeError
    except TypeError:
        raise InputError(f"{table.name}: {column} holds lists or records; a row has one value.") from None
    texts = list(map(str, values))
    return (codes.astype(np.intp) % (len(texts) + 1), [*texts, ""]) if codes.min() < 0 else (codes, texts)


def _uses_every_category(cells: Any) -> bool:
    if not isinstance(cells, pd.Categorical):
        return False
    return bool(np.bincount(cells.codes.astype(np.intp) + 1, minlength=len(cells.categories) + 1)[1:].all())


def _arms(table: Table, column: str) -> tuple[np.ndarray, list[Arm]]:
    codes, texts = _distinct(table, column)
    texts = [text.strip() for text in texts]
    has_words = any(text.lower() not in MISSING and not re.fullmatch(WHOLE_NUMBER, text) for text in texts)
    table.require_names(column, codes, texts, among_words=has_words)
    codes, names = _merged(codes, texts)
    return codes.astype(np.min_scalar_type(len(names))), names


def _texts(table: Table, column: str, known: Collection[str]) -> pd.Categorical:
    """Return a column as text, with "" for a gap. A format that has nulls keeps its text as it is."""
    codes, texts = _distinct(table, column)
    if not table.has_nulls:
        texts = [text.strip() for text in texts]
        texts = ["" if text.lower() in MISSING and text not in known else text for text in texts]
    codes, names = _merged(codes, texts)
    return pd.Categorical.from_codes(codes, pd.Index(names, dtype=object), validate=False)


def _merged(codes: np.ndarray, texts: list[str]) -> tuple[np.ndarray, list[Any]]:
    """Give equal texts one code."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    return (codes if len(places) == len(texts) else np.array([places[t] for t in texts])[codes]), list(places)


def _field(table: Table, name: str, fields: Fields) -> Any:
    column = table.column("data.context", name)
    if name in fields.numbers:
        return table.only_numbers(column, _IF_TEXT)
    if length := dict(fields.vectors).get(name):
        return table.vectors(column, length)
    return _texts(table, column, {text for field, text in fields.categories if field == name})


def _probabilities(table: Table, name: str) -> np.ndarray:
    values = table.only_numbers(column := table.column("target.column", name))
    advice = "it must be the target's probability of choosing the logged arm, from 0 to 1."
    table.refuse(column, ~((values >= 0) & (values <= 1 + 1e-6)), advice)
    return values


def _costs(table: Table, column: str) -> np.ndarray:
    costs = table.only_numbers(column)
    table.refuse(column, costs < 0, "a cost cannot be negative.")
    return costs


def _units(table: Table, name: str, fields: Fields) -> np.ndarray:
    users = table.cells[table.column("data.unit", name)]
    if name not in fields.numbers or pd.api.types.is_numeric_dtype(users):
        return unit_hashes(users)
    numbers = pd.to_numeric(users.astype(object), errors="coerce")
    return np.where(numbers.isna(), unit_hashes(users), unit_hashes(numbers))


def _slots(table: Table, column: str) -> pd.DataFrame:
    """Read the position column as slots. Consecutive rows with rising positions count as one ranking."""
    advice = f"it must be a whole number, from 0 or 1 for the best position, and under {MAX_SLOTS}."
    positions = table.only_numbers(column, advice)
    table.refuse(
        column, ~((positions >= 0) & (positions < MAX_SLOTS) & (positions == positions.round())), advice
    )
    return slot_frame(positions.astype(np.int64), np.diff(positions, prepend=np.inf) > 0, False)
