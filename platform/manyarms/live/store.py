"""The one writer of a store. Every method is one transaction, committed before it returns."""

import hashlib
import json
import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy
from filelock import FileLock, Timeout

from manyarms.errors import InputError
from manyarms.live.database import SCHEMA, connect, holds_store, raise_if_unwritable
from manyarms.runs.files import atomic_write
from manyarms.runs.saved import stored_class, stored_name
from manyarms.runs.store import pack_state, unpack_state
from manyarms_models.arms import Arm
from manyarms_models.bandit import Bandit

_LOCK_SECONDS = 2  # a process that was just killed may hold the lock a moment longer
_PAGE_BYTES = 1024  # every call writes a page or two whole, so small pages are faster
_PAGES_BETWEEN_CHECKPOINTS = 8000


class Played(NamedTuple):
    """A decision, as far as learning needs it."""

    arm: Arm
    context: bytes | str


class Store:
    def __init__(self, path: Path, *, fsync: bool) -> None:
        self.path = path.resolve()
        self._synchronous = "FULL" if fsync else "NORMAL"
        with ExitStack() as stack:
            lock = FileLock(f"{self.path}.lock", timeout=_LOCK_SECONDS, thread_local=False)
            try:
                stack.enter_context(lock)
            except Timeout:
                raise InputError(
                    f"{path} is open in another LiveBandit. Close that one, or share it as a Ray actor."
                ) from None
            self._db = stack.enter_context(closing(connect(path, "rwc")))
            self.is_new = not holds_store(self._db, path)
            self._db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute(f"PRAGMA wal_autocheckpoint = {_PAGES_BETWEEN_CHECKPOINTS}")
            self._db.execute(f"PRAGMA synchronous = {self._synchronous}")
            self._held = stack.pop_all()

    def close(self) -> None:
        with self._held, suppress(sqlite3.OperationalError):
            # Unless it is being read, leave one plain file that can be copied, or read on a read-only disk.
            self._db.execute("PRAGMA busy_timeout = 0")
            self._db.execute("PRAGMA wal_checkpoint")
            self._db.execute("PRAGMA journal_mode = DELETE")

    def create(self, bandit: Bandit, settings: Mapping[str, Any]) -> None:
        with self._flushed():
            for statement in SCHEMA:
                self._db.execute(statement)
            self._write_settings({"identity": secrets.token_hex(16), **settings})
            self._write_policy(bandit)

    def settings(self) -> dict[str, Any]:
        return dict(self._db.execute("SELECT name, value FROM settings"))

    def set(self, **settings: Any) -> None:
        with self._flushed():
            self._write_settings(settings)

    def save(self, bandit: Bandit, **settings: Any) -> None:
        """Keep a bandit that has learnt every reward so far, so that opening need not learn them again."""
        with self._flushed():
            self._write_snapshot(bandit)
            self._write_settings(settings)

    def replace(self, bandit: Bandit, **settings: Any) -> None:
        """Make this the bandit that later decisions and rewards belong to."""
        with self._flushed():
            self._write_policy(bandit)
            self._write_settings(settings)

    def snapshot(self) -> Bandit:
        return read_snapshot(self._db, self.path)

    def rewards_since_snapshot(self) -> Iterator[tuple[Played, float]]:
        rows = self._db.execute(
            "SELECT arm, context, value FROM rewards JOIN decisions ON id = decision "
            "WHERE sequence > (SELECT sequence FROM snapshot) ORDER BY sequence"
        )
        return ((Played(arm, context), value) for arm, context, value in rows)

    def latest(self, table: str) -> int:
        """The id of a table's last row, or 0."""
        return self._db.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()[0]

    def add_decision(
        self, id: int, now: float, policy: int, played: Played, propensity: float, allowed: bytes | None
    ) -> None:
        row = (id, now, policy, played.arm, propensity, allowed, played.context)
        self._insert("INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def played(self, id: int) -> Played | None:
        row = self._db.execute("SELECT arm, context FROM decisions WHERE id = ?", (id,)).fetchone()
        return row and Played(*row)

    def add_reward(self, id: int, now: float, value: float) -> bool:
        """False if the decision has one already."""
        insert = "INSERT INTO rewards VALUES (NULL, ?, ?, ?, 0) ON CONFLICT (decision) DO NOTHING"
        return self._insert(insert, (id, now, value)) == 1

    def add_defaults(self, ids: Sequence[int], now: float, value: float) -> None:
        with self._transaction():
            rows = [(id, now, value) for id in ids]
            self._db.executemany("INSERT INTO rewards VALUES (NULL, ?, ?, ?, 1)", rows)

    def decisions_after(self, id: int) -> closing[sqlite3.Cursor]:
        """Rows of id, time and whether it has a reward, read only as they are asked for."""
        query = (
            "SELECT id, decisions.time, sequence IS NOT NULL FROM decisions "
            "LEFT JOIN rewards ON decision = id WHERE id > ? ORDER BY id"
        )
        return closing(self._db.execute(query, (id,)))

    def counts(self) -> tuple[int, int, int]:
        """Decisions, rewards, and how many of those were the default. This reads the whole log."""
        query = "SELECT (SELECT count(*) FROM decisions), count(*), coalesce(sum(defaulted), 0) FROM rewards"
        with closing(connect(self.path, "ro")) as reader:
            return reader.execute(query).fetchone()

    def copy_to(self, path: Path) -> None:
        """Like `counts`, it reads through a connection of its own, so writing can go on meanwhile."""
        if path.exists():
            raise InputError(f"{path} already exists. Choose a new name for the backup.")
        try:
            with atomic_write(path.absolute()) as file, closing(connect(self.path, "ro")) as reader:
                reader.execute("VACUUM INTO ?", (file.name,))
        except (OSError, sqlite3.OperationalError) as error:
            raise InputError(f"{path}: cannot be written: {getattr(error, 'strerror', error)}.") from None

    def _insert(self, statement: str, row: tuple[Any, ...]) -> int:
        try:
            return self._db.execute(statement, row).rowcount
        except sqlite3.OperationalError as error:
            raise_if_unwritable(error, self.path)
            raise

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        self._db.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", settings.items())

    def _write_policy(self, bandit: Bandit) -> None:
        self._db.execute("INSERT INTO policies VALUES (NULL, ?, ?)", (time.time(), json.dumps(bandit.arms)))
        self._write_snapshot(bandit)

    def _write_snapshot(self, bandit: Bandit) -> None:
        text, arrays = pack_state(stored_name(bandit), bandit.get_state())
        posterior = safetensors.numpy.save(arrays)
        row = (self.latest("rewards"), text, posterior, _checksum(text, posterior))
        self._db.execute("DELETE FROM snapshot")
        self._db.execute("INSERT INTO snapshot VALUES (?, ?, ?, ?)", row)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.OperationalError as error:
            raise_if_unwritable(error, self.path)
            raise

    @contextmanager
    def _flushed(self) -> Iterator[None]:
        """A transaction that outlasts a power cut, and with it everything before."""
        self._db.execute("PRAGMA synchronous = FULL")
        try:
            with self._transaction():
                yield
        finally:
            self._db.execute(f"PRAGMA synchronous = {self._synchronous}")


def read_snapshot(connection: sqlite3.Connection, path: Path) -> Bandit:
    text, posterior, checksum = connection.execute("SELECT state, posterior, sha256 FROM snapshot").fetchone()
    if checksum != _checksum(text, posterior):
        raise InputError(f"{path}: the bandit in it is damaged. Restore the store from a backup.")
    arrays = safetensors.numpy.load(posterior)
    if "arguments" in (state := json.loads(text)):  # the first release held one class, and did not name it
        return stored_class("DiscreteBandit", path).from_state(state | {"posterior": arrays})
    name, state = unpack_state(text, arrays)
    return stored_class(name, path).from_state(state)


def _checksum(text: str, posterior: bytes) -> str:
    return hashlib.sha256(text.encode() + posterior).hexdigest()
