"""Choosing what to measure next, within a budget: the baseline, the search, then the confirmation runs."""

import logging
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from manyarms.errors import SettingError
from manyarms.knobs.scoring import BASELINE, Readings, Scoring, Trial
from manyarms.knobs.settings import MAX_TRIALS, KnobsSettings
from manyarms_models.knobs import Config, KnobTuner, SpaceExhausted
from manyarms_models.state import State

_SHARE_FOR_FINALS = 0.24
_SHARE_WITH_TARGETS = 0.32  # a finalist may then fail its bounds, so there are more
_DEFAULT_CUTOFF = 5.0
_MIN_CUTOFF_SECONDS = 1.0
_SPARED_SHARE = 0.05  # of max_seconds
_REPORT_SECONDS = 2.0
_SLACK = 1.25
_TRIALS_FOR_REPEATS = (4, 8, 14)  # the fewest trials that allow 1, 2 and 3 confirmation repeats

logger = logging.getLogger(__name__)

_MAX_SHORTLIST = 500
_SAFETY = {1: (0.85,), 2: (0.4, 0.9), 3: (0.3, 0.75, 0.95)}
"""The probability of meeting the bounds that each finalist needs, by the number of finalists.

With several finalists, the first is a risky choice and the later ones are safer.
"""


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
    """The seconds spent so far. A trial's duration includes setting the knobs."""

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
    """Decides when the search ends. The clock matters only if `max_seconds` or `cutoff` is set.

    Raises:
        SettingError: If the confirmation runs would leave no trial for the search.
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
        """The minimum number of confirmation runs for a finalist, however little time is left."""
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
        if phase == "final":  # a confirmation run that hangs must leave time for the others
            return min(self.seconds_left(), max(spared, _DEFAULT_CUTOFF * self._durations.longest_benchmark))
        if phase != "search":
            return self.seconds_left()
        limit = self.seconds_left(keeping_finals=True)
        # Without a cutoff, a slower benchmark may be better, so cut only trials that use much of the budget.
        shortest = spared if settings.cutoff is None else _MIN_CUTOFF_SECONDS
        return min(
            limit, max(shortest, (settings.cutoff or _DEFAULT_CUTOFF) * self._durations.best_benchmark)
        )

    def count_trial(
        self, seconds: float, benchmark: float | None, *, is_baseline: bool, is_best: bool | None
    ) -> None:
        """Record a trial's duration. `benchmark` is the time spent measuring, or `None` if that failed.

        `is_best` is `None` while the best trial belongs to an earlier run. The slowest trial of this run then
        serves as the estimate of its duration.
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
        fewest = 2 if self._has_targets and trials >= 24 else 1  # one risky finalist and one safe
        finalists = self._settings.finalists or min(3, max(fewest, runs // 4 - 1))
        if (repeats := self._settings.repeats) is None:
            least = sum(trials >= enough for enough in _TRIALS_FOR_REPEATS)
            repeats = min(max(least, runs // (finalists + 1)), max(0, trials - 2) // (finalists + 1))
        return Finals(finalists, repeats)


class Study:
    """Holds the trials of a run and of the earlier runs that it starts from, and plans the next trials.

    Attributes:
        trials: This run's trials, in order.
        earlier: The trials of earlier runs, as they were measured.
        runs: All measurements of each allowed configuration, keyed by the number of its first trial.
        best: The best single trial so far. Meeting the bounds takes priority over the score.
    """

    def __init__(self, tuner: KnobTuner, scoring: Scoring, budget: Budget, earlier: Sequence[Trial]) -> None:
        self.tuner = tuner
        self.scoring = scoring
        self.trials: list[Trial] = []
        self.earlier = [replace(trial, number=-n, repeats=None) for n, trial in enumerate(earlier, 1)]
        self.best: Trial | None = None
        self._budget = budget
        self.runs: dict[int, list[Trial]] = {}
        self._numbers: dict[tuple[float, ...] | None, int] = {}
        self._finals: list[int] | None = None

    @property
    def min_repeats(self) -> int:
        return self._budget.min_repeats

    @property
    def finished(self) -> bool:
        return self._finals == [] or len(self.trials) >= self._budget.trials

    def next_trials(self, baseline: Config, most: int, *, probe: bool) -> list[Trial]:
        """Return up to `most` trials. `probe` repeats the baseline, to see that the benchmark still works."""
        number = len(self.trials) + 1
        if number == BASELINE:
            return [Trial(number, "baseline", None, baseline)]
        if self._finals is None and (room := self._budget.search_trials_left(len(self.trials))) > 0:
            if probe or self._needs_noise_probe(room):
                return [Trial(number, "probe", BASELINE, baseline)]
            if configs := self._suggestions(min(most, room)):
                return [Trial(number + n, "search", None, config) for n, config in enumerate(configs)]
        if self._finals is None:
            self._finals = self._interleaved()
        if self._budget.seconds_left() <= 0:
            self._finals = []
        due = self._finals[:most]
        del self._finals[:most]
        return [Trial(number + n, "final", first, self.runs[first][0].config) for n, first in enumerate(due)]

    def record(self, trial: Trial) -> Trial:
        """Record a measured trial, and return it with its score."""
        reference = self.trials[0] if self.trials else trial
        trial = replace(trial, value=self._value(trial.readings, reference))
        self.trials.append(trial)
        point = self._point(trial.config)
        self._add_run(trial, trial.repeats or self._numbers.setdefault(point, trial.number))
        if point is not None and trial.phase != "final" and (trial.phase == "search" or trial.readings):
            self.tuner.tell(trial.config, trial.value, **self.scoring.criteria(trial.readings))
        if trial.number == BASELINE:
            for earlier in self.earlier:
                self._inherit(earlier)
        return trial

    def depends_on(self, trial: Trial) -> bool:
        """Tell whether this trial's failure would leave too few measurements of the baseline."""
        if not trial.is_baseline or trial.phase != "final":
            return trial.is_baseline
        measured = sum(run.phase == "final" and run.readings is not None for run in self.runs[BASELINE])
        return measured + (self._finals or []).count(BASELINE) < 2

    def finalists(self) -> list[int]:
        """Return the numbers of the trials that the confirmation runs measured, or would measure now."""
        if measured := {trial.repeats for trial in self.trials if trial.phase == "final"} - {BASELINE}:
            return sorted(number for number in measured if number is not None)
        count = self._budget.finals().finalists
        working = [n for n, runs in self.runs.items() if n != BASELINE and all(run.readings for run in runs)]
        ranked = sorted(working, key=self._rank)
        if not self.scoring.targets or not ranked or self._bounds_are_exact():
            return ranked[:count]
        shortfall, cost = self._order([run for run in self.runs[BASELINE] if run.readings])
        if not shortfall:  # the baseline meets the bounds, so only a better score can beat it
            ranked = [number for number in ranked if self._rank(number)[1] < cost] or ranked
        return self._safe_finalists(ranked[:_MAX_SHORTLIST], count)

    def get_state(self) -> State:
        """Return the progress. The trials themselves are in `metrics.jsonl`."""
        finals = None if self._finals is None else list(self._finals)
        return {
            "count": len(self.trials),
            "progress": self.tuner.get_progress(),
            "finals": finals,
        }

    def restore(self, state: State, logged: Sequence[Trial]) -> None:
        """Resume from `state` by replaying the logged trials. Trials logged after the state are ignored."""
        for trial in logged[: state["count"]]:
            self.record(trial)
        self.tuner.set_progress(state["progress"])
        self._finals = None if state["finals"] is None else list(state["finals"])

    def _inherit(self, trial: Trial) -> None:
        """Pass an earlier run's trial to the tuner.

        A trial outside this search space, or with a metric missing, is only a hint and cannot become a
        finalist.
        """
        readings = trial.readings
        if readings is not None and not readings.keys() >= self.scoring.weighted.keys():
            return
        if readings is not None and self.scoring.impossible(readings):
            readings = None
        value = self._value(readings, self.trials[0])
        criteria = self.scoring.criteria(readings)
        point = self._point(trial.config)
        if point is None or (readings is not None and not readings.keys() >= self.scoring.metrics.keys()):
            self.tuner.hint(self.trials[0].config | trial.config, value, **criteria)
            return
        config = self.tuner.space.config(point)
        self.tuner.tell(config, value, **criteria)
        if self.tuner.space.allows(config) and self._numbers.setdefault(point, trial.number) != BASELINE:
            own = readings and {name: readings[name] for name in self.scoring.metrics}
            self._add_run(Trial(trial.number, "search", None, config, value, own), self._numbers[point])

    def _add_run(self, trial: Trial, first: int) -> None:
        self.runs.setdefault(first, []).append(trial)
        contends = trial.readings is not None and trial.phase in ("baseline", "search")
        if contends and (self.best is None or self._order([trial]) < self._order([self.best])):
            self.best = trial

    def _value(self, readings: Readings | None, reference: Trial) -> float | None:
        return self.scoring.value(readings, reference.readings) if readings and reference.readings else None

    def _point(self, config: Config) -> tuple[float, ...] | None:
        with suppress(ValueError):
            return self.tuner.space.point(config)
        return None

    def _rank(self, number: int) -> tuple[float, float]:
        return self._order(self.runs[number])

    def _order(self, runs: Sequence[Trial]) -> tuple[float, float]:
        """Return a sort key for a configuration's measurements. Lower is better."""
        value = statistics.fmean(run.value or 0.0 for run in runs)
        return self.scoring.shortfall(mean_readings(runs)), -self.scoring.sign * value

    def _safe_finalists(self, shortlist: list[int], count: int) -> list[int]:
        """Choose finalists by their modelled chance of meeting the bounds, since one reading may be luck."""
        shortlist = sorted(shortlist, key=lambda number: self._rank(number)[1])
        configs = [self.runs[number][0].config for number in shortlist]
        repeats = max(2, self._budget.finals().repeats)
        chances = dict(zip(shortlist, self.tuner.chances_within_bounds(configs, repeats), strict=True))
        thresholds = _SAFETY[min(count, 3)]
        chosen = []
        for place in range(min(count, len(shortlist))):
            safe = (number for number, chance in chances.items() if chance >= thresholds[place % 3])
            if (number := next(safe, None)) is None:
                number = max(chances, key=lambda n: (round(chances[n], 2), -self._rank(n)[0]))
            chosen.append(number)
            del chances[number]
        return chosen

    def _needs_noise_probe(self, room: int) -> bool:
        """Tell whether to repeat the baseline now, to see if the bounded metrics are noisy."""
        due = len(self.trials) >= 4 and room > 1 and len(self.runs[BASELINE]) == 1
        return bool(self.scoring.targets) and due and self._budget.finals().repeats > 0

    def _bounds_are_exact(self) -> bool:
        """Tell whether the baseline's bounded metrics have read the same every time."""
        readings = [run.readings for run in self.runs[BASELINE] if run.readings]
        return all(
            math.isclose(each[name], readings[0][name]) for each in readings for name in self.scoring.targets
        )

    def _suggestions(self, count: int) -> list[Config]:
        configs = []
        with suppress(SpaceExhausted):
            for _ in range(count):
                configs.append(self.tuner.ask())
        return configs

    def _interleaved(self) -> list[int]:
        """Order the confirmation runs, shuffled in each pass so that drift favours no configuration."""
        finalists = self.finalists()
        logger.info("The search is over. The finalists are the trials %s", finalists)
        rng = np.random.default_rng(self.tuner.seed)
        passes = self._budget.finals().repeats if finalists else 0
        return [number for _ in range(passes) for number in rng.permutation([BASELINE, *finalists]).tolist()]


def mean_readings(trials: Sequence[Trial]) -> Readings:
    """Average each metric over the trials that have readings."""
    readings = [trial.readings for trial in trials if trial.readings]
    if len(readings) == 1:
        return dict(readings[0])
    return {name: statistics.mean(each[name] for each in readings) for name in readings[0]}
