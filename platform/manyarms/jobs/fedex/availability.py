"""Which clients take part in a round, and which of those answer in time. No clock is read."""

import numpy as np

from manyarms.jobs.fedex.data.federation import Split
from manyarms.jobs.fedex.messages import Assignment
from manyarms.jobs.fedex.settings import AvailabilitySettings
from manyarms.jobs.fedex.streams import Stream


class Availability:
    """A client's time is the rows that it trains on, times its device's slowness, times a round's noise."""

    def __init__(self, settings: AvailabilitySettings, split: Split, seed: int) -> None:
        self._settings = settings
        self._split = split
        self._seed = seed
        self._slowness = Stream.SPEED.rng(seed).lognormal(0, settings.spread, split.clients)

    def cohort(self, size: int, round_index: int) -> list[int]:
        """The clients that are asked to take part."""
        return sorted(
            Stream.COHORT.rng(self._seed, round_index).choice(self._split.seen, size, False).tolist()
        )

    def answering(
        self, assignments: list[Assignment], round_index: int
    ) -> tuple[list[Assignment], dict[str, int]]:
        """Those who answer, and how many did not, by cause."""
        settings = self._settings
        rng = Stream.ABSENCE.rng(self._seed, round_index)
        gone = rng.random(len(assignments)) < settings.drop_out
        late = np.zeros(len(assignments), bool)
        if settings.deadline is not None:
            times = np.array(list(map(self._expected_time, assignments)))
            times *= rng.lognormal(0, settings.spread, len(assignments))
            late = ~gone & (times > settings.deadline * np.median(times))
        present = [each for each, absent in zip(assignments, gone | late, strict=True) if not absent]
        return present, {"drop_outs": int(gone.sum()), "stragglers": int(late.sum())}

    def _expected_time(self, assignment: Assignment) -> float:
        rows = len(self._split.shard(assignment.client).training)
        chosen = assignment.hyperparameters
        return chosen.local_steps(rows) * min(rows, chosen.batch_size) * self._slowness[assignment.client]
