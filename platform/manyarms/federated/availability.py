"""Which clients take part in a round, and which of those answer in time. No clock is read."""

import numpy as np

from manyarms.federated.assignments import Assignments
from manyarms.federated.data.federation import Roster
from manyarms.federated.settings import AvailabilitySettings
from manyarms.federated.streams import Stream


class Availability:
    """A client's time is the rows that it trains on, times its device's slowness, times a round's noise."""

    def __init__(self, settings: AvailabilitySettings, roster: Roster, seed: int) -> None:
        self._settings = settings
        self._roster = roster
        self._seed = seed
        self._slowness = Stream.SPEED.rng(seed).lognormal(0, settings.spread, roster.clients)

    def cohort(self, size: int, round_index: int) -> np.ndarray:
        """The clients that are asked to take part, in order."""
        return np.sort(Stream.COHORT.rng(self._seed, round_index).choice(self._roster.seen, size, False))

    def answering(self, assignments: Assignments, round_index: int) -> tuple[Assignments, dict[str, int]]:
        """Those who answer, and how many did not, by cause."""
        settings = self._settings
        rng = Stream.ABSENCE.rng(self._seed, round_index)
        gone = rng.random(len(assignments)) < settings.drop_out
        late = np.zeros(len(assignments), bool)
        if settings.deadline is not None:
            times = assignments.steps * assignments.batch_sizes * self._slowness[assignments.clients]
            times *= rng.lognormal(0, settings.spread, len(assignments))
            late = ~gone & (times > settings.deadline * np.median(times))
        return assignments[~(gone | late)], {"drop_outs": int(gone.sum()), "stragglers": int(late.sum())}
