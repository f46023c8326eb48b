"""One process's side of a live bandit: it answers calls, and keeps its model in step with the log.

With SQLite there is one replica. With PostgreSQL there may be many: the one that holds the lock learns and
publishes a snapshot every few seconds, and the others load it.

Calls take turns on `lock`. Long work, such as learning the whole log again, is done on a second connection
while the old model goes on answering.
"""

import functools
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from manyarms.bandits.live import retention
from manyarms.bandits.live.calls import Call, Decide, Rank
from manyarms.bandits.live.choosing import Chooser, Draft
from manyarms.bandits.live.decision_log import DecisionLog
from manyarms.bandits.live.learner import Learner, arms_of
from manyarms.bandits.live.ledger import Ledger
from manyarms.bandits.live.progress import Progress
from manyarms.bandits.live.records import COPY_ID_GAP, SECONDS_A_DAY, WAITING, Head
from manyarms.bandits.live.tally import Tally
from manyarms.bandits.live.writer import Writer
from manyarms.errors import RunError
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.base import Policy
from manyarms_models.bandits.features import ItemCache

logger = logging.getLogger(__name__)

_CHANGES_BETWEEN_SNAPSHOTS = 10_000
_DECISIONS_BETWEEN_COUNTS = 2000
_SECONDS_BETWEEN_PUBLICATIONS = 1.0
_SECONDS_BETWEEN_UPKEEP = 0.25
_SECONDS_BETWEEN_PURGES = 3600
_LEARNT_PER_TURN = 256
_ERASED_PER_TURN = 50
_UNFLUSHED_ID_GAP = 10**6


class Replica:
    """Threads may share one.

    Attributes:
        lock: Guards the writer and the learner.
        failure: Why the latest upkeep in the background failed, if it did.
    """

    def __init__(self, log: DecisionLog, given: dict[str, Any], *, fsync: bool) -> None:
        self.lock = threading.Lock()
        self.failure: Exception | None = None
        self.log = log
        self.writer = Writer(log)
        self._fsync = fsync or log.db.shared
        self._waiting: dict[int, tuple[Sequence[Call], list[Any]]] = {}  # by thread, with room for results
        self._committer: int | None = None  # the thread that is committing them
        self._turn = threading.Condition()
        self._long_work = threading.RLock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._leads = not log.db.shared
        self._purge_due = self._publication_due = -math.inf
        self._counted = 0
        self._load(log)
        self._configure(given)
        self._chooser = Chooser(self.writer.head, shared=log.db.shared)
        if log.db.shared:
            self._leads = log.db.try_lock(log.prefix)
            self.start_upkeep()

    @property
    def learnt_up_to(self) -> int:
        """The sequence number of the last outcome that the model has read."""
        return self._learner.progress.sequence

    def apply(self, calls: Sequence[Call]) -> list[Any]:
        """Return each call's result or exception. The calls of all threads that wait share one commit."""
        self._maintain_inline()
        results: list[Any] = []
        thread = threading.get_ident()
        self._waiting[thread] = (calls, results)
        try:
            with self._turn:
                self._turn.wait_for(lambda: results or self._committer in (None, thread))
                self._committer = self._committer if results else thread
            if self._committer == thread:
                with self.lock:
                    self._answer_waiting()
        finally:
            self._waiting.pop(thread, None)  # so that no other thread commits a call that Ctrl-C interrupted
            if self._committer == thread:
                with self._turn:
                    self._committer = None
                    self._turn.notify_all()
        if not results:
            raise RunError("Another thread was interrupted while committing this call, which may be logged.")
        return results

    @contextmanager
    def up_to_date(self) -> Iterator[Learner]:
        """Hold the lock, with all that is due learnt and counted. It works on a full disk too."""
        self._maintain_inline()
        with self.lock:
            self.writer.refresh()
            with suppress(OSError):
                self.writer.settle()
            self._learn()
            with suppress(OSError):
                self.writer.count(self._learner.arms)
            yield self._learner

    def snapshot(self) -> Policy:
        """Copy the policy. While it is being replaced, wait for its successor."""
        if self._is_outdated():
            self._reload()
        with self.up_to_date() as learner:
            return learner.policy.copy()

    def change_arm(self, change: str, arm: Arm) -> None:
        """Do `add_arm` or `remove_arm`. Only the change is written, whatever the size of the bandit."""
        with self._changing() as (learner, head):
            learner.change_arms(self.log, head.policy)
            learner.change_arm(change, arm)
            self._interrupted = True  # the model is ahead of the log until the commit
            self.log.add_policy(head, change=(change, arm if isinstance(arm, str) else int(arm)))
            learner.version = head.policy

    def switch(self, policy: Policy) -> None:
        """Replace the bandit with one that learns the log from the first decision that still waits."""
        with self._changing() as (learner, head):
            head.options.updated({}, policy.limit)
            states = self.log.count_states(head.settled + 1, head.next_id, head.sequence)
            waits = WAITING in states and head.options.wait < math.inf
            progress = Progress(states[WAITING][1] - 1 if waits else head.next_id - 1, head.sequence)
            self.log.add_policy(head, arms_of(policy))
            self._restart_from(Learner(policy, progress, head.policy, learner.skipped), head)
        self._reload()

    def refit(self) -> None:
        """Replace the bandit with one that has learnt only the log."""
        with self._changing() as (learner, head):
            self._restart_from(Learner(learner.policy.blank(), Progress(), learner.version), head)
        self._reload()

    def erase(self, field: str, value: str) -> tuple[int, bool]:
        """Remove a value. Return how many events went, and whether the bandit knows more than its log.

        The events go in short transactions, so that other calls can come between them.
        """
        with self._long_work, closing(self.log.another()) as aside:
            found = retention.find(aside, aside.head(), field, value)
            remaining = iter(found.events.items())
            while events := dict(islice(remaining, _ERASED_PER_TURN)):
                with self.lock, self.writer.writing(flush=False) as ledger:
                    retention.erase_events(self.log, ledger.head, events)
                time.sleep(0.001)  # let waiting calls have the lock
            with self._changing() as (_, head):
                base = Learner.load(self.log, "base")
                base.policy.forget_category(field, value)
                retention.erase_items_and_users(self.log, head, found)
                self._restart_from(base, head)
                self._chooser.items = ItemCache()
            self._reload()
            aside.db.scrub(retention.as_stored(value))
        return len(found.events), base.policy.learnt > 0

    def start_upkeep(self) -> None:
        """Learn, end windows, publish and purge in a background thread, also while no call comes."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_upkeep, name="manyarms-upkeep", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()
        try:
            with suppress(OSError), self._long_work, self.up_to_date(), self.writer.writing() as ledger:
                ledger.head.id_gap = 0
                if self._leads and self._learner.unsaved:
                    self._publish(ledger)
        finally:
            self.log.close()

    @contextmanager
    def _changing(self) -> Iterator[tuple[Learner, Head]]:
        """Begin a transaction that changes the bandit itself."""
        with self._long_work:
            self._reload()
            with self.up_to_date() as learner:
                with self.writer.writing() as ledger:
                    if ledger.head.epoch != self._epoch:
                        raise RunError("Another replica has just replaced the bandit. Try again.")
                    yield learner, ledger.head
                self._interrupted = False

    def _configure(self, given: dict[str, Any]) -> None:
        """Change the options that were given, and skip the ids that may have been given out before."""
        with self.writer.writing() as ledger:
            head = ledger.head
            old = head.options
            head.options = old.updated(given, self._learner.policy.limit)
            if head.id_gap == COPY_ID_GAP:  # by the time and by chance, also past the ids of other copies
                head.next_id = max(head.next_id, int(time.time() * 1e6)) + secrets.randbelow(COPY_ID_GAP)
            head.next_id += head.id_gap
            head.id_gap = 0 if self._fsync else _UNFLUSHED_ID_GAP
            if (old.combine, head.options.combine) == ("sum", "first"):
                ledger.release_sums()
            if head.options.baseline_share != old.baseline_share:
                tally = Tally.read(self.log)
                tally.restart_lift(head)
                tally.write(self.log)

    def _answer_waiting(self) -> None:
        group = [waiting for thread in list(self._waiting) if (waiting := self._waiting.pop(thread, None))]
        answers = iter(self._answer([call for calls, _ in group for call in calls]))
        for calls, results in group:
            results += islice(answers, len(calls))

    def _answer(self, calls: Sequence[Call]) -> list[Any]:
        """Commit calls together. If one of them fails the transaction, commit each alone."""
        try:
            if any(isinstance(call, Decide | Rank) for call in calls):
                self._keep_up(limit=None if self._thread is None else _LEARNT_PER_TURN + 2 * len(calls))
            return self._commit(calls, [self._draft(call) for call in calls])
        except Exception as error:
            if len(calls) == 1 or isinstance(error, OSError):
                return [error] * len(calls)
        return [result for call in calls for result in self._answer([call])]

    def _draft(self, call: Call) -> Draft | ValueError | None:
        if not isinstance(call, Decide | Rank):
            return None
        try:
            return self._chooser.draft(call, self._learner, self.writer.head)
        except ValueError as error:
            return error

    def _commit(self, calls: Sequence[Call], drafts: Sequence[Draft | ValueError | None]) -> list[Any]:
        with self.writer.writing(flush=self._fsync) as ledger:
            return ledger.apply(calls, drafts, self._learner.policy)

    def _keep_up(self, limit: int | None) -> bool:
        """Do the leader's routine work, under the lock. Return whether there is more to learn."""
        if self._interrupted:
            self._load(self.log)
        if not self._leads:
            return False
        writer = self.writer
        writer.settle(patience=1.0)
        more = self._learn(limit)
        if writer.head.next_id + writer.head.settled >= self._counted + _DECISIONS_BETWEEN_COUNTS:
            writer.count(self._learner.arms)
            self._counted = writer.head.next_id + writer.head.settled
        if self.log.db.shared:
            due = self._learner.unsaved and time.monotonic() >= self._publication_due
        else:
            due = self._learner.unsaved >= _CHANGES_BETWEEN_SNAPSHOTS
        if due:
            began = time.monotonic()
            with writer.writing(flush=False) as ledger:
                self._publish(ledger)
            # A large model is published less often, so that writing it takes at most a tenth of the time.
            self._publication_due = began + max(
                _SECONDS_BETWEEN_PUBLICATIONS, 10 * (time.monotonic() - began)
            )
        return more

    def _learn(self, limit: int | None = None) -> bool:
        if self._interrupted:  # such as by Ctrl-C, in the middle of an update
            self._load(self.log)
        if self._epoch != self.writer.head.epoch:
            return False
        self._interrupted = True
        try:
            more = self._learner.catch_up(self.log, self.writer.head, self.writer.now(), limit)
        except OSError:  # a query failed, between two updates
            self._interrupted = False
            raise
        self._interrupted = False
        return more

    def _publish(self, ledger: Ledger) -> None:
        if ledger.head.epoch == self._epoch and not self._interrupted:
            self.log.write_snapshot("current", *self._learner.packed())
            ledger.head.published += 1
            self._published = ledger.head.published
            self._learner.unsaved = 0

    def _restart_from(self, base: Learner, head: Head) -> None:
        """Make every replica learn the log again from this bandit. A kill after the commit loses nothing."""
        self.log.write_snapshot("base", *base.packed())
        self.log.delete_snapshot("current")
        head.epoch += 1

    def _load(self, log: DecisionLog) -> None:
        with log.db.reading():
            head = log.head()
            learner = Learner.load(log, "current", "base")
        self._install(learner, head)

    def _install(self, learner: Learner, head: Head) -> None:
        self._learner = learner
        self._epoch = head.epoch
        self._published = head.published
        self._interrupted = False

    def _reload(self) -> None:
        """If the model no longer holds, learn it again from the stored one. Calls go on with the old one."""
        with self._long_work:
            while self._is_outdated():
                with closing(self.log.another()) as aside, aside.db.reading():
                    head = aside.head()
                    learner = Learner.load(aside, "current", "base")
                    learner.catch_up(aside, head, head.clocks.clock)
                if self._thread is not None:
                    learner.policy.warm_up()
                with self.lock, self.writer.writing() as ledger:
                    if (ledger.head.epoch, ledger.head.deletions) == (head.epoch, head.deletions):
                        self._install(learner, head)
                        self._publish(ledger)

    def _is_outdated(self) -> bool:
        with self.lock:
            self.writer.refresh()
            return self._epoch != self.writer.head.epoch

    def _follow(self, aside: DecisionLog) -> None:
        """Load the snapshot that the leader has published."""
        with aside.db.reading():
            head = aside.head()
            learner = Learner.load(aside, "current", "base")
            learner.change_arms(aside, head.policy)
        if type(learner.policy) is not type(self._learner.policy) or head.epoch != self._epoch:
            learner.policy.warm_up()
        with self.lock:
            self._install(learner, head)

    def _maintain_inline(self) -> None:
        """Do the long work that is due, if there is no background thread and no other call is doing it."""
        if self._thread is None and self._long_work.acquire(blocking=False):
            try:
                with suppress(OSError):
                    self._reload()
                    self._purge()
            finally:
                self._long_work.release()

    def _purge(self) -> None:
        """Delete the decisions that are past `keep_days`. The base snapshot learns them first."""
        with self.lock:
            keep = self.writer.head.options.keep_days * SECONDS_A_DAY
            if keep == math.inf or self.writer.now() < self._purge_due:
                return
            self._purge_due = self.writer.now() + min(_SECONDS_BETWEEN_PURGES, keep / 10)
        with self._long_work, closing(self.log.another()) as aside:
            while self._purge_batch(aside):
                pass

    def _purge_batch(self, aside: DecisionLog) -> bool:
        with self.up_to_date() as learner, self.writer.writing(flush=False) as ledger:
            head = replace(ledger.head)
            learnt = learner.progress.cursor
        last = learnt if head.options.wait == math.inf else min(learnt, head.settled)
        if (expired := retention.last_expired(aside, head, last)) is None:
            return False
        base = Learner.load(aside, "base")
        base.learn_up_to(aside, head, expired)
        snapshot = base.packed()
        with self.lock, self.writer.writing() as ledger:
            if (ledger.head.epoch, ledger.head.deletions) != (self._epoch, head.deletions):
                return False
            self.log.write_snapshot("base", *snapshot)
            self._publish(ledger)
            retention.purge(self.log, ledger.head, expired, ledger.now)
        return True

    def _run_upkeep(self) -> None:
        with ExitStack() as stack:
            aside = functools.cache(lambda: stack.enter_context(closing(self.log.another())))
            while not self._stopping.wait(_SECONDS_BETWEEN_UPKEEP):
                try:
                    self._upkeep(aside)
                    self.failure = None
                except Exception as error:
                    if self.failure is None:
                        logger.warning("%s", error, exc_info=not isinstance(error, OSError))
                    self.failure = error

    def _upkeep(self, aside: Callable[[], DecisionLog]) -> None:
        with self.lock:
            self.writer.refresh()
            self._leads = self.log.db.try_lock(self.log.prefix)
            head = self.writer.head
            if head.epoch == self._epoch and not self._leads:
                self._learner.change_arms(self.log, head.policy)
        while not self._stopping.is_set():
            with self.lock:
                if not self._keep_up(_LEARNT_PER_TURN):
                    break
            time.sleep(0.001)  # let waiting calls have the lock
        if self._long_work.acquire(blocking=False):
            try:
                if head.published > self._published:
                    self._follow(aside())
                elif self._leads and head.epoch > self._epoch:
                    self._reload()
                elif self._leads:
                    self._purge()
            finally:
                self._long_work.release()
