"""The SQLite file behind a `LiveBandit`: its schema, its migration, and telling it from other files."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from manyarms.errors import InputError, WriteError, newer_format

FORMAT = 2
_APPLICATION_ID = int.from_bytes(b"MArm")
_BUSY_SECONDS = 30
_DISK_FAULTS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_READONLY: errno.EROFS,
    sqlite3.SQLITE_IOERR: errno.EIO,
}

_VERSION_1 = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value NOT NULL)",
    """CREATE TABLE policies (  -- a row for each change of the bandit or its arms
        id INTEGER PRIMARY KEY,
        time REAL NOT NULL,  -- Unix time, as everywhere
        arms TEXT NOT NULL  -- a JSON list
    )""",
    """CREATE TABLE decisions (
        id INTEGER PRIMARY KEY,
        time REAL NOT NULL,
        policy INTEGER NOT NULL REFERENCES policies,
        arm NOT NULL,
        propensity REAL NOT NULL,
        allowed BLOB,  -- a bit for each of the policy's arms, highest first; NULL allows all
        context NOT NULL  -- a JSON object, or little-endian float64s
    )""",
    """CREATE TABLE rewards (
        sequence INTEGER PRIMARY KEY,  -- the order of learning
        decision INTEGER NOT NULL UNIQUE REFERENCES decisions,
        time REAL NOT NULL,
        value REAL NOT NULL,
        defaulted INTEGER NOT NULL
    )""",
    """CREATE TABLE snapshot (  -- one row: the bandit after the rewards up to `sequence`
        sequence INTEGER NOT NULL,
        state TEXT NOT NULL,  -- JSON
        posterior BLOB NOT NULL,  -- safetensors
        sha256 TEXT NOT NULL
    )""",
)


_ADDED_COLUMNS = {
    "policies": {
        "change": "TEXT /* ['add_arm' or 'remove_arm', ARM] as JSON, in place of `arms` */",
        "sequence": "INTEGER /* the last reward before that change */",
    },
    "decisions": {
        "slot": "INTEGER NOT NULL DEFAULT 0 /* a ranking's slots have consecutive ids */",
        "baseline": "INTEGER NOT NULL DEFAULT 0 /* whether it followed the caller's order */",
        "active": "INTEGER NOT NULL DEFAULT 1 /* 0 while it is deferred */",
        "event": "TEXT /* the caller's id. Slot 0 alone has it, the context and the next two */",
        "candidates": "BLOB /* uint32 ids in `items`, best first; `allowed` then has a bit for each */",
        "probabilities": "BLOB /* zlib of a float64 for each candidate, for slot 0 */",
        "item": "INTEGER /* the id in `items` of the one that was shown */",
        "slot_name": "TEXT",
        "slot_features": "TEXT /* JSON */",
        "position_propensity": "REAL /* of this item in this slot, whatever filled the others */",
    },
}
_ADDED_TABLES = (
    """items (  -- a row for each version of an item
        id INTEGER PRIMARY KEY,
        digest BLOB NOT NULL UNIQUE,
        fields TEXT NOT NULL,  -- JSON
        used REAL NOT NULL  -- when it was last on offer, to within an hour
    )""",
    """held_rewards (  -- those that wait for an activation, or to be added up
        decision INTEGER NOT NULL REFERENCES decisions,
        key TEXT,
        value REAL NOT NULL,
        UNIQUE (decision, key)
    )""",
)
_VERSION_2 = (
    *(
        f"ALTER TABLE {table} ADD COLUMN {name} {definition}"
        for table, columns in _ADDED_COLUMNS.items()
        for name, definition in columns.items()
    ),
    *(f"CREATE TABLE {table}" for table in _ADDED_TABLES),
    "CREATE UNIQUE INDEX events ON decisions (event) WHERE event IS NOT NULL",
    "CREATE INDEX deferred ON decisions (slot, baseline) WHERE active = 0",
)


def upgrade(connection: sqlite3.Connection) -> None:
    """Bring an empty database or an older store to `FORMAT`, within the caller's transaction."""
    for statements in (_VERSION_1, _VERSION_2)[version_of(connection) :]:
        for statement in statements:
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {FORMAT}")


def version_of(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection that changes nothing, and sees a store of any version as one of the latest."""
    with as_store_error(path), closing(connect(path, "ro")) as connection:
        if not holds_store(connection, path):
            raise InputError(f"{path}: this database is empty.")
        if version_of(connection) == 1:
            connection.execute("PRAGMA temp_store = MEMORY")
            for table, columns in _ADDED_COLUMNS.items():
                defaults = {"slot": 0, "baseline": 0, "active": 1}
                added = ", ".join(f"{defaults.get(name, 'NULL')} AS {name}" for name in columns)
                connection.execute(f"CREATE TEMP VIEW {table} AS SELECT *, {added} FROM main.{table}")
            for table in _ADDED_TABLES:
                connection.execute(f"CREATE TEMP TABLE {table}")
        yield connection


def connect(path: Path, mode: str) -> sqlite3.Connection:
    """Each statement commits by itself. `mode` is SQLite's: `ro`, `rw` or `rwc`."""
    uri = f"{path.resolve().as_uri()}?mode={mode}"
    return sqlite3.connect(
        uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
    )


def is_database(path: Path) -> bool:
    """SQLite is asked, because closing a plain handle on the file would drop this process's locks on it."""
    if not os.access(path, os.R_OK) or not path.is_file():
        return False
    try:
        with closing(connect(path, "ro")) as connection:
            return connection.execute("PRAGMA page_count").fetchone()[0] > 0
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorcode != sqlite3.SQLITE_NOTADB


def has_journal(path: Path) -> bool:
    """Whether part of the database is in another file, as it is while open and after a crash."""
    return Path(f"{path.resolve()}-wal").exists()


def holds_store(connection: sqlite3.Connection, path: Path) -> bool:
    """False for an empty database. Anything else that is no store of ours is an error."""
    if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        return False
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise InputError(f"{path}: this database is not a LiveBandit's store.")
    if (found := version_of(connection)) > FORMAT:
        raise newer_format(path, found, FORMAT)
    return True


def raise_if_unwritable(error: sqlite3.Error, path: Path) -> None:
    if number := _DISK_FAULTS.get(error.sqlite_errorcode & 0xFF):  # the higher bits only add detail
        raise WriteError(number, os.strerror(number), str(path)) from error


@contextmanager
def as_store_error(path: Path) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except (sqlite3.DatabaseError, OSError) as error:
        raise InputError(f"{path}: cannot be opened as a LiveBandit's store: {error}.") from None
