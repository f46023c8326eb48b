"""Splitting CSV and its relatives into cells of text, as a stream."""

import io
import itertools
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from manyarms.errors import InputError
from manyarms.tables.layout import find_layout

_SAMPLE_LINES = 2000
_SAMPLE_CHARACTERS = 2**22
_BLOCK_BYTES = 2**16
_MAX_BLOCK_BYTES = 2**29  # above the longest line, however it was encoded


class DelimitedText:
    """A table's text, to be read once. Titles above the header and empty rows are skipped.

    Attributes:
        delimiter: What separates the cells.
    """

    def __init__(self, chunks: Iterator[str], path: Path) -> None:
        """Each of the `chunks` ends where a line does."""
        chunks = (unicodedata.normalize("NFC", chunk) for chunk in chunks)
        first = []
        sample = ""
        for chunk in chunks:
            first.append(chunk)
            sample += chunk[:_SAMPLE_CHARACTERS]
            if len(sample) >= _SAMPLE_CHARACTERS or sample.count("\n") >= _SAMPLE_LINES:
                break
        self.delimiter, self._header_row, self._header = find_layout(sample, path)
        self._blocks = _Blocks(itertools.chain(first, chunks))
        self._path = path
        self._next_row = 1
        self._ragged: list[Any] = []

    def cells(self, size: int | None) -> Iterator[pd.DataFrame]:
        """The trimmed cells under the header, indexed by their row in the file. No piece is empty.

        Args:
            size: About how many bytes a piece has. With `None` there is one piece.

        Raises:
            InputError: At a row of another length than the header, a second header, or a stray quote.
        """
        last_row = None
        for table in self._tables(size):
            if len(cells := self._checked(table)):
                last_row = cells.iloc[-1]
                yield cells
        if last_row is not None and self._blocks.quotes % 2 and last_row.str.contains("\n").any():
            raise self._unclosed_quote(last_row.name)

    def _tables(self, size: int | None) -> Iterator[Any]:
        def on_ragged(row: Any) -> str:
            ragged.append(row)
            return "skip"

        ragged = self._ragged
        names = [str(index) for index in range(len(self._header))]
        batches = []
        held = 0
        try:
            reader = pyarrow.csv.open_csv(
                self._blocks,
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_MAX_BLOCK_BYTES),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_ragged,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            for batch in reader:
                batches.append(batch)
                held += batch.nbytes
                if size is not None and held >= size:
                    yield pa.Table.from_batches(batches)
                    batches = []
                    held = 0
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):  # a row runs on through megabytes of lines
                rows = sum(batch.num_rows for batch in batches) + len(ragged)
                raise self._unclosed_quote(self._next_row + rows) from None
            raise InputError(f"{self._path}: cannot be read as CSV: {error}") from None
        yield pa.Table.from_batches(batches, reader.schema)

    def _checked(self, table: Any) -> pd.DataFrame:
        cells = table.combine_chunks().to_pandas().apply(lambda column: column.str.strip())
        cells.index = self._number_rows(len(cells))
        cells = cells[(cells.index > self._header_row) & (cells != "").any(axis=1)]
        if self._blocks.quotes:
            self._refuse_swallowed_rows(cells)
        for row in cells.index[(cells == self._header).all(axis=1)][:1]:
            raise InputError(f"{self._path}, row {row}: the header is repeated here. Remove the row.")
        cells.columns = self._header
        return cells

    def _number_rows(self, count: int) -> np.ndarray:
        """The numbers of the next rows, among which Arrow has left out those of another length."""
        for row in self._ragged:
            if row.number > self._header_row and row.text.strip(f" \t\r\n\x1a{self.delimiter}"):
                raise InputError(
                    f"{self._path}, row {row.number}: it has {row.actual_columns} cell(s), but the header in "
                    f"row {self._header_row} has {row.expected_columns}. "
                    "Complete or remove the row, or check its quotes."
                )
        skipped = [row.number for row in self._ragged]
        candidates = self._next_row + np.arange(count + len(skipped))
        numbers = candidates[~np.isin(candidates, skipped)][:count]
        if count:
            self._next_row = int(numbers[-1]) + 1
            del self._ragged[: sum(number < self._next_row for number in skipped)]
        return numbers

    def _refuse_swallowed_rows(self, cells: pd.DataFrame) -> None:
        """Between two stray quotes in one column, whole rows pass for the lines of a single cell."""
        width = cells.shape[1]
        for position, (_, column) in enumerate(cells.items()):
            for row, cell in column[column.str.contains("\n", regex=False)].items():
                counts = [line.count(self.delimiter) for line in cell.split("\n")]
                if counts == [width - 1 - position, *[width - 1] * (len(counts) - 2), position]:
                    raise InputError(
                        f"{self._path}, row {row}: a quote opens here and takes in the next "
                        f"{len(counts) - 1} row(s). Remove it, or double it inside a quoted cell."
                    )

    def _unclosed_quote(self, row: int) -> InputError:
        return InputError(f"{self._path}, row {row}: a quote opens here and is never closed.")


class _Blocks(io.RawIOBase):
    """The text as a file of UTF-8 whose every read ends where a row does.

    Arrow reads dozens of blocks ahead and lets no row span three, so they are small but grow with a long row.

    Attributes:
        quotes: How many quotation marks have been read.
    """

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()
        self.quotes = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if not (start := self._chunk.read(_BLOCK_BYTES)):
            text = next(self._chunks, "")
            self._chunk = io.BytesIO((text and text.removesuffix("\n") + "\n").encode())
            start = self._chunk.read(_BLOCK_BYTES)
        parts = [start + self._chunk.readline()]
        self.quotes += parts[0].count(b'"')
        while self.quotes % 2 and (line := self._chunk.readline()):
            parts.append(line)
            self.quotes += line.count(b'"')
        return b"".join(parts)
