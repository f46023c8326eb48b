"""A bandit whose every decision and reward is on the disk before it is acknowledged."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from os import PathLike
from typing import Any, Literal, NoReturn, Self

from manyarms.bandits.live import retention, transfer
from manyarms.bandits.live.calls import Activate, Call, Decide, Rank, Reward, checked_name
from manyarms.bandits.live.choosing import Decision
from manyarms.bandits.live.opening import open_log
from manyarms.bandits.live.replica import Replica
from manyarms.bandits.live.status import Status
from manyarms.bandits.live.tally import Tally
from manyarms.core.paths import user_path
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.base import Policy
from manyarms_models.bandits.features import Item, as_text
from manyarms_models.bandits.items import Ranking


class Erasure(int):
    """How many events `erase` deleted.

    Attributes:
        older_knowledge: Whether the bandit also knows things that are not in the log, and that may come from
            this user: what it came with, or what it learnt from events that `keep_days` has deleted. `refit`
            removes all of that.
        other_bandits: The store's other bandits whose logs also hold the value. Erase it in each of them.
    """

    older_knowledge = False
    other_bandits: tuple[str, ...] = ()

    def __repr__(self) -> str:
        warning = ", and older knowledge may still include this user; refit() removes it"
        elsewhere = f"; erase it in the bandits {list(self.other_bandits)} too" * bool(self.other_bandits)
        return f"<{int(self)} event(s) erased and unlearnt{warning * self.older_knowledge}{elsewhere}>"

    def __str__(self) -> str:
        return repr(self) if self.older_knowledge or self.other_bandits else str(int(self))


class LiveBandit:
    """A bandit of any kind for an application: it decides now, learns later, and loses nothing in a crash.

    It is thread-safe. Processes share it as a Ray actor, or each open the same PostgreSQL store.
    The store remembers the settings from `window` to `keep_days`, so one that is left out stays as it was.

    Args:
        path: The store: an SQLite file or a `postgresql://` address. It is made if it is not there.
        initial: The bandit to copy into a new store. An existing store keeps its stored bandit.
        name: Which of the store's bandits this is.
        window: The seconds that a decision waits for its reward; `math.inf` is for ever. Default 3,600.
        default_reward: What a decision earns if no reward comes. Default 0.
        combine: With `first`, a decision's first reward other than 0 stands. With `sum`, the rewards that
            come within its window are added up.
        reward_range: The lowest and the highest reward that is accepted.
        baseline_share: The share of the users who get the caller's own order, for `status().lift`.
        keep_days: Decisions are deleted after this long. By default they are kept.
        fsync: With `False`, calls on SQLite are faster, but a power cut may lose the latest writes.

    Raises:
        InputError: If the file is no store, is open elsewhere, or is absent and there is no `initial`.
        ValueError: If an argument is out of range.
        OSError: If the database cannot be reached.

    Examples:
        >>> from manyarms import ItemBandit
        >>> with LiveBandit("shop.sqlite", ItemBandit(), window=600) as live:
        ...     ranking = live.rank({"device": "phone"}, [{"id": "boots"}, {"id": "hat"}], event_id="page-1")
        ...     live.reward(ranking.id, 1.0)
        True
    """

    def __init__(
        self,
        path: str | PathLike[str],
        initial: Policy | None = None,
        *,
        name: str = "default",
        window: float | None = None,
        default_reward: float | None = None,
        combine: Literal["first", "sum"] | None = None,
        reward_range: tuple[float, float] | None = None,
        baseline_share: float | None = None,
        keep_days: float | None = None,
        fsync: bool = True,
    ) -> None:
        given = {
            "window": window,
            "default_reward": default_reward,
            "combine": combine,
            "reward_range": reward_range,
            "baseline_share": baseline_share,
            "keep_days": keep_days,
        }
        checked_name("name", "" if name is None else name)
        log = open_log(path, name, None if initial is None else _checked_policy(initial), given)
        try:
            self._replica = Replica(log, given, fsync=bool(fsync))
        except BaseException:
            log.close()
            raise
        self._process = os.getpid()
        self._closed = False

    def decide(
        self,
        x: Any,
        allowed: Any = None,
        *,
        event_id: str | None = None,
        unit: str | int | None = None,
        defer: bool = False,
    ) -> Decision:
        """Choose an arm, and log the decision.

        Args:
            x: One context. For a `ParametricBandit`, a row for each candidate.
            allowed: The arms to choose from; all by default. The first is the baseline.
            event_id: Your own id for the event. A repeat returns the stored answer, and logs nothing.
            unit: The id of the user. By default a field of the context such as `user_id`.
            defer: Learn nothing from the event unless `activate` is called within its window.

        Returns:
            The arm, its propensity, and the id for `reward`.

        Raises:
            ValueError: If `x` or `allowed` does not fit the bandit, or another request had this `event_id`.
            OSError: If the store cannot be written.
        """
        return self._call(Decide(x, allowed, event_id, unit, bool(defer)))

    def rank(
        self,
        context: Any,
        items: Sequence[Item],
        *,
        slots: int | Sequence[Mapping[str, Any]] = 1,
        event_id: str | None = None,
        unit: str | int | None = None,
        defer: bool = False,
    ) -> Ranking:
        """Choose an item for each slot, best slot first, and log the ranking.

        Args:
            context: What is known before the decision.
            items: The candidates, each a dict with a unique `id`. Their order is the baseline.
            slots: The number of slots. Or a dict for each, with any of: its `id`, its `features`, the ids
                `excluded` from it, and the id of its `baseline`.
            event_id: Your own id for the event. A repeat returns the stored answer, and logs nothing.
            unit: The id of the user. By default a field of the context such as `user_id`.
            defer: Learn nothing from the event unless `activate` is called within its window.

        Returns:
            The chosen items, their propensities, and the id for `reward`.

        Raises:
            ValueError: If two items share an id, a slot has no item, something does not fit the bandit, or
                another request had this `event_id`.
            OSError: If the store cannot be written.
        """
        return self._call(Rank(context, items, slots, event_id, unit, bool(defer)))

    def reward(
        self,
        id: int | str,
        value: float | Mapping[Any, float],
        *,
        slot: int | str = 0,
        cost: float | Mapping[Any, float] | None = None,
        key: str | None = None,
    ) -> bool:
        """Log a reward.

        Args:
            id: The id of the decision or the ranking.
            value: What it earned. Or a dict of rewards by slot, which are logged together or not at all.
            slot: The slot's number, from 0, or its id.
            cost: What it cost, for a bandit with a `budget`. Or a dict of costs by slot. The first stands.
            key: With `combine="sum"`, an id for this reward, which makes it safe to send again.

        Returns:
            Whether the reward was counted. Repeats, and rewards that are `late` or `extra`, are not.

        Raises:
            ValueError: If the id or the slot is unknown, or the value is out of range.
            OSError: If the store cannot be written.
        """
        if not isinstance(slot, str | int) and not hasattr(slot, "__index__"):
            raise ValueError(f"slot is {slot!r}; give its number or its id.")
        values = value if isinstance(value, Mapping) else {slot: value}
        costs = {} if cost is None else cost if isinstance(cost, Mapping) else {slot: cost}
        return self._call(Reward(id, values, costs, key))

    def activate(self, id: int | str) -> bool:
        """Report that a deferred decision was shown. Rewards that came before this count too.

        Args:
            id: The id of the decision or the ranking.

        Returns:
            False if its window ended first, so that nothing is learnt from it.

        Raises:
            ValueError: If the id is unknown.
        """
        return self._call(Activate(id))

    def add_arm(self, arm: Arm) -> None:
        """Add an arm that has learnt nothing yet.

        Args:
            arm: Its name.

        Raises:
            ValueError: If the name is taken.
        """
        self._usable().change_arm("add_arm", arm)

    def remove_arm(self, arm: Arm) -> None:
        """Remove an arm. Rewards that are still to come for it are logged, but not learnt.

        Args:
            arm: Its name.

        Raises:
            ValueError: If it is unknown, or the only arm.
        """
        self._usable().change_arm("remove_arm", arm)

    def switch(self, bandit: Policy) -> None:
        """Replace the bandit with a copy of another.

        The new bandit learns from the log, starting at the first decision that still waits for its reward.

        Args:
            bandit: A bandit of any kind.

        Raises:
            ValueError: If it is no bandit.
        """
        self._usable().switch(_checked_policy(bandit))

    def erase(self, field: str, value: str | float) -> Erasure:
        """Delete the events that contain a value, and unlearn them. Other calls are not blocked.

        Args:
            field: A dotted path in contexts or items, such as `user.id`. Or `unit`, for that argument.
            value: The value of that field, alone or as an element of a list.

        Returns:
            How many events were deleted. Its `older_knowledge` says if the bandit may still know of them,
            and its `other_bandits` which of the store's other bandits hold the value.

        Raises:
            ValueError: If the value is empty, or neither text nor a number.
            OSError: If the store cannot be written. Make room, and erase it again.
        """
        if not isinstance(field, str) or not (text := as_text("value", value)):
            raise ValueError("Give a field, such as 'user.id', and the value to erase from it.")
        events, older_knowledge = self._usable().erase(field, text)
        erasure = Erasure(events)
        erasure.older_knowledge = older_knowledge
        with closing(self._replica.log.another()) as log:
            erasure.other_bandits = retention.other_holders(log, field, text)
        return erasure

    def refit(self) -> None:
        """Retrain the bandit from scratch on the current log. Other calls are not blocked.

        It loses what it had learnt from expired decisions, and before it came to this store.
        """
        self._usable().refit()

    def snapshot(self) -> Any:
        """Return a copy of the bandit in its current state.

        Returns:
            A bandit that the store no longer changes.
        """
        return self._usable().snapshot()

    def status(self) -> Status:
        """Count the decisions and their rewards, at a cost that does not grow with the log.

        Returns:
            The counts, the lift over the baseline, each arm's reward, the winner, and the spending.
        """
        replica = self._usable()
        with replica.up_to_date() as learner:
            return Status.of(replica.writer.head, learner, Tally.read(replica.log))

    def backup(self, path: str | PathLike[str]) -> None:
        """Write the whole store to a new SQLite file. Other calls are not blocked.

        Args:
            path: The new file. When opened, it skips far ahead in ids, so none collide with this store's.

        Raises:
            InputError: If it exists, or cannot be written.
        """
        with closing(self._usable().log.db.another()) as source:
            transfer.copy_to_file(source, user_path(path))

    def close(self) -> None:
        """Release the store. Nothing is lost without this, but the next opening is slower."""
        if self._process == os.getpid() and not self._closed:
            self._closed = True
            self._replica.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A LiveBandit cannot be copied. Share it as an actor: ray.remote(LiveBandit).")

    def _call(self, call: Call) -> Any:
        (result,) = self._usable().apply([call])
        if isinstance(result, Exception):
            raise result
        return result

    def _usable(self) -> Replica:
        if self._closed:
            raise ValueError(f"The LiveBandit on {self._replica.log.db.label} is closed.")
        if self._process != os.getpid():
            raise RuntimeError("A LiveBandit cannot be used after a fork. Open it in each process instead.")
        return self._replica


def _checked_policy(bandit: Any) -> Policy:
    if not isinstance(bandit, Policy):
        raise ValueError(
            f"A LiveBandit takes a bandit, such as an ItemBandit, not a {type(bandit).__name__}."
        )
    return bandit
