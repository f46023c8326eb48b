"""The write transactions of one process on one bandit's log."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from manyarms.bandits.live.clocks import StoreClock
from manyarms.bandits.live.decision_log import DecisionLog
from manyarms.bandits.live.ledger import Ledger
from manyarms.bandits.live.records import Head
from manyarms.bandits.live.tally import Tally
from manyarms_models.bandits.arms import Arm

_SECONDS_BETWEEN_HEARTBEATS = 60


class Writer:
    """Runs write transactions on a log, and caches its head row and clock. It is not thread-safe."""

    def __init__(self, log: DecisionLog) -> None:
        self.log = log
        self._head: Head | None = None
        self._clock = StoreClock(self.head.clocks)
        self._was_down = True
        self._due = -math.inf

    @property
    def head(self) -> Head:
        if self._head is None:
            self._head = self.log.head()
        return self._head

    def refresh(self) -> None:
        """Reload the head row, to see what other processes have written."""
        if self.log.db.shared:
            self._head = None
            with self._noting_outage():
                self._head = self.log.head()

    def now(self) -> float:
        """Read the store's clock."""
        return self._clock.read(self.head.clocks)

    @contextmanager
    def writing(self, *, flush: bool = True) -> Iterator[Ledger]:
        """Begin a transaction and yield its ledger. Changes to the ledger and its head commit atomically."""
        log = self.log
        head, self._head = self._head, None
        with self._noting_outage(), log.db.writing(flush=flush):
            if head is None or log.db.shared:
                head = log.lock_head()
            now = self._clock.read(head.clocks)
            if self._was_down:
                head.clocks = head.clocks.after_outage(now, head.options.wait)
            head.clocks = head.clocks.advanced(now, self._clock.wall)
            ledger = Ledger(log, head, now)
            yield ledger
            ledger.write()
            log.write_head(head)
        self._head = head
        self._was_down = False
        ledger.committed()

    def settle(self, patience: float = 0.0) -> None:
        """Close expired reward windows and write a heartbeat, if that is overdue by `patience` seconds."""
        while self.now() >= self._due + patience:
            with self.writing(flush=False) as ledger:
                due = ledger.settle()
            heartbeat = 1 if self.log.db.shared else _SECONDS_BETWEEN_HEARTBEATS
            self._due = min(due, ledger.now + heartbeat) if due > ledger.now else -math.inf

    def count(self, arms: Sequence[Arm]) -> None:
        """Bring the sums behind the intervals up to date."""
        if Tally.is_needed(self.head, arms):
            with self.writing(flush=False) as ledger:
                Tally.read(self.log).catch_up(self.log, ledger.head, arms, ledger.now, save=True)

    @contextmanager
    def _noting_outage(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._was_down = True
            raise
