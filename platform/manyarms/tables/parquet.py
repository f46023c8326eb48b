"""The one reader of Parquet files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from manyarms.errors import InputError
from manyarms.tables.files import open_unzipped, require_fit

_VALUES_PER_BATCH = 2**17


class ParquetReader:
    """An open Parquet file.

    Attributes:
        names: Its columns, as it stores them.
        values_per_row: How many values an average row holds, counting each entry of a list.
    """

    def __init__(self, file: Any, path: Path) -> None:
        self._file = file
        self._path = path
        self.names: list[str] = file.schema_arrow.names
        metadata = file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self._values = sum(
            group.column(index).num_values for group in groups for index in range(group.num_columns)
        )
        self.values_per_row = max(1, self._values // max(1, metadata.num_rows))

    def batches(self, columns: Sequence[str], rows: int | None = None) -> Iterator[tuple[int, Any]]:
        """Record batches of those columns, each after the number of its first row. Rows count from 1."""
        rows = rows or max(1, _VALUES_PER_BATCH // self.values_per_row)
        first = 1
        for batch in self._file.iter_batches(rows, columns=list(columns), use_threads=False):
            yield first, batch
            first += batch.num_rows

    def cells(self, used: Callable[[pd.DataFrame], list[str]] | None) -> Iterator[pd.DataFrame]:
        """The rows, indexed by their numbers. `used` picks columns from the header; `None` is all."""
        if used is None:
            require_fit(8 * self._values, self._path)
            yield _frame(1, self._file.read())
            return
        wanted = used(_frame(1, self._file.schema_arrow.empty_table()))
        columns = [name for name in self.names if name.strip() in wanted]
        for first, batch in self.batches(columns, max(1, 2 * _VALUES_PER_BATCH // len(wanted))):
            yield _frame(first, batch)


@contextmanager
def open_parquet(path: Path) -> Iterator[ParquetReader]:
    """Open the file. Damage, wherever it shows within the block, becomes an `InputError`."""
    with open_unzipped(path) as stream:
        try:
            with pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as file:
                yield ParquetReader(file, path)
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path}: the Parquet file is damaged ({error}).") from None


def _frame(first: int, rows: Any) -> pd.DataFrame:
    """An index that pandas stored counts as columns if it has a name."""
    cells = rows.to_pandas()
    cells = cells.reset_index(drop=not any(cells.index.names))
    cells.index += first
    return cells.rename(columns=lambda name: str(name).strip())
