"""Dividing a run's trials and seconds between the search and the confirmation runs."""

import math
import time
from dataclasses import asdict, dataclass
from typing import NamedTuple

from manyarms.errors import SettingError
from manyarms.knobs.settings import MAX_TRIALS, KnobsSettings
from manyarms_models.state import State

_SHARE_FOR_FINALS = 0.24
_SHARE_WITH_TARGETS = 0.32  # a finalist may then fail its bounds, so there are more
_DEFAULT_CUTOFF = 5.0
_MIN_CUTOFF_SECONDS = 1.0
_SPARED_SHARE = 0.05  # of max_seconds
_REPORT_SECONDS = 2.0
_SLACK = 1.25
_TRIALS_FOR_REPEATS = (4, 8, 14)  # the fewest trials at which the finals have 1, 2 and 3 repeats


class Finals(NamedTuple):
    """The size of the confirmation runs, in which the best configurations are measured again."""

    finalists: int
    repeats: int
    """How often each finalist and the baseline are measured again."""

    @property
    def trials(self) -> int:
        return (self.finalists + 1) * self.repeats


@dataclass
class _Durations:
    """Seconds spent so far. A trial's include setting the knobs."""

    earlier_sessions: float = 0.0
    trials: float = 0.0
    count: int = 0
    baseline: float = 0.0
    best: float = 0.0
    best_benchmark: float = 0.0
    longest_setup: float = 0.0
    longest_benchmark: float = 0.0

    @property
    def mean(self) -> float:
        return self.trials / max(1, self.count)


class Budget:
    """Decides when the search ends. Only `max_seconds` and `cutoff` make that depend on the clock.

    Raises:
        SettingError: If the finals would leave no trial for the search.
    """

    def __init__(self, trials: int, settings: KnobsSettings, *, has_targets: bool) -> None:
        if trials > MAX_TRIALS:  # the number may come from A-Tune's files
            raise SettingError("trials", f"it is {trials:,}, and the limit is {MAX_TRIALS:,}.")
        self.trials = trials
        self._settings = settings
        self._has_targets = has_targets
        self._durations = _Durations()
        self._began = time.monotonic()
        finals = self._finals_for(trials)
        if 2 + finals.trials > max(2, trials):
            raise SettingError(
                "trials",
                f"{trials} leave none for the search, once {finals.finalists} finalist(s) and the baseline "
                f"are measured {finals.repeats} more times. Raise it, or lower finalists or repeats.",
            )

    @property
    def min_repeats(self) -> int:
        """How often a finalist must have been measured again, however short the time."""
        return min(2, self._finals_for(self.trials).repeats)

    def finals(self) -> Finals:
        """Plan the confirmation runs. They shrink to fit `max_seconds`, and take half of it at most."""
        durations = self._durations
        if self._settings.max_seconds is None or not durations.trials:
            return self._finals_for(self.trials)
        expected = durations.count + max(0.0, self.seconds_left()) / durations.mean
        finals = self._finals_for(int(min(self.trials, max(expected, 8))))
        allowed = min(self._settings.max_seconds / 2, self.seconds_left())
        affordable = int(allowed / self._seconds_for(finals._replace(repeats=1)))
        if affordable < min(3, finals.repeats):
            finals = finals._replace(finalists=1)
            affordable = int(allowed / self._seconds_for(finals._replace(repeats=1)))
        repeats = min(
            finals.repeats, max(2, affordable), (self.trials - durations.count) // (finals.finalists + 1)
        )
        return finals._replace(repeats=repeats)

    def search_trials_left(self, done: int) -> int:
        if self.seconds_left(keeping_finals=True) < self._durations.mean * max(1, self._settings.workers):
            return 0
        return self.trials - done - self.finals().trials

    def seconds_left(self, *, keeping_finals: bool = False) -> float:
        """Return the time left, less what it takes to restore the system and write the report."""
        if (limit := self._settings.max_seconds) is None:
            return math.inf
        closing = min(_REPORT_SECONDS, limit / 5) + self._durations.longest_setup
        return limit - self._elapsed() - closing - (self._seconds_for(self.finals()) if keeping_finals else 0)

    def time_limit(self, phase: str) -> float:
        """Return the seconds after which a benchmark that starts now is cut short."""
        settings = self._settings
        spared = max(_MIN_CUTOFF_SECONDS, (settings.max_seconds or math.inf) * _SPARED_SHARE)
        if phase == "final":  # one that hangs must leave time for the others
            return min(self.seconds_left(), max(spared, _DEFAULT_CUTOFF * self._durations.longest_benchmark))
        if phase != "search":
            return self.seconds_left()
        limit = self.seconds_left(keeping_finals=True)
        # Without a cutoff, slower may be better, so only a trial that takes much of the time is cut.
        shortest = spared if settings.cutoff is None else _MIN_CUTOFF_SECONDS
        return min(
            limit, max(shortest, (settings.cutoff or _DEFAULT_CUTOFF) * self._durations.best_benchmark)
        )

    def count_trial(
        self, seconds: float, benchmark: float | None, *, is_baseline: bool, is_best: bool | None
    ) -> None:
        """Record a trial's duration. `benchmark` is the part that was measurement, if it succeeded.

        `is_best` is `None` while the best trial is an earlier run's. The slowest one then stands in for it.
        """
        durations = self._durations
        durations.trials += seconds
        durations.count += 1
        if benchmark is None:
            return
        durations.longest_setup = max(durations.longest_setup, seconds - benchmark)
        durations.longest_benchmark = max(durations.longest_benchmark, benchmark)
        if is_baseline:
            durations.baseline = seconds
        if is_best or not durations.best or (is_best is None and seconds > durations.best):
            durations.best = seconds
            durations.best_benchmark = benchmark

    def get_state(self) -> State:
        return asdict(self._durations) | {"earlier_sessions": self._elapsed()}

    def set_state(self, state: State) -> None:
        self._durations = _Durations(**state)
        self._began = time.monotonic()

    def _elapsed(self) -> float:
        return self._durations.earlier_sessions + time.monotonic() - self._began

    def _seconds_for(self, finals: Finals) -> float:
        durations = self._durations
        finalist = max(durations.best, (durations.best + durations.mean) / 2)
        return _SLACK * finals.repeats * (durations.baseline + finals.finalists * finalist)

    def _finals_for(self, trials: int) -> Finals:
        runs = round((_SHARE_WITH_TARGETS if self._has_targets else _SHARE_FOR_FINALS) * trials)
        fewest = 2 if self._has_targets and trials >= 24 else 1  # a bold finalist and a safe one
        finalists = self._settings.finalists or min(3, max(fewest, runs // 4 - 1))
        if (repeats := self._settings.repeats) is None:
            least = sum(trials >= enough for enough in _TRIALS_FOR_REPEATS)
            repeats = min(max(least, runs // (finalists + 1)), max(0, trials - 2) // (finalists + 1))
        return Finals(finalists, repeats)
