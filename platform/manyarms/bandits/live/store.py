"""The one writer of a store."""

import json
import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy
from filelock import FileLock, Timeout

from manyarms.bandits.live import database, queries
from manyarms.bandits.live.totals import Totals
from manyarms.core.files import atomic_write
from manyarms.core.saved import stored_name
from manyarms.core.state_file import pack_state
from manyarms.errors import InputError
from manyarms_models.bandits.arms import Arm

_LOCK_SECONDS = 2  # a process that was just killed may hold the lock a moment longer
_PAGE_BYTES = 1024  # every call writes a page or two whole, so small pages are faster
_PAGES_BETWEEN_CHECKPOINTS = 8000


class DecisionRow(NamedTuple):
    """A row of `decisions`. The schema in `database.py` says what each column holds."""

    id: int
    time: float
    policy: int
    arm: Arm
    propensity: float
    allowed: bytes | None
    context: bytes | str
    slot: int = 0
    baseline: bool = False
    active: bool = True
    event: str | None = None
    candidates: bytes | None = None
    probabilities: bytes | None = None
    item: int | None = None
    slot_name: str | None = None
    slot_features: str | None = None
    position_propensity: float | None = None


_INSERT_DECISION = f"INSERT INTO decisions VALUES ({', '.join('?' * len(DecisionRow._fields))})"


class Store:
    """An open store, locked against other writers. Methods that write belong inside `transaction`.

    Attributes:
        path: The file.
        db: The connection, for the functions of `queries`.
        is_new: Whether it has yet to be filled by `create`.
    """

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
            self.db = stack.enter_context(closing(database.connect(path, "rwc")))
            self.is_new = not database.holds_store(self.db, path)
            self.db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
            self.db.execute("PRAGMA journal_mode = WAL")
            self.db.execute(f"PRAGMA wal_autocheckpoint = {_PAGES_BETWEEN_CHECKPOINTS}")
            self.db.execute(f"PRAGMA synchronous = {self._synchronous}")
            self._held = stack.pop_all()

    def close(self) -> None:
        with self._held, suppress(sqlite3.OperationalError):
            # Unless it is being read, leave one plain file that can be copied, or read on a read-only disk.
            self.db.execute("PRAGMA busy_timeout = 0")
            self.db.execute("PRAGMA wal_checkpoint")
            self.db.execute("PRAGMA journal_mode = DELETE")

    def transaction(self) -> "_Transaction":
        """All that the block writes is committed when it ends, or none. A full disk raises `WriteError`."""
        return _Transaction(self)

    @contextmanager
    def flushed(self) -> Iterator[None]:
        """A transaction that outlasts a power cut, and with it everything before."""
        self.db.execute("PRAGMA synchronous = FULL")
        try:
            with self.transaction():
                yield
        finally:
            self.db.execute(f"PRAGMA synchronous = {self._synchronous}")

    def create(self, bandit: Any, settings: Mapping[str, Any]) -> None:
        self.db.execute("PRAGMA user_version = 0")
        database.upgrade(self.db)
        self.set({"identity": secrets.token_hex(16), "next_id": 1, "settled": 0, **settings})
        self.add_policy(bandit)
        self.save(bandit, 0, Totals())

    def set(self, settings: Mapping[str, Any]) -> None:
        self.db.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", settings.items())

    def save(self, bandit: Any, sequence: int, totals: Totals) -> None:
        """Keep a bandit that knows the rewards up to `sequence` and every change, for a quick opening."""
        text, arrays = pack_state(stored_name(bandit), bandit.get_state())
        posterior = safetensors.numpy.save(arrays)
        self.db.execute("DELETE FROM snapshot")
        row = (sequence, text, posterior, queries.checksum(text, posterior))
        self.db.execute("INSERT INTO snapshot VALUES (?, ?, ?, ?)", row)
        self.set({"totals": json.dumps(asdict(totals)), "snapshot_policy": queries.latest_policy(self.db)})

    def add_policy(self, bandit: Any) -> None:
        """Begin another bandit's decisions. `save` must follow."""
        arms = json.dumps(getattr(bandit, "arms", ()))
        self.db.execute("INSERT INTO policies (time, arms) VALUES (?, ?)", (time.time(), arms))

    def add_arm_change(self, change: str, arm: Arm, sequence: int) -> None:
        row = (time.time(), json.dumps([change, arm]), sequence)
        self.db.execute("INSERT INTO policies VALUES (NULL, ?, '', ?, ?)", row)

    def add_item(self, digest: bytes, fields: str, now: float) -> int:
        """The row of that version of an item, which is added if it is new."""
        upsert = (
            "INSERT INTO items VALUES (NULL, ?1, ?2, ?3) "
            "ON CONFLICT (digest) DO UPDATE SET used = ?3 RETURNING id"
        )
        ((row,),) = self.db.execute(upsert, (digest, fields, now)).fetchall()
        return row

    def add_decisions(self, rows: Sequence[DecisionRow]) -> None:
        self.db.executemany(_INSERT_DECISION, rows)

    def event(self, id: int | str) -> list[DecisionRow]:
        """The slots of the event with that id of ours or of the caller's. An unknown one has none."""
        start = "(SELECT id FROM decisions WHERE event = ?)" if isinstance(id, str) else "?"
        rows: list[DecisionRow] = []
        with closing(
            self.db.execute(f"SELECT * FROM decisions WHERE id >= {start} ORDER BY id", (id,))
        ) as found:
            for row in map(DecisionRow._make, found):
                if row.slot != len(rows) or not (rows or id in (row.id, row.event)):
                    break
                rows.append(row)
                if row.item is None:  # only a ranking has more slots
                    break
        return rows

    def add_reward(
        self, sequence: int, id: int, now: float, value: float, *, defaulted: bool = False
    ) -> bool:
        """False if the decision has one already."""
        insert = "INSERT INTO rewards VALUES (?, ?, ?, ?, ?) ON CONFLICT (decision) DO NOTHING"
        return self.db.execute(insert, (sequence, id, now, value, defaulted)).rowcount == 1

    def hold_reward(self, id: int, key: str | None, value: float) -> bool:
        """Keep a reward for later. False if one with that key is held, or the decision is settled."""
        insert = (
            "INSERT OR IGNORE INTO held_rewards SELECT ?1, ?2, ?3 "
            "WHERE NOT EXISTS (SELECT 1 FROM rewards WHERE decision = ?1)"
        )
        return self.db.execute(insert, (id, key, value)).rowcount == 1

    def take_held_rewards(self, first: int, last: int) -> dict[int, float]:
        """Remove what is held for those decisions, and give each one's sum."""
        among = "FROM held_rewards WHERE decision BETWEEN ? AND ?"
        sums = dict(self.db.execute(f"SELECT decision, sum(value) {among} GROUP BY decision", (first, last)))
        self.db.execute(f"DELETE {among}", (first, last))
        return sums

    def active_with_held_rewards(self) -> list[int]:
        query = (
            "SELECT DISTINCT id FROM held_rewards JOIN decisions ON id = decision WHERE active ORDER BY id"
        )
        return [id for (id,) in self.db.execute(query)]

    def activate(self, first: int, last: int) -> None:
        self.db.execute("UPDATE decisions SET active = 1 WHERE id BETWEEN ? AND ?", (first, last))

    def decisions_after(self, id: int) -> closing[sqlite3.Cursor]:
        """Rows of id, time, whether it is active and whether it has a reward, read as they are asked for."""
        query = (
            "SELECT id, decisions.time, active, sequence IS NOT NULL FROM decisions "
            "LEFT JOIN rewards ON decision = id WHERE id > ? ORDER BY id"
        )
        return closing(self.db.execute(query, (id,)))

    def copy_to(self, path: Path) -> None:
        """It reads through a connection of its own, so writing can go on meanwhile."""
        if path.exists():
            raise InputError(f"{path} already exists. Choose a new name for the backup.")
        try:
            with atomic_write(path.absolute()) as file:
                with closing(database.connect(self.path, "ro")) as reader:
                    reader.execute("VACUUM INTO ?", (file.name,))
                with closing(database.connect(Path(file.name), "rw")) as copy:
                    copy.execute("INSERT OR REPLACE INTO settings VALUES ('is_backup', 1)")
        except (OSError, sqlite3.OperationalError) as error:
            raise InputError(f"{path}: cannot be written: {getattr(error, 'strerror', error)}.") from None


class _Transaction:
    """A class, since a generator would cost every decision some microseconds more."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __enter__(self) -> None:
        self._store.db.execute("BEGIN")

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        db = self._store.db
        try:
            if error is None:
                db.commit()
        except sqlite3.OperationalError as failure:
            database.raise_if_unwritable(failure, self._store.path)
            raise
        finally:
            db.rollback()  # after a commit it does nothing
        if isinstance(error, sqlite3.OperationalError):
            database.raise_if_unwritable(error, self._store.path)
