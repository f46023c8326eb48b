"""The SQLite file behind a `LiveBandit`: its schema, and telling it from other files."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from manyarms.errors import InputError, WriteError, newer_format

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"MArm")
_BUSY_SECONDS = 30
_DISK_FAULTS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_READONLY: errno.EROFS,
    sqlite3.SQLITE_IOERR: errno.EIO,
}

SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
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


def connect(path: Path, mode: str) -> sqlite3.Connection:
    """Each statement commits by itself. `mode` is SQLite's: `ro` or `rwc`."""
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
    if (found := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise newer_format(path, found, FORMAT)
    return True


def raise_if_unwritable(error: sqlite3.Error, path: Path) -> None:
    if number := _DISK_FAULTS.get(error.sqlite_errorcode & 0xFF):  # the higher bits only add detail
        raise WriteError(number, os.strerror(number), str(path)) from error


@contextmanager
def blaming_store(path: Path) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except (sqlite3.DatabaseError, OSError) as error:
        raise InputError(f"{path}: cannot be opened as a LiveBandit's store: {error}.") from None
