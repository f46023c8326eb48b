"""A store's clock, built so that a wrong system time or an outage loses no rewards or decisions."""

import math
import time
from typing import NamedTuple, Self

_TICK = 1e-6
_TRUSTED_STEP = 3600
_LONGEST_DOUBT = 86_400


class StoreClock:
    """Seconds that advance with `time.time()` and never run backwards. Windows are measured with it."""

    def __init__(self, stored: "Clocks") -> None:
        self.wall = stored.wall
        self._now = stored.clock

    def read(self, stored: "Clocks") -> float:
        """Return the time, which is after every time that any writer has stored."""
        wall = time.time()
        self._now = max(self._now + max(wall - self.wall, 0), stored.clock + _TICK)
        self.wall = wall
        return self._now


class Clocks(NamedTuple):
    """What a store remembers about time.

    Attributes:
        clock: The `StoreClock` at the last write.
        wall: `time.time()` at the last write.
        trusted: The latest `time.time()` that was no sudden jump forward. Only this lets `keep_days` delete.
        doubted: When a jump was first seen that later readings have yet to bear out.
        outage: The `StoreClock` when the last outage began.
        grace: A window that would have ended since then stays open until this.
    """

    clock: float
    wall: float
    trusted: float
    doubted: float = math.inf
    outage: float = 0.0
    grace: float = 0.0

    def advanced(self, clock: float, wall: float) -> Self:
        """Return the clocks updated with a new reading.

        A forward jump of the system time is trusted only after it has persisted for an hour to a day.
        """
        trusted = self.trusted
        doubted = min(self.doubted, wall)
        doubt = min(max((doubted - trusted) / 720, _TRUSTED_STEP), _LONGEST_DOUBT)
        if wall - doubted >= doubt:
            trusted = min(self.wall, wall)
            doubted = wall
        if wall - trusted <= _TRUSTED_STEP:
            trusted = wall
            doubted = math.inf
        return type(self)(clock, wall, trusted, doubted, self.outage, self.grace)

    def after_outage(self, now: float, window: float) -> Self:
        """Extend open reward windows by the outage's length, at most `window`, so no reward is lost."""
        began = self.outage if now < self.grace else self.clock
        return self._replace(outage=began, grace=max(self.grace, now + min(window, now - self.clock)))

    def ended_by(self, now: float, window: float) -> float:
        """Return the cutoff time: the reward window of every decision made up to then has ended."""
        return (self.outage if now < self.grace else now) - window
