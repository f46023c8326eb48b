"""A table of items, for a log that names them by id."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manyarms.errors import SettingError
from manyarms.tables.reader import read_table
from manyarms.tables.tables import Table, warn_of_lookalikes
from manyarms_models.bandits.features import as_item


def read_catalogue(path: Path, id_column: str, categorical: Collection[str]) -> dict[str, dict[str, Any]]:
    """Each item with its features, by the text of its id.

    Args:
        path: A table with a row for each item.
        id_column: The log's name for the ids. The table may call them `id` instead.
        categorical: Columns that are names, though they look like numbers.
    """
    table = read_table(path)
    key = _id_column(table, id_column)
    indices, ids = table.classes(key)
    table.refuse(key, pd.Series(indices).duplicated(), "an earlier row has that id. Give each item one row.")
    columns = {name: _values(table, name, name in categorical) for name in table.cells if name != key}
    return {
        str(ids[index]): as_item(ids[index], {name: values[row] for name, values in columns.items()})
        for row, index in enumerate(indices)
    }


def _id_column(table: Table, wanted: str) -> str:
    with suppress(SettingError):
        return table.column("data.items", wanted)
    with suppress(SettingError):
        return table.column("data.items", "id")
    raise SettingError("data.items", f"{table.name} needs the items' ids in a column named {wanted} or id.")


def _values(table: Table, column: str, is_text: bool) -> list[Any]:
    """With `None` for a gap."""
    if not is_text and (numbers := table.numbers(column)) is not None:
        return np.where(np.isnan(numbers), np.array(None), numbers).tolist()
    texts = table.texts(column)
    warn_of_lookalikes(table.name, column, texts.unique())
    return [text or None for text in texts]
