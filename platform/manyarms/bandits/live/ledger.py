"""Keeping a bandit in step with its log: rewards, windows, snapshots and retention.

The log is the truth. The bandit is its last snapshot plus all that was logged since, and learns a new reward
by reading it back, just as it does after a crash.
"""

import hashlib
import logging
import math
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from manyarms.bandits.live import policies, queries, retention
from manyarms.bandits.live.options import Options
from manyarms.bandits.live.store import DecisionRow, Store
from manyarms.bandits.live.totals import Totals
from manyarms.errors import WriteError
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.named import Bandit

logger = logging.getLogger(__name__)

_REWARDS_BETWEEN_SNAPSHOTS = 10_000
_IDS_RESERVED = 100_000
_BACKUP_ID_GAP = 2**40
_DEFAULTS_PER_BATCH = 1000
_SECONDS_A_DAY = 86_400


class Ledger:
    """A store's state in memory. It is not thread-safe, and every use begins with `catch_up`.

    Attributes:
        bandit: It has learnt every logged reward.
        policy: The row in `policies` that new decisions belong to.
        totals: The counts.
    """

    def __init__(self, store: Store, options: Options, now: float) -> None:
        self.store = store
        self.options = options
        settings = queries.read_settings(store.db)
        self._next_id = self._reserved = settings["next_id"]
        self._due = -math.inf  # no decision's window ends before this
        self._purge_due = -math.inf
        self._load()
        options.require_default_within(self.bandit.limit)
        if options.combine == "first" and settings.get("combine") == "sum":
            self._release_sums(now)
        changes = options.as_settings()
        if settings.get("is_backup"):
            # Beyond the original's ids, and by the clock and by chance beyond those of other restored copies.
            start = max(self._next_id, int(now * 1e6)) + _BACKUP_ID_GAP + secrets.randbelow(_BACKUP_ID_GAP)
            self._next_id = self._reserved = start
            changes |= {"next_id": start, "is_backup": 0}
        with store.flushed():
            store.set(changes)
            if options.baseline_share != Options.read(settings).baseline_share:
                self.totals.restart_comparison()
                self._write_snapshot(self.bandit)

    def catch_up(self, now: float) -> None:
        """Do what has fallen due."""
        if not self._in_step:
            self._load()
        while now >= self._due:
            self._settle(now)
        while now >= self._purge_due:
            self._purge(now)
        if self._unsaved >= _REWARDS_BETWEEN_SNAPSHOTS:
            self.save()

    def new_ids(self, count: int) -> int:
        """The first of that many. Ids are reserved on disk, so that none is given twice after a power cut."""
        if self._next_id + count > self._reserved:
            with self.store.flushed():
                self.store.set({"next_id": self._next_id + _IDS_RESERVED})
            self._reserved = self._next_id + _IDS_RESERVED
        self._next_id += count
        return self._next_id - count

    def uniform(self, id: int, purpose: bytes = b"") -> float:
        """Keyed by the bandit's seed and the id, so that no random state needs writing down."""
        digest = hashlib.blake2b(id.to_bytes(8), digest_size=8, key=self._key, person=purpose).digest()
        return (int.from_bytes(digest) >> 12) / 2**52

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction, which the bandit then catches up with. If anything comes between, it is reloaded."""
        self._in_step = False
        self._written = self._sequence
        try:
            with self.store.transaction():
                yield
        except WriteError:  # nothing was written
            self._in_step = True
            raise
        if self._written > self._sequence:
            for reward in queries.rewards_after(self.store.db, self._sequence):
                self._learn(reward)
        self._in_step = True

    def reward(self, rewards: Sequence[tuple[DecisionRow, float]], key: str | None, now: float) -> bool:
        """Log rewards for slots of one event. Gives whether any counts."""
        summed = self.options.combine == "sum"
        counted = False
        with self.writing():
            for row, value in rewards:
                if row.active and not summed:
                    counted |= self._add_reward(row.id, now, value)
                elif row.id > self._settled:
                    counted |= self.store.hold_reward(row.id, key if summed else "", value)
        return counted

    def activate(self, event: Sequence[DecisionRow], now: float) -> bool:
        """Gives whether the event is active now."""
        first = event[0]
        if first.active or first.id <= self._settled:
            return bool(first.active)
        with self.writing():
            self.store.activate(first.id, event[-1].id)
            if self.options.combine == "first":
                for id, value in self.store.take_held_rewards(first.id, event[-1].id).items():
                    self._add_reward(id, now, value)
        self.totals.activate(first.id, len(event), first.baseline)
        return True

    def change_arm(self, change: str, arm: Arm) -> None:
        """`add_arm` or `remove_arm`. Only the change is written, whatever the size of the bandit."""
        if not isinstance(self.bandit, Bandit):
            raise ValueError(f"A {type(self.bandit).__name__} has no arms. Give `rank` the items on offer.")
        self._in_step = False
        try:
            getattr(self.bandit, change)(arm)
        except ValueError:  # it is as it was
            self._in_step = True
            raise
        with self.store.flushed():
            self.store.add_arm_change(change, arm if isinstance(arm, str) else int(arm), self._sequence)
        self.policy = queries.latest_policy(self.store.db)
        self._unsaved += 1
        self._in_step = True

    def replace(self, successor: policies.AnyBandit) -> None:
        """Make this the bandit that later decisions and rewards belong to."""
        self._in_step = False
        with self.store.flushed():
            self.store.add_policy(successor)
            self._write_snapshot(successor)
        self._load()

    def refit(self) -> None:
        """Replace the bandit with one that has learnt only the rewards that are in the log."""
        successor = policies.untrained(self.bandit)
        for reward in queries.rewards_after(self.store.db, 0):
            policies.teach(successor, reward, may_not_fit=reward.policy != self.policy)
        self.replace(successor)

    def erase(self, field: str, value: str) -> int:
        """Remove a value from the log and the bandit's categories. Gives the events that went with it."""
        self._in_step = False
        with self.store.flushed():
            events = retention.erase(self.store, field, value, self.totals)
            self._write_snapshot(retention.without_category(self.bandit, field, value))
        self._load()
        retention.rewrite_files(self.store)
        return events

    def save(self, *, closing: bool = False) -> None:
        with self.store.flushed():
            self._write_snapshot(self.bandit)
            if closing:  # the ids that were reserved and not used are free again
                self.store.set({"next_id": self._next_id})
        self._unsaved = 0

    def _write_snapshot(self, bandit: policies.AnyBandit) -> None:
        self.store.save(bandit, self._sequence, self.totals)
        self.store.set({"settled": self._settled})

    def _load(self) -> None:
        db = self.store.db
        settings = queries.read_settings(db)
        self.bandit: policies.AnyBandit
        self.bandit, self._sequence = queries.read_snapshot(db, self.store.path)
        self.totals = Totals.read(db)
        self._settled = settings["settled"]  # every decision up to this id is past its window
        self._due = -math.inf
        self._key = hashlib.sha256(repr(self.bandit.rng.bit_generator.state).encode()).digest()
        self._unsaved = 0
        self.policy = settings.get("snapshot_policy") or queries.latest_policy(db)
        changes = deque(queries.arm_changes(db, self.policy))
        for reward in queries.rewards_after(db, self._sequence):
            while changes and changes[0][0] < reward.sequence:
                self._repeat_change(*changes.popleft()[1:])
            self._learn(reward)
        for _, change, arm in changes:
            self._repeat_change(change, arm)
        self._in_step = True

    def _repeat_change(self, change: str, arm: Arm) -> None:
        getattr(self.bandit, change)(arm)
        self.policy += 1
        self._unsaved += 1

    def _learn(self, reward: queries.LoggedReward) -> None:
        if not policies.teach(self.bandit, reward, may_not_fit=reward.policy != self.policy):
            self.totals.skipped += 1
            logger.info("Decision %d's reward is not learnt: its arm or its features are gone.", reward.id)
        self.totals.add_reward(reward)
        self._sequence = reward.sequence
        self._unsaved += 1

    def _add_reward(self, id: int, now: float, value: float, *, defaulted: bool = False) -> bool:
        added = self.store.add_reward(self._written + 1, id, now, value, defaulted=defaulted)
        self._written += added
        return added

    def _release_sums(self, now: float) -> None:
        """Rewards are no longer added up, so the sums so far stand."""
        with self.writing():
            for id in self.store.active_with_held_rewards():
                self._add_reward(id, now, self.store.take_held_rewards(id, id)[id])

    def _settle(self, now: float) -> None:
        """Give some of the decisions whose window has ended their sum or the default, oldest first."""
        window = self.options.window
        if window < math.inf:  # no decision is deleted before it is learnt
            window = min(window, self.options.keep_days * _SECONDS_A_DAY)
        unanswered: list[tuple[int, bool]] = []
        settled = self._settled
        due = now + window
        with self.store.decisions_after(settled) as decisions:
            for id, made, active, answered in decisions:
                if made + window > now or len(unanswered) == _DEFAULTS_PER_BATCH:
                    due = made + window
                    break
                settled = id
                if not answered:
                    unanswered.append((id, active))
        if unanswered:
            with self.writing():
                held = self.store.take_held_rewards(self._settled + 1, settled)
                for id, active in unanswered:
                    if active:
                        value = held.get(id, self.options.default_reward)
                        self._add_reward(id, now, value, defaulted=id not in held)
        self._settled = settled
        self._due = due

    def _purge(self, now: float) -> None:
        """Delete some of the decisions that are past `keep_days`. The bandit keeps what it learnt of them."""
        cutoff = now - self.options.keep_days * _SECONDS_A_DAY
        if (last := retention.last_expired(self.store, cutoff)) is None:
            self._purge_due = now + min(retention.INTERVAL_SECONDS, (now - cutoff) / 10)
            return
        self._in_step = False
        with self.store.flushed():
            retention.purge(self.store, last, cutoff, self.totals)
            self._write_snapshot(self.bandit)
        self._unsaved = 0
        self._in_step = True
