"""The few things that a `DecisionLog` needs from a database, and how to open one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeAlias

from manyarms.core.paths import is_address, user_path
from manyarms_models.extras import optional

Location: TypeAlias = str | PathLike[str]
"""The path of an SQLite file, or a `postgresql://` address."""

Mode: TypeAlias = Literal["read", "write", "create", "fill"]
"""How to open a database. `fill` uses no journal, so the caller must delete the new file on failure."""


class Database(ABC):
    """One connection, for one thread at a time. SQL has `?` for its values.

    A method raises `OSError` if the database cannot be reached or written.

    Attributes:
        label: The path or the address without its password, for messages.
        shared: Whether several processes may write the same bandit.
    """

    label: str
    shared: ClassVar[bool]
    column_types: ClassVar[Mapping[str, str]]
    """Maps the schema's column types to this database's types, where the names differ."""

    @abstractmethod
    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        """Run one statement and return its rows."""

    @abstractmethod
    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Add many rows."""

    @abstractmethod
    def writing(self, *, flush: bool = True) -> AbstractContextManager[None]:
        """Begin a transaction. With `flush`, it is on the disk when the block ends."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """Begin a transaction in which every query sees the same moment."""

    @abstractmethod
    def version(self) -> int:
        """Return the store's format version, or 0 if the database is empty."""

    @abstractmethod
    def set_version(self, version: int) -> None:
        """Record the format version, inside a transaction."""

    @abstractmethod
    def lock_schema(self) -> None:
        """Keep other processes from creating tables until this transaction ends."""

    @abstractmethod
    def try_lock(self, name: str) -> bool:
        """Take a lock that lasts as long as the connection, and return whether this connection holds it."""

    @abstractmethod
    def scrub(self, text: str) -> None:
        """Remove traces of `text` that deleted rows left in the database's files, as far as a client can."""

    @abstractmethod
    def another(self) -> Self:
        """Open a second connection, so that long work does not hold up this one."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection and release its locks."""

    def create(self, definition: str) -> None:
        """Create a table or an index whose definition uses the schema's names for types."""
        types = self.column_types
        self.query(re.sub(r"\b[A-Z]+\b", lambda word: types.get(word[0], word[0]), definition))


def connect(location: Location, mode: Mode) -> Database:
    """Open the database at a path or an address."""
    if is_address(location):
        optional("psycopg", "A postgresql:// store")
        from manyarms.bandits.live.postgres import Postgres

        return Postgres(str(location))
    from manyarms.bandits.live.sqlite import SQLite

    return SQLite(user_path(location), mode)


def is_store(location: Location) -> bool:
    """Return whether this is a PostgreSQL address or an SQLite file."""
    from manyarms.bandits.live.sqlite import is_database

    return is_address(location) or is_database(Path(location))
