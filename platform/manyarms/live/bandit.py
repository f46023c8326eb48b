"""A bandit whose every decision and reward is written down before it is acknowledged."""

import hashlib
import logging
import math
import os
import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from manyarms.errors import InputError
from manyarms.live import contexts
from manyarms.live.database import blaming_store
from manyarms.live.store import Played, Store
from manyarms_models import checks
from manyarms_models.arms import Arm
from manyarms_models.bandit import Bandit, allowed_mask
from manyarms_models.kinds import KINDS, bandit_class

_log = logging.getLogger(__name__)

_NEW_STORE = {"window": 3600.0, "default_reward": 0.0, "next_id": 1, "settled": 0}
_REWARDS_BETWEEN_SNAPSHOTS = 10_000
_IDS_RESERVED = 100_000
_DEFAULTS_PER_BATCH = 1000


class Decision(NamedTuple):
    """What `decide` chose.

    Attributes:
        id: What `reward` knows the decision by.
        arm: The arm to play.
        propensity: The probability that this arm had of being chosen.
    """

    id: int
    arm: Arm
    propensity: float


@dataclass(frozen=True)
class Status:
    """The counts of a store.

    Attributes:
        arms: The arms on offer now.
        decisions: All that were made.
        rewarded: Those that got a reward within their window.
        defaulted: Those that took the default reward.
        waiting: Those that have neither yet.
        skipped: Rewards that were logged but not learnt, because their arm had been removed, or the bandit
            had been switched for one that cannot read their context.
    """

    arms: tuple[Arm, ...]
    decisions: int
    rewarded: int
    defaulted: int
    waiting: int
    skipped: int = field(default=0, compare=False)


class LiveBandit:
    """A bandit of any kind for an application: it decides now, learns later, and forgets nothing in a crash.

    The log is the truth, and the bandit is its last snapshot plus the rewards logged since. Threads may
    share one, and `ray.remote(LiveBandit)` shares it between processes.

    Args:
        path: The store, an SQLite file. It is made if it is not there.
        initial: The bandit that a new store starts with a copy of. An existing store goes on with its own.
        window: The seconds that a decision waits for its reward; `math.inf` is for ever. By default what the
            store had, and 3,600 for a new one.
        default_reward: What a decision earns that waited in vain. By default what the store had, or 0.
        fsync: Flush every call to the disk, so that a power cut loses nothing either.

    Raises:
        InputError: If the file is no store, is open elsewhere, or is absent and there is no `initial`.
        ValueError: If an argument is out of range.

    Example:
        >>> from manyarms import DiscreteBandit
        >>> with LiveBandit("shop.sqlite", DiscreteBandit(["a", "b"], features=1), window=600) as live:
        ...     decision = live.decide([1.0])
        ...     live.reward(decision.id, 1.0)
        True
    """

    _in_sync: bool  # whether the bandit in memory is known to match the store
    _unsaved: int  # rewards since the last snapshot

    def __init__(
        self,
        path: str | PathLike[str],
        initial: Bandit | None = None,
        *,
        window: float | None = None,
        default_reward: float | None = None,
        fsync: bool = False,
    ) -> None:
        path = Path(path)
        given = _checked_settings(window, default_reward)
        first = None if initial is None else _copy(initial)
        no_store = InputError(f"{path}: there is no store yet. Give the bandit that it starts with.")
        if first is None and not path.exists():
            raise no_store
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._closed = False
        with blaming_store(path):
            self._store = Store(path, fsync=fsync)
            try:
                if self._store.is_new:
                    if first is None:
                        raise no_store
                    _check_default(_NEW_STORE | given, first)
                    self._store.create(first, _NEW_STORE | given)
                self._load()
                _check_default(self._store.settings() | given, self._bandit)
                self._store.set(**given)
            except BaseException:
                self._store.close()
                raise
        settings = self._store.settings()
        self._window = settings["window"]
        self._default_reward = settings["default_reward"]
        self._next_id = self._reserved = settings["next_id"]
        self._settled = settings["settled"]  # every decision up to this id has its reward
        self._due = -math.inf  # no decision's window ends before this

    def decide(self, x: Any, allowed: Any = None) -> Decision:
        """Choose an arm, and log the decision.

        Args:
            x: One context.
            allowed: The arms to choose from; all by default.

        Returns:
            The arm, its propensity, and the id for `reward`.

        Raises:
            ValueError: If `x` does not fit the bandit, or `allowed` has an unknown arm or none.
            OSError: If the store cannot be written.
        """
        with self._lock:
            now = self._catch_up()
            bandit = self._bandit
            context = contexts.checked(x, bandit)
            mask = allowed_mask(bandit, allowed)
            probabilities = bandit.probabilities(context, mask).tolist()
            id = self._new_id()
            # Drawing from the probabilities themselves makes the logged propensity exact.
            bounds = list(accumulate(probabilities))
            index = bisect_right(bounds, self._uniform(id) * bounds[-1])
            decision = Decision(id, bandit.arms[index], probabilities[index])
            bits = None if mask is None else np.packbits(mask).tobytes()
            played = Played(decision.arm, contexts.packed(context))
            self._store.add_decision(id, now, self._policy, played, decision.propensity, bits)
            return decision

    def reward(self, id: int, value: float) -> bool:
        """Log and learn a decision's reward.

        Args:
            id: The decision's.
            value: What it earned.

        Returns:
            False if the decision had a reward already, which stands.

        Raises:
            ValueError: If the id is unknown, or the bandit cannot take the value.
            OSError: If the store cannot be written.
        """
        value = checks.as_reward(value)
        if isinstance(id, bool) or not isinstance(id, int | Integral):
            raise InputError(f"The id is {id!r}; give the whole number that decide returned as `id`.")
        with self._lock:
            now = self._catch_up()
            if not 0 < id < self._next_id or (played := self._store.played(int(id))) is None:
                raise InputError(f"{self._store.path} has no decision {id}. Give an id that decide returned.")
            checks.as_reward(value, self._bandit.limit)
            self._in_sync = False
            if counted := self._store.add_reward(int(id), now, value):
                self._learn(played, value)
            self._in_sync = True
            return counted

    def add_arm(self, arm: Arm) -> None:
        """Add an arm that knows nothing.

        Args:
            arm: Its name.

        Raises:
            ValueError: If the name is taken.
        """
        self._change(lambda bandit: bandit.add_arm(arm))

    def remove_arm(self, arm: Arm) -> None:
        """Remove an arm. Rewards that are still to come for it are logged, but not learnt.

        Args:
            arm: Its name.

        Raises:
            ValueError: If it is unknown, or the only arm.
        """
        self._change(lambda bandit: bandit.remove_arm(arm))

    def switch(self, bandit: Bandit) -> None:
        """Go on with a copy of another bandit, in the same log. It learns the rewards that are to come.

        Args:
            bandit: Of any kind.

        Raises:
            ValueError: If it is no bandit with named arms.
        """
        successor = _copy(bandit)
        with self._lock:
            self._catch_up()
            _check_default(self._store.settings(), successor)
            self._replace(successor)

    def snapshot(self) -> Bandit:
        """Copy the bandit as it stands.

        Returns:
            A bandit that the store no longer changes.
        """
        with self._lock:
            self._catch_up()
            return _copy(self._bandit)

    def status(self) -> Status:
        """Count the decisions and their rewards.

        Returns:
            The counts, and the arms.
        """
        arms = self._arms()
        decisions, rewards, defaulted = self._store.counts()
        return Status(arms, decisions, rewards - defaulted, defaulted, decisions - rewards, self._skipped)

    def backup(self, path: str | PathLike[str]) -> None:
        """Write the store as it stands to a new file, while deciding goes on.

        Args:
            path: The new file.

        Raises:
            InputError: If it exists, or cannot be written.
        """
        self._arms()
        self._store.copy_to(Path(path))

    def close(self) -> None:
        """Release the store. Nothing is lost without this, but the next opening is slower."""
        if self._process != os.getpid():
            return
        with self._lock:
            if not self._closed:
                try:
                    self._catch_up()
                    self._store.save(
                        self._bandit, settled=self._settled, skipped=self._skipped, next_id=self._next_id
                    )
                finally:
                    self._closed = True
                    self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A LiveBandit cannot be copied. Share it as an actor: ray.remote(LiveBandit).")

    def _arms(self) -> tuple[Arm, ...]:
        with self._lock:
            self._catch_up()
            return self._bandit.arms

    def _catch_up(self) -> float:
        """Do what has fallen due, as every call does first. Gives the time."""
        if self._closed:
            raise ValueError(f"The LiveBandit on {self._store.path} is closed.")
        if self._process != os.getpid():
            raise RuntimeError("A LiveBandit cannot be used after a fork. Share it as a Ray actor.")
        if not self._in_sync:
            self._load()
        now = time.time()
        while now >= self._due:
            self._give_defaults(now)
        if self._unsaved >= _REWARDS_BETWEEN_SNAPSHOTS:
            self._store.save(self._bandit, settled=self._settled, skipped=self._skipped)
            self._unsaved = 0
        return now

    def _load(self) -> None:
        """Rebuild the bandit from the store: on opening, and if an exception came between log and memory."""
        self._bandit = self._store.snapshot()
        self._policy = self._store.latest("policies")
        self._key = hashlib.sha256(repr(self._bandit.rng.bit_generator.state).encode()).digest()
        self._unsaved = 0
        self._skipped = self._store.settings().get("skipped", 0)
        for played, value in self._store.rewards_since_snapshot():
            self._learn(played, value)
        self._in_sync = True

    def _learn(self, played: Played, value: float) -> None:
        self._unsaved += 1
        try:
            x = self._bandit.encode(contexts.unpacked(played.context))
        except ValueError:  # it passed this check when it was decided, so the bandit has been switched since
            x = None
        if x is None or played.arm not in self._bandit.arms:
            self._skipped += 1
            _log.info(
                "A reward of arm %r is logged but not learnt: its arm or its features are gone.", played.arm
            )
        else:
            self._bandit.learn(x, played.arm, value)

    def _give_defaults(self, now: float) -> None:
        """Settle some of the decisions whose window has ended, oldest first."""
        unanswered: list[int] = []
        settled = self._settled
        due = now + self._window
        with self._store.decisions_after(settled) as decisions:
            for id, made, answered in decisions:
                if made + self._window > now or len(unanswered) == _DEFAULTS_PER_BATCH:
                    due = made + self._window
                    break
                settled = id
                if not answered:
                    unanswered.append(id)
        if unanswered:
            self._in_sync = False
            self._store.add_defaults(unanswered, now, self._default_reward)
            for played in filter(None, map(self._store.played, unanswered)):
                self._learn(played, self._default_reward)
            self._in_sync = True
        self._settled = settled
        self._due = due

    def _new_id(self) -> int:
        """Ids are reserved on disk ahead of use, so that none is given twice even after a power cut."""
        if self._next_id >= self._reserved:
            self._store.set(next_id=self._next_id + _IDS_RESERVED)
            self._reserved = self._next_id + _IDS_RESERVED
        self._next_id += 1
        return self._next_id - 1

    def _uniform(self, id: int) -> float:
        """Keyed by the bandit's seed and the id, so that no random state needs writing down."""
        digest = hashlib.blake2b(id.to_bytes(8), digest_size=8, key=self._key).digest()
        return (int.from_bytes(digest) >> 12) / 2**52

    def _change(self, change: Callable[[Bandit], None]) -> None:
        with self._lock:
            self._catch_up()
            successor = _copy(self._bandit)
            change(successor)
            self._replace(successor)

    def _replace(self, successor: Bandit) -> None:
        self._in_sync = False
        self._store.replace(successor, skipped=self._skipped)
        self._load()


def _copy(bandit: Any) -> Bandit:
    if not isinstance(bandit, Bandit):
        raise ValueError(
            f"A LiveBandit takes a DiscreteBandit or another kind with arms, not a {type(bandit).__name__}."
        )
    return bandit_class(checks.one_of("The bandit's kind", bandit.kind, KINDS)).from_state(bandit.get_state())


def _check_default(settings: dict[str, Any], bandit: Bandit) -> None:
    checks.number("default_reward", settings["default_reward"], at_least=-bandit.limit, at_most=bandit.limit)


def _checked_settings(window: float | None, default_reward: float | None) -> dict[str, float]:
    given = {}
    if window is not None:
        given["window"] = math.inf if window == math.inf else checks.number("window", window)
        if window < 0.001:
            raise ValueError(
                f"window is {window!r}; give 0.001 seconds or more, or math.inf to wait for ever."
            )
    if default_reward is not None:
        given["default_reward"] = checks.as_reward(checks.number("default_reward", default_reward))
    return given
