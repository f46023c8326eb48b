"""The one reader of Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from manyarms.errors import InputError
from manyarms.tables.files import File, FilePart, open_unzipped, require_fit

_VALUES_PER_BATCH = 2**17


class ParquetReader:
    """An open Parquet file, or some of its row groups.

    Attributes:
        schema: Its columns, as it stores them.
        names: Their names.
    """

    def __init__(self, stream: Any, part: FilePart) -> None:
        self._stream = stream
        self._part = part
        self._file = pyarrow.parquet.ParquetFile(stream)
        self.schema = self._file.schema_arrow
        self.names: list[str] = self.schema.names
        self._groups = list(map(self._file.metadata.row_group, range(self._file.num_row_groups)))

    @property
    def values_per_row(self) -> int:
        """How many values an average row holds, counting each entry of a list."""
        return max(1, self._count_values() // max(1, self._file.metadata.num_rows))

    def read(self) -> pa.Table:
        """Read every row and column, unless they would take too much memory."""
        require_fit(8 * self._count_values(), self._part)
        return self._file.read()

    def batches(
        self, columns: Sequence[str], rows: int | None = None, categories: Sequence[str] = ()
    ) -> Iterator[tuple[int, Any]]:
        """Yield record batches, each with the number of its first row. Rows count from 1.

        Args:
            columns: What to read.
            rows: The rows in a batch. By default a batch takes about a megabyte.
            categories: Columns of text to leave dictionary-encoded.
        """
        rows = rows or max(1, _VALUES_PER_BATCH // self.values_per_row)
        options = {"read_dictionary": list(categories), "buffer_size": 2**20, "pre_buffer": False}
        file = pyarrow.parquet.ParquetFile(self._stream, metadata=self._file.metadata, **options)
        groups = range(len(self._groups))[self._part.start : self._part.stop]
        first = 1 + sum(group.num_rows for group in self._groups[: self._part.start])
        for batch in file.iter_batches(rows, groups, list(columns), use_threads=False):
            yield first, batch
            first += batch.num_rows

    def split(self, rows: int) -> list[FilePart]:
        """Cut the file between row groups, into parts of at least that many rows."""
        starts = [0]
        held = 0
        for index, group in enumerate(self._groups):
            if held >= rows:
                starts.append(index)
                held = 0
            held += group.num_rows
        stops = [*starts[1:], len(self._groups)]
        return [replace(self._part, start=a, stop=b) for a, b in zip(starts, stops, strict=True)]

    def _count_values(self) -> int:
        return sum(group.column(at).num_values for group in self._groups for at in range(group.num_columns))


@contextmanager
def open_parquet(path: File) -> Iterator[ParquetReader]:
    """Open a file. Damage that shows anywhere within the `with` block becomes an `InputError`."""
    with open_unzipped(path) as stream:
        try:
            yield ParquetReader(stream, FilePart.of(path))
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path}: the Parquet file is damaged ({error}).") from None
