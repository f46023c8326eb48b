"""CSV and its relatives: finding the delimiter and the header, and splitting the rows into cells."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import dropwhile, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from manyarms.errors import InputError
from manyarms.tables.files import MAX_LINE, File
from manyarms.tables.tables import DECIMAL_COMMA, GAPS, GROUPED, NUMBER
from manyarms_models.bandits.features import MISSING

_DELIMITERS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_SAMPLE_ROWS = 200
_MAX_HEADINGS = 10
_NUMERAL = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_CATEGORY = pa.dictionary(pa.int32(), pa.string())


class DelimitedText:
    """Splits a table's text into cells. Titles above the header and empty rows are skipped.

    Attributes:
        delimiter: What separates the cells.
        header: The names of the columns.
        row: The number of the next row, from 1.
    """

    def __init__(self, head: str, path: File) -> None:
        """Find the layout in `head`, the start of the file's text."""
        head = unicodedata.normalize("NFC", head)
        self.delimiter, self._header_row, self.header = _find_layout(head, path)
        self.row = 1
        self._path = path
        self._has_commas_in_cells = False
        # A quote opens a quoted cell only at the start of a cell, as in Arrow and in Python's csv.
        row = rb'(?:[^"\n]++|(?<=[^%b\n])"|"(?:[^"]++|"")*+")*+\n' % re.escape(self.delimiter).encode()
        self._one_row = re.compile(row)
        self._whole_rows = re.compile(rb"(?:%b)*+" % row)

    def rows(self, blocks: Iterable[bytes], *, has_header: bool) -> Iterator[bytes]:
        """Regroup blocks of lines into blocks of whole rows, below the header. A row may span lines.

        Pass each block to `cells` or `typed_cells` before taking the next, so that rows are counted.
        """
        titles = self._header_row if has_header else 0
        held = b""
        for block in blocks:
            held += block if block.isascii() else unicodedata.normalize("NFC", block.decode()).encode()
            while self.row <= titles and (title := self._one_row.match(held)):
                held = held[title.end() :]
                self.row += 1
            rows = None if _has_plain_quotes(held) else self._whole_rows.match(held)
            if end := rows.end() if rows else len(held):
                yield held[:end]
            held = held[end:]
            if len(held) > MAX_LINE:
                break
        if held:
            raise InputError(f"{self._path}, row {self.row}: a quote opens here and is never closed.")

    def cells(self, block: bytes) -> pd.DataFrame:
        """Return every cell of a block as trimmed text, indexed by its row number.

        Raises:
            InputError: At a row of another length than the header, a second header, or a stray quote.
        """
        self._has_commas_in_cells |= (b'"' if self.delimiter == "," else b",") in block
        ragged: list[Any] = []

        def skip(row: Any) -> str:
            ragged.append(row)
            return "skip"

        try:
            table = self._parse(block, dict.fromkeys(range(len(self.header)), pa.large_string()), ".", skip)
        except pa.ArrowInvalid as error:
            raise InputError(f"{self._path}: cannot be read as CSV: {error}") from None
        for row in ragged:
            if row.text.strip(f" \t\r\n\x1a{self.delimiter}"):
                raise InputError(
                    f"{self._path}, row {self.row + row.number - 1}: it has {row.actual_columns} cell(s), "
                    f"but the header in row {self._header_row} has {row.expected_columns}. "
                    "Complete or remove the row, or check its quotes."
                )
        count = table.num_rows + len(ragged)
        trimmed = pa.table(list(map(pc.utf8_trim_whitespace, table.columns)), table.column_names)
        cells = trimmed.to_pandas(use_threads=False)
        cells.index = np.delete(self.row + np.arange(count), [row.number - 1 for row in ragged])
        self.row += count
        if count < _count(block, "\n"):
            self._refuse_swallowed_rows(cells)
        if len(unusual := cells[cells["0"].isin(["", self.header[0]])]):  # one column rules out most rows
            for row in unusual.index[(unusual == self.header).all(axis=1)][:1]:
                raise InputError(f"{self._path}, row {row}: the header is repeated here. Remove the row.")
            cells = cells.drop(unusual.index[(unusual == "").all(axis=1)])
        return cells.set_axis(self.header, axis=1)

    def typed_cells(
        self, block: bytes, numeric: Mapping[str, bool | None], point: str
    ) -> pd.DataFrame | None:
        """Parse only some columns of a tidy block, which is many times faster than `cells`.

        Args:
            block: Whole rows.
            numeric: Whether to read each column as floats. The others become categories, untrimmed.
            point: The decimal mark.

        Returns:
            The cells, or `None` if the block has anything that `cells` must look at.
        """
        types = {self.header.index(name): pa.float64() if numeric[name] else _CATEGORY for name in numeric}
        try:
            table = self._parse(block, types, point, None)
        except pa.ArrowInvalid:
            return None
        # A column with a number in every row rules out empty rows and a second header.
        full = any(column.type == pa.float64() and not column.null_count for column in table.columns)
        if not full or (b'"' in block and table.num_rows != _count(block, "\n")):
            return None
        cells = table.rename_columns(list(numeric)).to_pandas(split_blocks=True, use_threads=False)
        cells.index += self.row
        self.row += len(cells)
        return cells

    def has_decimal_commas(self, cells: pd.DataFrame) -> bool:
        """Return whether commas are decimal marks.

        `1,234` is ambiguous, and counts only in `;`-separated files.
        """
        for _, column in cells.items() if self._has_commas_in_cells else ():
            with_comma = column[column.str.contains(",", regex=False)]
            with_comma = with_comma[with_comma.str.fullmatch(DECIMAL_COMMA, case=False)]
            if len(with_comma) and (self.delimiter == ";" or not with_comma.str.fullmatch(GROUPED).all()):
                numeric = len(with_comma) + column.str.lower().str.fullmatch(NUMBER).sum()
                if 2 * numeric > (~column.str.lower().isin(MISSING)).sum():
                    return True
        return False

    def _parse(self, block: bytes, types: dict[int, Any], point: str, on_ragged: Any) -> pa.Table:
        names = list(map(str, range(len(self.header))))
        return pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(
                column_types={names[index]: kind for index, kind in types.items()},
                include_columns=[names[index] for index in types],
                null_values=GAPS,
                decimal_point=point,
                check_utf8=False,
            ),
        )

    def _refuse_swallowed_rows(self, cells: pd.DataFrame) -> None:
        """Raise an error if two stray quotes in a column have merged whole rows into a single cell."""
        width = cells.shape[1]
        for position, (_, column) in enumerate(cells.items()):
            for row, cell in column[column.str.contains("\n", regex=False)].items():
                counts = [line.count(self.delimiter) for line in cell.split("\n")]
                if counts == [width - 1 - position, *[width - 1] * (len(counts) - 2), position]:
                    raise InputError(
                        f"{self._path}, row {row}: a quote opens here and takes in the next "
                        f"{len(counts) - 1} row(s). Remove it, or double it inside a quoted cell."
                    )


def _count(block: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _has_plain_quotes(block: bytes) -> bool:
    """Tell cheaply that a block ends outside any quoted cell: its quotes pair up, as do its last line's."""
    last_line = block[block.rfind(b"\n", 0, -1) + 1 :]
    return b'"' not in block or not (_count(block, '"') % 2 or last_line.count(b'"') % 2)


def _find_layout(text: str, path: File) -> tuple[str, int, list[str]]:
    """Return the delimiter, and the header's row number and cells."""
    declared = re.match(r"sep=(.)\n", text)
    best: tuple[int, str, int, list[str]] | None = None
    candidates = declared[1] if declared and declared[1].isascii() else _DELIMITERS
    for delimiter in (each for each in candidates if each in text):
        rows = []
        with suppress(csv.Error):  # a very long cell ends the sample early
            for row in islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), _SAMPLE_ROWS):
                rows.append([cell.strip() for cell in row])
        widths = Counter(len(row) for row in rows if len(row) > 1 and any(row))
        if not widths:
            continue
        width, agreeing = widths.most_common(1)[0]
        index = _below_headings(rows, _below_titles(rows, width), width)
        if best is None or agreeing > best[0]:
            best = (agreeing, delimiter, index + 1, rows[index])
    if best is None:
        raise InputError(
            f"{path}: found no table. It needs a header and two or more columns, "
            "separated by commas, semicolons, tabs or bars."
        )
    return best[1:]


def _below_titles(rows: list[list[str]], width: int) -> int:
    """Return the index of the first row that is not a title above the table.

    A title fills only a cell or two. A row of another width is also a title if it starts with # or comes
    before an empty row.
    """
    filled = [sum(map(bool, row)) for row in rows] + [1]
    most = max(count for count, row in zip(filled, rows, strict=False) if len(row) == width)
    return next(
        index
        for index, row in enumerate(rows)
        if (filled[index] >= min(most, max(2, most // 2 + 1)) or _has_unnamed_index(row, width))
        and (len(row) == width or (filled[index + 1] and not row[0].startswith("#")))
    )


def _below_headings(rows: list[list[str]], index: int, width: int) -> int:
    """Return the header's index, skipping rows like `From, 2020, To, 2021` and column-group headings.

    A row with empty cells is skipped if the first full row after it has no numbers, and has numbers below it.
    """
    filled = [sum(map(bool, row)) if len(row) == width else 0 for row in rows]
    fullest = filled.index(max(filled))
    if fullest <= index or len(rows[index]) != width or _has_unnamed_index(rows[index], width):
        return index
    above = rows[fullest : fullest + 1]
    below = rows[fullest + 1 :]
    numeric = [any(_NUMERAL.fullmatch(cell) for row in part for cell in row) for part in (above, below)]
    return fullest if fullest - index <= _MAX_HEADINGS and numeric == [False, True] else index


def _has_unnamed_index(row: list[str], width: int) -> bool:
    """Tell whether a row starts with empty cells and then names every column, which no title does."""
    names = list(dropwhile(lambda cell: not cell, row))
    return len(row) == width and len(names) >= 2 and all(names)
