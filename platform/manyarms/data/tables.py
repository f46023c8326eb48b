"""The one reader of tables: delimited text, gzipped or not, Parquet and xlsx."""

import functools
import io
import re
import unicodedata
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from manyarms.data.delimited import split_cells
from manyarms.data.files import container_of, require_fit, unzipped, whole_file
from manyarms.data.workbooks import require_sheets, sheet_text
from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms.experiment.text import decode

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null")
"""The cells, in any letter case, that stand for no value."""
LARGEST = 1e30
"""The largest number in any data file. It fits float32, which the neural models use."""
WHOLE_NUMBER = r"0|-?[1-9][0-9]{0,17}"
"""A name that is taken for an integer: it fits int64, and is written back as it was."""
NEEDLESS_DECIMALS = r"^(-?\d+)[.,]0+$"

_NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
_DECIMAL_COMMA = r"[-+]?[0-9]*,[0-9]+(?:e[-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_DRESSED_NUMBER = "[-+(−]?[$€£¥]? ?-?\\d[\\d.,' \u00a0\u202f]*[$€£¥%)]?"
_DATE_OR_VERSION = r"\d+\.\d{1,2}\.\d+"
_WITH_UNIT = r"[-+]?\d[\d.,]* ?[a-zµ°][a-z/²³]{0,3}"
_PLACEHOLDER = r"none|nil|missing|unknown|--?|[–—.]|<na>|\\n|#[a-z/0]+[!?]"
_TRUTHS = {"true": "1", "false": "0"}
_TOTAL = r"(grand |sub)?totals?:?|sum:?|summe|gesamt|average:?|mean:?"
_MIN_SUMMED = 5
_MIN_MEASUREMENTS = 20  # fewer different values, such as 2wd and 4wd, may well be names
_MAX_COMPARED = 1000


@dataclass(frozen=True)
class Table:
    """Cells as the file has them, indexed by row number as a spreadsheet would show it."""

    name: str
    cells: pd.DataFrame
    decimal_comma: bool = False

    def column(self, key: str, wanted: str) -> str:
        """The column that the setting `key` names, whatever its letter case and spacing."""
        names = list(self.cells.columns)
        matches = [wanted] if wanted in names else [name for name in names if _loose(name) == _loose(wanted)]
        if len(matches) != 1:
            raise SettingError(key, f"{self.name} has no column {wanted}. {did_you_mean(wanted, names)}")
        return matches[0]

    def texts(self, column: str) -> pd.Series:
        """A column as text, with "" wherever a value is missing."""
        text = self._as_text(column)
        return text.mask(text.str.lower().isin(MISSING), "")

    def numbers(self, column: str) -> np.ndarray | None:
        """A column as floats, with NaN wherever a value is missing, or `None` if it holds text.

        A column of true and false is one of 1 and 0, as it is in Parquet.
        A column that is mostly numbers is never taken for text: the first other cell is an error.
        """
        if pd.api.types.is_numeric_dtype(self.cells[column]):
            values = self.cells[column].to_numpy(dtype=np.float64, na_value=np.nan)
        elif (parsed := self._parse(column)) is None:
            return None
        else:
            values = parsed
        return self._bounded(column, values)

    def only_numbers(self, column: str, advice: str = "it must be a plain number.") -> np.ndarray:
        """The same for a column that may hold no text. True is 1, false is 0, and all else gets `advice`."""
        cells = self.cells[column]
        if pd.api.types.is_numeric_dtype(cells):
            return self._bounded(column, cells.to_numpy(dtype=np.float64, na_value=np.nan))
        if not self.decimal_comma and isinstance(cells.dtype, pd.StringDtype):
            with suppress(pa.ArrowInvalid):  # nearly always, every cell is a plain number
                return self._bounded(column, _floats(cells))
        text = self._with_points(column).replace(_TRUTHS)
        self.refuse(column, (text != "") & ~text.str.fullmatch(_NUMBER), advice)
        return self._bounded(column, _floats(text.mask(text == "", "nan")))

    def classes(self, column: str) -> tuple[np.ndarray, list[int | str]]:
        """Each row's index into the column's sorted distinct values, and those values."""
        text = self._as_text(column)
        values = self.texts(column).str.replace(NEEDLESS_DECIMALS, r"\1", regex=True)
        if (values.str.fullmatch(WHOLE_NUMBER) | (values == "")).all():
            self.refuse(column, values == "", "every row needs one. Fill it in or remove the row.")
            values = values.astype(np.int64)
        else:
            absent = (values == "") & (text != "NA")  # among words, NA may well be a name
            self.refuse(column, absent, "every row needs one. Fill it in or remove the row.")
            values = text
        return self.distinct(column, values)

    def distinct(self, column: str, values: pd.Series) -> tuple[np.ndarray, list[Any]]:
        """Each value's index into the sorted distinct ones, and those. Near twins get a warning."""
        indices, names = pd.factorize(values, sort=True)
        firsts: dict[str, str] = {}
        for name in map(str, names[:_MAX_COMPARED]):
            if len(name) > 1 and (twin := firsts.setdefault(_loose(name).rstrip("."), name)) != name:
                message = f"{self.name}: {column} has both {twin!r} and {name!r}, which count as different."
                warnings.warn(message, stacklevel=1)
                break
        return indices, names.tolist()

    def refuse(self, column: str, faulty: np.ndarray | pd.Series, advice: str) -> None:
        """Raise an error that names the first faulty row, if there is one."""
        for position in np.flatnonzero(faulty)[:1]:
            cell = self._as_text(column).iloc[position]
            row = self.cells.index[position]
            raise InputError(
                f"{self.name}, row {row}: {column} is {repr(cell) if cell else 'empty'}; {advice}"
            )

    def _as_text(self, column: str) -> pd.Series:
        cells = self.cells[column]
        if cells.dtype == object and cells.map(lambda c: isinstance(c, bytes | dict | np.ndarray)).any():
            raise InputError(
                f"{self.name}: {column} holds lists, records or bytes. Give each value a column of its own, "
                "or leave it out."
            )
        return cells.astype("string[pyarrow]").fillna("").str.strip()

    def _bounded(self, column: str, values: np.ndarray) -> np.ndarray:
        self.refuse(column, np.abs(values) > LARGEST, f"it must be finite and within ±{LARGEST:g}.")
        return values

    def _with_points(self, column: str) -> pd.Series:
        """Its text in lower case, with a point for each decimal comma."""
        text = self.texts(column).str.lower()
        if not self.decimal_comma:
            return text
        unclear = text.str.fullmatch(_GROUPED) & text.str.contains(".", regex=False)
        self.refuse(column, unclear, "beside decimal commas its point is unclear. Remove thousands marks.")
        return text.mask(text.str.fullmatch(_DECIMAL_COMMA), text.str.replace(",", "."))

    def _parse(self, column: str) -> np.ndarray | None:
        text = self._with_points(column)
        present = text != ""
        if (text.isin(_TRUTHS) | ~present).all():
            text = text.replace(_TRUTHS)
        plain = text.str.fullmatch(_NUMBER)
        if (plain | ~present).all():
            return _floats(text.mask(~present, "nan"))
        numeric = plain | (text.str.fullmatch(_DRESSED_NUMBER) & ~text.str.fullmatch(_DATE_OR_VERSION))
        if text[with_unit := text.str.fullmatch(_WITH_UNIT)].nunique() >= _MIN_MEASUREMENTS:
            numeric |= with_unit
        words = present & ~numeric & ~text.str.fullmatch(_PLACEHOLDER)
        # A word such as "not asked" may well outnumber the measurements that it stands among.
        varied = text[numeric].nunique() >= max(_MIN_MEASUREMENTS, 4 * text[words].nunique())
        if varied or numeric.sum() > words.sum():
            advice = (
                "the column is mostly numbers, but this is not a plain one. "
                "Correct it, name the column in data.categorical, or leave it out."
            )
            self.refuse(column, present & ~plain, advice)
        return None


def read_table(path: Path, sheet: str | None = None) -> Table:
    """Read a table, telling its format from its content. An unnamed first column is an index, left out."""
    return _parse(whole_file(path), path, sheet)


@functools.lru_cache(maxsize=1)  # every trial of a grid reads the same table
def _parse(content: bytes, path: Path, sheet: str | None) -> Table:
    content = unzipped(content, path)
    require_sheets(container := container_of(content), path, sheet)
    if container == "parquet":
        cells = named_columns(_parquet_cells(content, path), path)
        decimal_comma = False
    else:
        text = sheet_text(content, path, sheet) if container == "workbook" else decode(content, path)
        with_index, delimiter = split_cells(unicodedata.normalize("NFC", text), path)
        cells = named_columns(with_index, path)
        decimal_comma = has_decimal_commas(cells, delimiter)
        _refuse_totals(with_index.set_axis(range(with_index.shape[1]), axis=1), decimal_comma, path)
    if cells.empty:
        raise InputError(f"{path}: the table has no rows.")
    return Table(str(path), cells, decimal_comma)


def _refuse_totals(cells: pd.DataFrame, decimal_comma: bool, path: Path) -> None:
    """The last row is one of totals if it shows two of three signs: the word, a gap, and a column's sum."""
    if len(cells) <= _MIN_SUMMED:
        return
    last = cells.iloc[-1]
    above = cells.iloc[:-1]
    worded = any(
        not (above[name] == last[name]).any() for name in last.index[last.str.lower().str.fullmatch(_TOTAL)]
    )
    gapped = any((above[name] != "").all() for name in last.index[last == ""])

    def is_sum(name: int) -> bool:
        text = cells[name].str.lower().str.replace(",", ".") if decimal_comma else cells[name].str.lower()
        numbers = _floats(text.where(text.str.fullmatch(_NUMBER), "0"))
        parts = numbers[:-1]
        total = numbers[-1]
        if np.count_nonzero(parts) < _MIN_SUMMED or np.abs(numbers).max() > LARGEST:
            return False
        # Numbers of both signs may add up to one of them by chance, but hardly to one beyond them all.
        return bool((worded or abs(total) > np.abs(parts).max()) and np.isclose(parts.sum(), total, 1e-4, 0))

    if (worded and gapped) or ((worded or gapped) and any(map(is_sum, cells.columns))):
        raise InputError(f"{path}, row {cells.index[-1]}: this is a row of totals, not of data. Remove it.")


def _parquet_cells(content: bytes, path: Path) -> pd.DataFrame:
    try:
        layout = pyarrow.parquet.read_metadata(io.BytesIO(content))
        require_fit(8 * layout.num_rows * layout.num_columns, path)
        cells = pd.read_parquet(io.BytesIO(content))
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}: the Parquet file is damaged ({error}).") from None
    cells = cells.reset_index(drop=not any(cells.index.names)).rename(columns=lambda name: str(name).strip())
    cells.index += 1
    return cells


def named_columns(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    kept = []
    for position, name in enumerate(cells.columns):
        if name and not re.fullmatch(r"Unnamed: 0(\.\d+)?", name):
            kept.append(position)
        elif not name and kept and (cells.iloc[:, position] != "").any():
            raise InputError(f"{path}: column {position + 1} has values but no name. Name it in the header.")
    cells = cells.iloc[:, kept]
    for name in cells.columns[cells.columns.duplicated()]:
        raise InputError(f"{path}: two columns are named {name}. Rename one.")
    return cells


def has_decimal_commas(cells: pd.DataFrame, delimiter: str) -> bool:
    """Between semicolons a comma is decimal. Elsewhere 1,234 proves nothing, but 1,5 does."""
    for _, column in cells.items():
        with_comma = column[column.str.lower().str.fullmatch(_DECIMAL_COMMA)]
        if len(with_comma) and (delimiter == ";" or not with_comma.str.fullmatch(_GROUPED).all()):
            numeric = len(with_comma) + column.str.lower().str.fullmatch(_NUMBER).sum()
            if 2 * numeric > (~column.str.lower().isin(MISSING)).sum():
                return True
    return False


def _floats(text: pd.Series) -> np.ndarray:
    return pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _loose(name: str) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()
