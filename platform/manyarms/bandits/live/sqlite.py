"""A store in an SQLite file."""

import errno
import functools
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from filelock import FileLock, Timeout

from manyarms.bandits.live.database import Database, Mode
from manyarms.errors import InputError, RunError, WriteError

_OLDEST_SQLITE = (3, 35)
_APPLICATION_ID = int.from_bytes(b"MArm")
_BUSY_SECONDS = 30
_LOCK_SECONDS = 2  # a process that was just killed may hold its lock a moment longer
_SCAN_BYTES = 2**22
_ERROR_NUMBERS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_READONLY: errno.EROFS,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_BUSY: errno.EBUSY,
}
_SECONDS_FOR_READERS = 60
_WRITER_PRAGMAS = (
    "page_size = 1024",  # every call writes a few pages whole, so small pages are faster
    "wal_autocheckpoint = 8000",
    "secure_delete = ON",
)


class SQLite(Database):
    """A file that only its owner can read. SQLite gives its side files the same permissions."""

    shared = False
    column_types: ClassVar = {"ARM": "BLOB", "CONTEXT": "BLOB"}  # SQLite keeps any type as it is in a BLOB

    def __init__(self, path: Path, mode: Mode) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise InputError(
                f"A store needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. "
                "Use a Python with a later SQLite, or a postgresql:// address."
            )
        self.path = path.resolve()
        self.label = str(path)
        self._flush: bool | None = None
        self._locks: set[str] = set()
        self._resources = ExitStack()
        try:
            if mode == "create":
                with suppress(FileExistsError):
                    self.path.touch(0o600, exist_ok=False)
            self._connection = self._resources.enter_context(closing(_connect(path, mode)))
            self.version()  # refuse another program's database before anything in it changes
            if mode != "read":
                journal = "journal_mode = OFF" if mode == "fill" else "journal_mode = WAL"
                for pragma in (*_WRITER_PRAGMAS, journal):
                    self._connection.execute(f"PRAGMA {pragma}")
        except (sqlite3.DatabaseError, OSError, InputError) as error:
            self._resources.close()
            if isinstance(error, InputError | WriteError):
                raise
            raise InputError(f"{path}: cannot be opened as a LiveBandit's store: {error}.") from None

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._connection.execute(sql, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        sql = f"INSERT INTO {table} ({','.join(columns)}) VALUES ({','.join('?' * len(columns))})"
        try:
            self._connection.executemany(sql, rows)
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    @contextmanager
    def writing(self, *, flush: bool = True) -> Iterator[None]:
        if flush is not self._flush:
            self.query(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
            self._flush = flush
        try:
            self.query("BEGIN IMMEDIATE")
            yield
            self.query("COMMIT")
        finally:
            self._connection.rollback()  # after a commit it does nothing

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            self.query("BEGIN")
            yield
        finally:
            self._connection.rollback()

    def version(self) -> int:
        if not self.query("SELECT 1 FROM sqlite_master LIMIT 1"):
            return 0
        if self.query("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise InputError(f"{self.label}: this database is not a LiveBandit's store.")
        return self.query("PRAGMA user_version")[0][0]

    def set_version(self, version: int) -> None:
        self.query(f"PRAGMA application_id = {_APPLICATION_ID}")
        self.query(f"PRAGMA user_version = {version}")

    def lock_schema(self) -> None:
        """Do nothing, since a transaction that writes has the file to itself."""

    def try_lock(self, name: str) -> bool:
        if name not in self._locks:
            lock = FileLock(f"{self.path}.{name}lock", _LOCK_SECONDS, mode=0o600, thread_local=False)
            try:
                self._resources.enter_context(lock)
            except Timeout:
                return False
            self._locks.add(name)
        return True

    def scrub(self, text: str) -> None:
        # `secure_delete` zeroes deleted rows, but rebalancing a page can leave a stale copy of one behind.
        self._empty_journal()
        if self._file_holds(text.encode()):
            self.query("VACUUM")
            self._empty_journal()

    def another(self) -> Self:
        return type(self)(self.path, "write")

    def close(self) -> None:
        with self._resources, suppress(sqlite3.OperationalError):
            # Unless it is still in use, leave one plain file that can be copied, or read on a read-only disk.
            self._connection.execute("PRAGMA busy_timeout = 0")
            self._connection.execute("PRAGMA journal_mode = DELETE")

    def make_private(self) -> None:
        """Take away the permissions that accounts other than the owner's have on the store's files."""
        for file in (Path(f"{self.path}{suffix}") for suffix in ("", "-wal", "-shm")):
            with suppress(OSError):
                file.chmod(file.stat().st_mode & 0o700)

    def temporary_copy(self) -> Self:
        """Switch this connection to a temporary copy of the database, which is deleted when it is closed."""
        copy = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._connection.backup(copy)
        self._resources.close()
        self._connection = self._resources.enter_context(closing(copy))
        return self

    def _empty_journal(self) -> None:
        """Checkpoint and truncate the write-ahead log.

        It retries with short timeouts, because a checkpoint that waits for readers also blocks writers.
        """
        deadline = time.monotonic() + _SECONDS_FOR_READERS
        self.query("PRAGMA busy_timeout = 20")
        try:
            while self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"{self.label} is being read, so its journal still holds the value. Erase it again."
                    )
                time.sleep(0.2)
        finally:
            self.query(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS}")

    def _file_holds(self, text: bytes) -> bool:
        descriptor = _descriptor(self.path, self.path.stat().st_ino)
        starts = range(0, self.path.stat().st_size, _SCAN_BYTES)
        return any(text in os.pread(descriptor, _SCAN_BYTES + len(text), start) for start in starts)

    def _explained(self, error: sqlite3.DatabaseError) -> Exception:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the higher bits only add detail
        if number := _ERROR_NUMBERS.get(code):
            return WriteError(number, os.strerror(number), self.label)
        if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CANTOPEN):
            return InputError(f"{self.label}: cannot be opened as a LiveBandit's store: {error}.")
        return RunError(f"{self.label}: {error}.")


def is_database(path: Path) -> bool:
    """Ask SQLite whether a file is a database. Closing a plain handle on it would drop SQLite's locks."""
    if not os.access(path, os.R_OK) or not path.is_file():
        return False
    try:
        with closing(_connect(path, "read")) as connection:
            return connection.execute("PRAGMA page_count").fetchone()[0] > 0
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorcode != sqlite3.SQLITE_NOTADB


def has_journal(path: Path) -> bool:
    """Return whether part of the database is in another file, as it is while open and after a crash."""
    return Path(f"{path.resolve()}-wal").exists()


def _connect(path: Path, mode: Mode) -> sqlite3.Connection:
    uri = f"{path.resolve().as_uri()}?mode={'ro' if mode == 'read' else 'rw'}"
    return sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


@functools.cache
def _descriptor(path: Path, _inode: int) -> int:
    """Open a file and never close it. Closing any descriptor drops all the process's locks on the file."""
    return os.open(path, os.O_RDONLY)
