"""A log that is a table, in CSV, Parquet or xlsx. Cells are understood as in any other table."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from manyarms.data.delimited import split_cells
from manyarms.data.files import container_at, digest, text_chunks, whole_content
from manyarms.data.logs.log import PROPENSITY_RULE, SMALLEST_PROPENSITY, Batch, Fields, Log
from manyarms.data.tables import NEEDLESS_DECIMALS, WHOLE_NUMBER, Table, has_decimal_commas, named_columns
from manyarms.data.workbooks import require_sheets, sheet_text
from manyarms.experiment.errors import InputError, SettingError
from manyarms_models.linear import Arm

_PARQUET_ROWS = 2**16
_MOST_LINES_A_ROW = 1000
_HEADING_ROWS = 2
_IF_TEXT = "it must be a number. If the column holds names, list it in data.categorical."


class TableLog(Log):
    def __init__(self, path: Path, roles: Mapping[str, str], sheet: str | None = None) -> None:
        """`roles` names the columns of the `arm`, the `reward` and the `propensity`."""
        super().__init__(path)
        self._roles, self._sheet, self._container = roles, sheet, container_at(path)
        require_sheets(self._container, path, sheet)

    def fingerprint(self) -> str:
        return digest(self.path)

    def batches(self, fields: Fields) -> Iterator[Batch]:
        are_text = dict.fromkeys(fields.numbers, False) | dict.fromkeys(fields.texts, True)
        parquet, numbered = self._container == "parquet", None
        for table in self._parquet_tables(fields) if parquet else self._text_tables(fields):
            (arm, reward, propensity), columns = self._columns(table, fields)
            arms, names = _arms(table, arm, numbered)
            if numbered is None:
                numbered = all(isinstance(name, int) for name in names)
            rewards, propensities = _numbers(table, reward), _numbers(table, propensity)
            table.refuse(reward, np.isnan(rewards), "every row needs one. Give 0 where nothing was earned.")
            possible = (propensities >= SMALLEST_PROPENSITY) & (propensities <= 1)
            table.refuse(propensity, ~possible, PROPENSITY_RULE)
            context = {}
            for name, column in columns.items():
                if name not in are_text:  # the first rows decide
                    are_text[name] = table.numbers(column) is None and not _holds_truths(table, column)
                if are_text[name]:
                    known = [text for field, text in fields.categories if field == name]
                    context[name] = _texts(table, column, None if parquet else known)
                else:
                    context[name] = _numbers(table, column, _IF_TEXT)
            yield Batch(names, arms, rewards, propensities, pd.DataFrame(context, index=table.cells.index))

    def _columns(self, table: Table, fields: Fields) -> tuple[list[str], dict[str, str]]:
        """The columns of the roles, and that of each field."""
        roles = [table.column(f"data.{role}", name) for role, name in self._roles.items()]
        if len(set(roles)) < len(roles):
            raise SettingError("data", "arm, reward and propensity must be different columns.")
        columns = {name: table.column("data.context", name) for name in fields.names or ()}
        for column in set(roles) & set(columns.values()):
            raise SettingError("data.context", f"{column} was not known before the decision. Leave it out.")
        return roles, columns

    def _parquet_tables(self, fields: Fields) -> Iterator[Table]:
        try:
            with pyarrow.parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                header = Table(str(self.path), pd.DataFrame(columns=file.schema_arrow.names))
                roles, columns = self._columns(header, fields)
                wanted, done = list(dict.fromkeys([*roles, *columns.values()])), 0
                for batch in file.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False):
                    cells = batch.to_pandas(ignore_metadata=True)
                    cells.index += done + 1
                    done += len(cells)
                    yield replace(header, cells=cells)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.path}: the Parquet file is damaged ({error}).") from None

    def _texts(self) -> Iterator[str]:
        if self._container == "workbook":
            yield sheet_text(whole_content(self.path), self.path, self._sheet)
        else:
            yield from _whole_rows(text_chunks(self.path))

    def _text_tables(self, fields: Fields) -> Iterator[Table]:
        """Each piece of text after the first is split under a copy of the header, and then renumbered."""
        heading, shift, decimal_comma = "", 0, None
        for text in self._texts():
            with _rows_shifted(shift):
                cells, delimiter = split_cells(heading + text, self.path)
            blank_lines = text[len(text.rstrip(f" \t\n{delimiter}")) :].count("\n")
            if cells.empty:
                shift += blank_lines
                heading = heading or _heading(list(cells.columns), delimiter)
                continue
            cells.index += shift
            if heading and heading != _heading(list(cells.columns), delimiter):
                raise InputError(f"{self.path}, row {cells.index[0] - 1}: it does not fit the header.")
            heading = _heading(list(cells.columns), delimiter)
            shift = cells.index[-1] + blank_lines - 1 - _HEADING_ROWS
            table = Table(str(self.path), named_columns(cells, self.path))
            if decimal_comma is None:
                roles, columns = self._columns(table, fields)
                decimal_comma = has_decimal_commas(table.cells[[*roles, *columns.values()]], delimiter)
            yield replace(table, decimal_comma=decimal_comma)


def _heading(header: list[str], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerow(header)
    return f"sep={delimiter}\n{text.getvalue()}"


def _whole_rows(chunks: Iterator[str]) -> Iterator[str]:
    """A chunk that ends inside a quoted cell hands the start of that row on to the next."""
    rest = ""
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [""])):
        text = rest + chunk
        end, quotes = len(text), text.count('"') if following else 0
        for _ in range(_MOST_LINES_A_ROW):
            if quotes % 2 == 0:
                break
            start = text.rfind("\n", 0, end - 1) + 1
            end, quotes = start, quotes - text.count('"', start, end)
        else:
            end = len(text)  # the odd quote is a stray one, as in 5" disk
        if end:
            yield text[:end]
        rest = text[end:]


@contextmanager
def _rows_shifted(shift: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not shift:
            raise
        message = re.sub(r", row (\d+):", lambda row: f", row {int(row[1]) + shift}:", str(error))
        raise InputError(re.sub(r"the header in row \d+", "the header", message)) from None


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
    texts, written = table.texts(column), _as_written(table, column)
    return written if known is None else texts.mask(written.isin(known), written)


def _holds_truths(table: Table, column: str) -> bool:
    """These count as numbers, so that a fitted policy takes an application's booleans."""
    return bool(table.texts(column).str.lower().isin(["true", "false", ""]).all())


def _numbers(table: Table, column: str, advice: str = "it must be a plain number.") -> np.ndarray:
    cells = table.cells[column]
    if not table.decimal_comma and isinstance(cells.dtype, pd.StringDtype):
        with suppress(pa.ArrowInvalid):  # nearly always, every cell is a plain number
            plain = pa.array(cells).cast(pa.float64()).to_numpy(zero_copy_only=False)
            table = replace(table, cells=pd.DataFrame({column: plain}, index=cells.index))
    with suppress(InputError):
        if (values := table.numbers(column)) is not None:
            return values
    truths = table.texts(column).str.lower().replace({"true": "1", "false": "0"})
    digits = truths.str.replace(",", ".") if table.decimal_comma else truths
    table.refuse(column, pd.to_numeric(digits, errors="coerce").isna() & (truths != ""), advice)
    values = replace(table, cells=truths.to_frame()).numbers(column)
    assert values is not None
    return values
