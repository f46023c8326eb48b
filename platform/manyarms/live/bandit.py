"""A bandit whose every decision and reward is written down before it is acknowledged."""

import hashlib
import math
import os
import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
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
from manyarms_models.linear import Arm, DiscreteBandit, allowed_mask, as_reward

_NEW_STORE = {"window": 3600.0, "default_reward": 0.0, "next_id": 1, "settled": 0}
_REWARDS_BETWEEN_SNAPSHOTS = 10_000
_IDS_RESERVED = 100_000
_DEFAULTS_AT_ONCE = 1000


class Decision(NamedTuple):
    id: int
    arm: Arm
    propensity: float
    """The chance that this arm had of being chosen."""


@dataclass(frozen=True)
class Status:
    arms: tuple[Arm, ...]
    decisions: int
    rewarded: int
    defaulted: int
    waiting: int


class LiveBandit:
    """A `DiscreteBandit` for an application: it decides now, learns later, and forgets nothing in a crash.

    The log is the truth, and the bandit is its last snapshot plus the rewards logged since. Threads may
    share one, and `ray.remote(LiveBandit)` shares it between processes.

    Args:
        path: The store, an SQLite file. It is made if it is not there.
        initial: The bandit that a new store starts with a copy of. An existing store goes on with its own.
        window: The seconds that a decision waits for its reward; `math.inf` is for ever. By default what the
            store had, and 3,600 for a new one.
        default_reward: What a decision earns that waited in vain. By default what the store had, or 0.
        fsync: Flush every call to the disk, so that a power cut loses nothing either.
    """

    _in_step: bool  # whether the bandit in memory is known to match the store
    _unsaved: int  # rewards since the last snapshot

    def __init__(
        self,
        path: str | PathLike[str],
        initial: DiscreteBandit | None = None,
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
                    self._store.create(first, _NEW_STORE | given)
                self._load()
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
        """Choose an arm for one context, among `allowed` if that is given."""
        with self._lock:
            now = self._catch_up()
            bandit = self._bandit
            context = contexts.checked(x, named=bandit.encoding is not None)
            mask = allowed_mask(bandit, allowed)
            chances = bandit.probabilities(context, mask).tolist()
            id = self._new_id()
            # Drawing from the probabilities themselves makes the logged propensity exact.
            bounds = list(accumulate(chances))
            index = bisect_right(bounds, self._uniform(id) * bounds[-1])
            decision = Decision(id, bandit.arms[index], chances[index])
            bits = None if mask is None else np.packbits(mask).tobytes()
            played = Played(decision.arm, contexts.packed(context))
            self._store.add_decision(id, now, self._policy, played, decision.propensity, bits)
            return decision

    def reward(self, id: int, value: float) -> bool:
        """Log and learn a decision's reward. False means that it had one already, which stands."""
        value = as_reward(value)
        if isinstance(id, bool) or not isinstance(id, int | Integral):
            raise InputError(f"The id is {id!r}; give the whole number that decide returned as `id`.")
        with self._lock:
            now = self._catch_up()
            if not 0 < id < self._next_id or (played := self._store.played(int(id))) is None:
                raise InputError(f"{self._store.path} has no decision {id}. Give an id that decide returned.")
            self._in_step = False
            if counted := self._store.add_reward(int(id), now, value):
                self._learn(played, value)
            self._in_step = True
            return counted

    def add_arm(self, arm: Arm) -> None:
        """Add an arm that knows nothing."""
        self._change(lambda bandit: bandit.add_arm(arm))

    def remove_arm(self, arm: Arm) -> None:
        """Remove an arm. Rewards that are still to come for it are logged, but not learnt."""
        self._change(lambda bandit: bandit.remove_arm(arm))

    def switch(self, bandit: DiscreteBandit) -> None:
        """Go on with a copy of another bandit, in the same log. It learns the rewards that are to come."""
        successor = _copy(bandit)
        with self._lock:
            self._catch_up()
            self._replace(successor)

    def snapshot(self) -> DiscreteBandit:
        """A copy of the bandit as it stands."""
        with self._lock:
            self._catch_up()
            return _copy(self._bandit)

    def status(self) -> Status:
        """The arms, and how many decisions were rewarded, took the default, or are still waiting."""
        arms = self._arms()
        decisions, rewards, defaulted = self._store.counts()
        return Status(arms, decisions, rewards - defaulted, defaulted, decisions - rewards)

    def backup(self, path: str | PathLike[str]) -> None:
        """Write the store as it stands to a new file, while deciding goes on."""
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
                    self._store.save(self._bandit, settled=self._settled, next_id=self._next_id)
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
        if not self._in_step:
            self._load()
        now = time.time()
        while now >= self._due:
            self._give_defaults(now)
        if self._unsaved >= _REWARDS_BETWEEN_SNAPSHOTS:
            self._store.save(self._bandit, settled=self._settled)
            self._unsaved = 0
        return now

    def _load(self) -> None:
        """Rebuild the bandit from the store: on opening, and if an exception came between log and memory."""
        self._bandit = self._store.snapshot()
        self._policy = self._store.latest("policies")
        self._key = hashlib.sha256(repr(self._bandit.regression.rng.bit_generator.state).encode()).digest()
        self._unsaved = 0
        for played, value in self._store.rewards_since_snapshot():
            self._learn(played, value)
        self._in_step = True

    def _learn(self, played: Played, value: float) -> None:
        # The arm may have gone since, or the bandit been switched for one that takes other contexts.
        with suppress(ValueError):
            self._bandit.learn(contexts.unpacked(played.context), played.arm, value)
        self._unsaved += 1

    def _give_defaults(self, now: float) -> None:
        """Settle some of the decisions whose window has ended, oldest first."""
        unanswered: list[int] = []
        settled = self._settled
        due = now + self._window
        with self._store.decisions_after(settled) as decisions:
            for id, made, answered in decisions:
                if made + self._window > now or len(unanswered) == _DEFAULTS_AT_ONCE:
                    due = made + self._window
                    break
                settled = id
                if not answered:
                    unanswered.append(id)
        if unanswered:
            self._in_step = False
            self._store.add_defaults(unanswered, now, self._default_reward)
            for played in filter(None, map(self._store.played, unanswered)):
                self._learn(played, self._default_reward)
            self._in_step = True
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

    def _change(self, change: Callable[[DiscreteBandit], None]) -> None:
        with self._lock:
            self._catch_up()
            successor = _copy(self._bandit)
            change(successor)
            self._replace(successor)

    def _replace(self, successor: DiscreteBandit) -> None:
        self._in_step = False
        self._store.replace(successor)
        self._load()


def _copy(bandit: Any) -> DiscreteBandit:
    if not isinstance(bandit, DiscreteBandit):
        raise ValueError(f"A LiveBandit takes a DiscreteBandit, not a {type(bandit).__name__}.")
    return DiscreteBandit.from_state(bandit.get_state())


def _checked_settings(window: float | None, default_reward: float | None) -> dict[str, float]:
    given = {}
    if window is not None:
        given["window"] = math.inf if window == math.inf else checks.number("window", window)
        if window < 0.001:
            raise ValueError(
                f"window is {window!r}; give 0.001 seconds or more, or math.inf to wait for ever."
            )
    if default_reward is not None:
        given["default_reward"] = as_reward(checks.number("default_reward", default_reward))
    return given
