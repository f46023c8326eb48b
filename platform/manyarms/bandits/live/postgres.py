"""A store in PostgreSQL. Its tables are in the schema `manyarms`."""

import json
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Self

import numpy as np
import psycopg
from psycopg.conninfo import conninfo_to_dict

from manyarms.bandits.live.database import Database
from manyarms.core.paths import without_password
from manyarms.errors import InputError, Unavailable

_ANSWER_SECONDS = 20
_SECONDS_BETWEEN_ATTEMPTS = 0.2
_CONNECTION = {"connect_timeout": 2, "tcp_user_timeout": 5000, "application_name": "manyarms"}
_SESSION = {
    "search_path": "manyarms",
    "client_encoding": "UTF8",
    "synchronous_commit": "on",
    "default_transaction_isolation": "read committed",
    # A replica that hangs, or whose connection is cut, loses its locks.
    "idle_in_transaction_session_timeout": "5s",
    "idle_session_timeout": "5s",
    # Every query walks an index, also while the planner still believes that the tables are tiny.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}


class _Connection(psycopg.Connection[Any]):
    """A connection that gives up on a server that has stopped answering."""

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or _ANSWER_SECONDS)
        except psycopg.errors._WaitTimeout:
            self.close()
            raise psycopg.OperationalError(f"no answer within {_ANSWER_SECONDS} seconds") from None


class Postgres(Database):
    """A connection that is made again when it is lost."""

    shared = True
    column_types: ClassVar = {
        "INTEGER": "BIGINT",
        "REAL": "DOUBLE PRECISION",
        "BLOB": "BYTEA",
        "ARM": "JSONB",
        "CONTEXT": "TEXT",
    }

    def __init__(self, address: str) -> None:
        self.label = without_password(address)
        self._address = address
        given = _parsed(address)
        # Where the password has an `@` or a `/`, libpq takes a part of it for the host or the database.
        if not given or _login(given) != _login(_parsed(self.label)):
            raise InputError(
                f"{self.label} is not a valid address. In a password, write @ as %40, / as %2F and % as %25."
            )
        self._parameters: dict[str, Any] = _CONNECTION | given
        self._in_transaction = False
        self._locks: set[str] = set()
        self._failure = (0.0, "")
        self._connection = self._connect()

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        sql = sql.replace("?", "%s")
        with self._explaining_errors():
            try:
                cursor = self._connection.execute(sql, values or None, binary=True)
            except psycopg.Error:
                if self._in_transaction or not self._connection.closed:
                    raise
                self._connection = self._connect()
                cursor = self._connection.execute(sql, values or None, binary=True)
            return cursor.fetchall() if cursor.description else []

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        if "arm" in columns:
            rows = _with_json(rows, columns.index("arm"), columns.index("context"))
        sql = f"COPY {table} ({','.join(columns)}) FROM STDIN"
        with self._explaining_errors(), self._connection.cursor().copy(sql) as copy:
            for row in rows:
                copy.write_row(row)

    @contextmanager
    def writing(self, *, flush: bool = True) -> Iterator[None]:
        # Every commit is flushed. Other replicas act on what they see, so it must not be undone by a crash.
        with self._transaction("BEGIN"):
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"):
            self.query("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield

    def version(self) -> int:
        if not self.query("SELECT 1 FROM pg_tables WHERE schemaname = 'manyarms' AND tablename = 'format'"):
            return 0
        return self.query("SELECT version FROM format")[0][0]

    def set_version(self, version: int) -> None:
        if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = 'manyarms'"):
            self.query("CREATE SCHEMA manyarms")
        self.query("DROP TABLE IF EXISTS format")
        self.query(f"CREATE TABLE format AS SELECT {version} AS version")

    def lock_schema(self) -> None:
        self.query("SELECT pg_advisory_xact_lock(?)", [_lock_key("schema")])

    def try_lock(self, name: str) -> bool:
        if name not in self._locks and self.query("SELECT pg_try_advisory_lock(?)", [_lock_key(name)])[0][0]:
            self._locks.add(name)
        return name in self._locks

    def scrub(self, text: str) -> None:
        """Do nothing. Autovacuum frees deleted rows, and the server's files are out of a client's reach."""

    def another(self) -> Self:
        return type(self)(self._address)

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> _Connection:
        self._locks.clear()
        failed, reason = self._failure
        if time.monotonic() < failed + _SECONDS_BETWEEN_ATTEMPTS:
            raise self._unavailable(reason)
        try:
            connection = _Connection.connect(autocommit=True, **self._parameters)
            connection.execute("; ".join(f"SET {name} = '{value}'" for name, value in _SESSION.items()))
        except psycopg.Error as error:
            self._failure = (time.monotonic(), str(error))
            raise self._unavailable(str(error)) from None
        return connection

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        try:
            self.query(begin)
            self._in_transaction = True
            yield
            self.query("COMMIT")
        except BaseException:
            with suppress(psycopg.Error):
                self._connection.rollback()
            raise
        finally:
            self._in_transaction = False

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.DataError as error:
            raise ValueError(f"PostgreSQL cannot store this: {str(error).splitlines()[0]}.") from None
        except psycopg.Error as error:
            raise self._unavailable(str(error)) from None

    def _unavailable(self, reason: str) -> Unavailable:
        return Unavailable(f"{self.label} cannot be used: {' '.join(reason.split()).rstrip('.')}.")


def _parsed(address: str) -> dict[str, Any]:
    try:
        return conninfo_to_dict(address)
    except (psycopg.Error, ValueError):  # its message would quote the password
        return {}


def _login(parameters: dict[str, Any]) -> list[Any]:
    return [parameters.get(name) for name in ("user", "host", "port", "dbname")]


def _lock_key(name: str) -> int:
    return int.from_bytes(b"MArm") << 32 | zlib.crc32(name.encode())


def _with_json(rows: Iterable[Sequence[Any]], arm: int, context: int) -> Iterator[list[Any]]:
    """Write arms, which may be text or numbers, and contexts, which may be vectors, as JSON."""
    for row in map(list, rows):
        row[arm] = json.dumps(row[arm])
        if isinstance(row[context], bytes):
            row[context] = json.dumps(np.frombuffer(row[context], "<f8").tolist())
        yield row
