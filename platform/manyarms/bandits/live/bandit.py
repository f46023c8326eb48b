"""A bandit whose every decision and reward is written down before it is acknowledged."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from manyarms.bandits.live import policies
from manyarms.bandits.live.decisions import Decider, Decision, Request
from manyarms.bandits.live.ids import checked_id, find_event, slot_of
from manyarms.bandits.live.opening import open_ledger
from manyarms.bandits.live.totals import Status
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.features import Item, as_text
from manyarms_models.bandits.items import Ranking

__all__ = ["Decision", "LiveBandit", "Status"]


class LiveBandit:
    """A bandit of any kind for an application: it decides now, learns later, and forgets nothing in a crash.

    Threads may share one, and `ray.remote(LiveBandit)` shares it between processes. The store remembers the
    settings from `window` to `keep_days`, so one that is left out stays as it was.

    Args:
        path: The store, an SQLite file. It is made if it is not there.
        initial: The bandit that a new store starts with a copy of. An existing store goes on with its own.
        window: The seconds that a decision waits for its reward; `math.inf` is for ever. At first 3,600.
        default_reward: What a decision earns that waited in vain. At first 0.
        combine: With `first`, a decision's first reward stands and is learnt at once. With `sum`, its rewards
            are added up and learnt when its window ends.
        reward_range: The lowest and the highest reward that is accepted.
        baseline_share: The share of the traffic that gets the caller's own order, for `status().lift`.
        keep_days: Decisions are deleted after this long. At first they are kept.
        fsync: Flush every call to the disk, so that a power cut loses nothing either.

    Raises:
        InputError: If the file is no store, is open elsewhere, or is absent and there is no `initial`.
        ValueError: If an argument is out of range.

    Example:
        >>> from manyarms import ItemBandit
        >>> with LiveBandit("shop.sqlite", ItemBandit(), window=600) as live:
        ...     ranking = live.rank({"device": "phone"}, [{"id": "boots"}, {"id": "hat"}], event_id="page-1")
        ...     live.reward(ranking.id, 1.0)
        True
    """

    def __init__(
        self,
        path: str | PathLike[str],
        initial: policies.AnyBandit | None = None,
        *,
        window: float | None = None,
        default_reward: float | None = None,
        combine: Literal["first", "sum"] | None = None,
        reward_range: tuple[float, float] | None = None,
        baseline_share: float | None = None,
        keep_days: float | None = None,
        fsync: bool = False,
    ) -> None:
        given = {
            "window": window,
            "default_reward": default_reward,
            "combine": combine,
            "reward_range": reward_range,
            "baseline_share": baseline_share,
            "keep_days": keep_days,
        }
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._closed = False
        first = None if initial is None else policies.copy_of(initial)
        self._ledger = open_ledger(Path(path), first, given, fsync=fsync, now=time.time())
        self._decider = Decider(self._ledger)

    def decide(
        self, x: Any, allowed: Any = None, *, event_id: str | None = None, defer: bool = False
    ) -> Decision:
        """Choose an arm, and log the decision.

        Args:
            x: One context. For a `ParametricBandit`, a row for each candidate.
            allowed: The arms to choose from; all by default. The first is the baseline.
            event_id: Your own id for it. A repeated one gives the stored answer, and logs nothing.
            defer: It teaches nothing unless `activate` is called within its window.

        Returns:
            The arm, its propensity, and the id for `reward`.

        Raises:
            ValueError: If `x` does not fit the bandit, or `allowed` has an unknown arm or none.
            OSError: If the store cannot be written.
        """
        with self._lock:
            return self._decider.decide(
                x, allowed, Request(self._catch_up(), checked_id(event_id), bool(defer))
            )

    def rank(
        self,
        context: Any,
        items: Sequence[Item],
        *,
        slots: int | Sequence[Mapping[str, Any]] = 1,
        event_id: str | None = None,
        defer: bool = False,
    ) -> Ranking:
        """Choose an item for each slot, best slot first, and log the ranking.

        Args:
            context: What is known before the decision.
            items: The candidates, each a dict with a unique `id`. Their order is the baseline.
            slots: How many. Or a dict for each, with any of: its `id`, its `features`, the ids that are
                `excluded` from it, and the id of its `baseline`.
            event_id: Your own id for it. A repeated one gives the stored answer, and logs nothing.
            defer: It teaches nothing unless `activate` is called within its window.

        Returns:
            The chosen items, their propensities, and the id for `reward`.

        Raises:
            ValueError: If two items share an id, a slot has no item, or something does not fit the bandit.
            OSError: If the store cannot be written.
        """
        with self._lock:
            request = Request(self._catch_up(), checked_id(event_id), bool(defer))
            return self._decider.rank(context, items, slots, request)

    def reward(
        self,
        id: int | str,
        value: float | Mapping[Any, float],
        *,
        slot: int | str = 0,
        key: str | None = None,
    ) -> bool:
        """Log a reward.

        Args:
            id: The decision's or the ranking's.
            value: What it earned. Or a dict of rewards by slot, which are logged together or not at all.
            slot: The slot's number, from 0, or its id.
            key: With `combine="sum"`, an id for this reward, which makes it safe to send again.

        Returns:
            False if it does not count: the decision has its reward, its window is over, or the key is known.

        Raises:
            ValueError: If the id or the slot is unknown, or the value is out of range.
            OSError: If the store cannot be written.
        """
        with self._lock:
            now = self._catch_up()
            ledger = self._ledger
            event = find_event(ledger.store, id)
            rewards = [
                (slot_of(event, at), ledger.options.checked_reward(reward, ledger.bandit.limit))
                for at, reward in (value.items() if isinstance(value, Mapping) else [(slot, value)])
            ]
            return ledger.reward(rewards, checked_id(key, "key"), now)

    def activate(self, id: int | str) -> bool:
        """Say that a deferred decision was shown. Rewards that came before this count too.

        Args:
            id: The decision's or the ranking's.

        Returns:
            False if its window ended first, so that it teaches nothing.

        Raises:
            ValueError: If the id is unknown.
        """
        with self._lock:
            now = self._catch_up()
            return self._ledger.activate(find_event(self._ledger.store, id), now)

    def add_arm(self, arm: Arm) -> None:
        """Add an arm that knows nothing.

        Args:
            arm: Its name.

        Raises:
            ValueError: If the name is taken.
        """
        with self._lock:
            self._catch_up()
            self._ledger.change_arm("add_arm", arm)

    def remove_arm(self, arm: Arm) -> None:
        """Remove an arm. Rewards that are still to come for it are logged, but not learnt.

        Args:
            arm: Its name.

        Raises:
            ValueError: If it is unknown, or the only arm.
        """
        with self._lock:
            self._catch_up()
            self._ledger.change_arm("remove_arm", arm)

    def switch(self, bandit: policies.AnyBandit) -> None:
        """Go on with a copy of another bandit, in the same log. It learns the rewards that are to come.

        Args:
            bandit: Of any kind.

        Raises:
            ValueError: If it is no bandit.
        """
        successor = policies.copy_of(bandit)
        with self._lock:
            self._catch_up()
            self._ledger.options.require_default_within(successor.limit)
            self._ledger.replace(successor)

    def erase(self, field: str, value: str | float) -> int:
        """Remove a value from every file of the store, with the events that hold it. Other calls wait.

        The bandit keeps the sums that those events went into, until `refit`. Backups keep everything.

        Args:
            field: A dotted path in contexts or items, such as `user.id`.
            value: What stands there, alone or in a list.

        Returns:
            How many events were deleted.

        Raises:
            ValueError: If the value is empty, or neither text nor a number.
            OSError: If the disk has no room to rewrite the store. Make room, and erase it again.
        """
        if not isinstance(field, str) or not (text := as_text("value", value)):
            raise ValueError("Give a field, such as 'user.id', and the value to erase from it.")
        with self._lock:
            self._catch_up()
            self._decider.forget_items()
            return self._ledger.erase(field, text)

    def refit(self) -> None:
        """Start the bandit afresh, and teach it the log as it is now. Other calls wait.

        It loses what it had learnt from erased or expired decisions, and before it came to this store.
        """
        with self._lock:
            self._catch_up()
            self._ledger.refit()

    def snapshot(self) -> Any:
        """Copy the bandit as it stands.

        Returns:
            A bandit that the store no longer changes.
        """
        with self._lock:
            self._catch_up()
            return policies.copy_of(self._ledger.bandit)

    def status(self) -> Status:
        """Count the decisions and their rewards, at a cost that does not grow with the log.

        Returns:
            The counts, the arms, and the lift over the baseline.
        """
        with self._lock:
            self._catch_up()
            return self._ledger.totals.status(getattr(self._ledger.bandit, "arms", ()))

    def backup(self, path: str | PathLike[str]) -> None:
        """Write the store as it stands to a new file, while deciding goes on.

        Args:
            path: The new file. Once it is opened, its ids go on far beyond any that this store can give.

        Raises:
            InputError: If it exists, or cannot be written.
        """
        with self._lock:
            self._catch_up()
        self._ledger.store.copy_to(Path(path))

    def close(self) -> None:
        """Release the store. Nothing is lost without this, but the next opening is slower."""
        if self._process != os.getpid():
            return
        with self._lock:
            if not self._closed:
                try:
                    self._catch_up()
                    self._ledger.save(closing=True)
                finally:
                    self._closed = True
                    self._ledger.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A LiveBandit cannot be copied. Share it as an actor: ray.remote(LiveBandit).")

    def _catch_up(self) -> float:
        """Do what has fallen due, as every call does first. Gives the time."""
        if self._closed:
            raise ValueError(f"The LiveBandit on {self._ledger.store.path} is closed.")
        if self._process != os.getpid():
            raise RuntimeError("A LiveBandit cannot be used after a fork. Share it as a Ray actor.")
        now = time.time()
        self._ledger.catch_up(now)
        return now
