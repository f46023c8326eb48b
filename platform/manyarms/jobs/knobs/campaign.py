"""Which configuration is measured next: the baseline, the search, and then the finalists again."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from manyarms.errors import SettingError
from manyarms.jobs.knobs.scoring import Gain, Scoring
from manyarms.jobs.knobs.settings import MAX_TRIALS
from manyarms_models.knobs import Config, KnobTuner, SpaceExhausted
from manyarms_models.state import State

BASELINE = 1
"""The number of the baseline's first trial. A configuration goes by that of its first trial."""

_SHARE_FOR_FINALS = 0.24


@dataclass(frozen=True)
class Trial:
    number: int
    phase: Literal["baseline", "search", "probe", "final"]
    repeats: int | None
    """The trial whose configuration it measures again."""
    config: Config
    value: float | None = None
    readings: dict[str, float] | None = None
    error: str | None = None

    @property
    def is_baseline(self) -> bool:
        return BASELINE in (self.number, self.repeats)


def final_sizes(trials: int, finalists: int | None, repeats: int | None) -> tuple[int, int]:
    """How many finalists there are, and how often each and the baseline are measured again."""
    if trials > MAX_TRIALS:  # the number may come from A-Tune's files
        raise SettingError("trials", f"it is {trials:,}, and the limit is {MAX_TRIALS:,}.")
    runs = round(_SHARE_FOR_FINALS * trials)
    finalists = finalists or min(3, max(1, runs // 4 - 1))
    if repeats is None:
        repeats = 0 if trials < 8 else max(2 if trials < 14 else 3, runs // (finalists + 1))
    if 2 + (finalists + 1) * repeats > max(2, trials):
        raise SettingError(
            "trials",
            f"{trials} leave none for the search, once {finalists} finalist(s) and the baseline are measured "
            f"{repeats} more times. Raise it, or lower finalists or repeats.",
        )
    return finalists, repeats


class Campaign:
    def __init__(
        self, tuner: KnobTuner, scoring: Scoring, budget: int, sizes: tuple[int, int], state: State | None
    ) -> None:
        self.tuner = KnobTuner.from_state(state["tuner"]) if state else tuner
        self.trials = [Trial(**trial) for trial in state["trials"]] if state else []
        self._finals: list[int] | None = (
            list(state["finals"]) if state and state["finals"] is not None else None
        )
        self._scoring = scoring
        self._budget = budget
        (self._finalists, self._repeats) = sizes

    @property
    def finished(self) -> bool:
        return self._finals == [] or len(self.trials) >= self._budget

    def next_trials(self, baseline: Config, most: int, *, probe: bool) -> list[Trial]:
        """`probe` asks for the baseline, to see whether the harness still works. There may be none left."""
        number = len(self.trials) + 1
        if number == BASELINE:
            return [Trial(number, "baseline", None, baseline)]
        room = self._budget - len(self.trials) - (self._finalists + 1) * self._repeats
        if self._finals is None and room > 0:
            if probe:
                return [Trial(number, "probe", BASELINE, baseline)]
            if configs := self._suggestions(min(most, room)):
                return [Trial(number + n, "search", None, config) for n, config in enumerate(configs)]
        if self._finals is None:
            self._finals = self._interleaved()
        due = self._finals[:most]
        self._finals = self._finals[most:]
        return [
            Trial(number + n, "final", first, self.trials[first - 1].config) for n, first in enumerate(due)
        ]

    def record(self, trial: Trial, readings: dict[str, float] | None, error: str | None) -> Trial:
        first = self.trials[0].readings if self.trials else readings
        value = self._scoring.value(readings, first) if readings and first else None
        self.trials.append(
            Trial(trial.number, trial.phase, trial.repeats, trial.config, value, readings, error)
        )
        if trial.phase == "search" or (trial.phase == "baseline" and self._in_space(trial.config)):
            self.tuner.tell(trial.config, value)
        return self.trials[-1]

    def depends_on(self, trial: Trial) -> bool:
        """Whether its failure would leave the baseline in doubt, or with too few measurements."""
        lost = sum(t.is_baseline and t.error is not None for t in self.trials)
        return trial.is_baseline and (trial.phase != "final" or self._repeats - lost <= 2)

    def leaders(self) -> list[Trial]:
        """The search's successes, the best first."""
        found = [trial for trial in self.trials if trial.phase == "search" and trial.value is not None]
        return sorted(found, key=lambda trial: -self._scoring.sign * (trial.value or 0.0))

    def standings(self) -> list[dict[str, Any]]:
        """The baseline, and then the finalists that never failed, the best first.

        Only fresh measurements count, since the one that made a finalist was partly luck.
        """
        entrants = [self.trials[0], *self.leaders()[: self._finalists]]
        again = [
            [t for t in self.trials if t.phase == "final" and t.repeats == first.number] for first in entrants
        ]
        samples = [
            [t for t in runs if t.value is not None] or [first]
            for first, runs in zip(entrants, again, strict=True)
        ]
        readings = [_mean_readings(sample) for sample in samples]
        # Gains are taken afresh too, since the baseline's first run may have been a cold one.
        values = [[self._scoring.value(t.readings or {}, readings[0]) for t in sample] for sample in samples]
        standings: list[dict[str, Any]] = [
            {
                "trial": first.number,
                "config": first.config,
                "value": statistics.fmean(own),
                "readings": means,
                "gain": asdict(Gain.of(own, values[0], self._scoring.sign, max(1, len(entrants) - 1))),
            }
            for first, runs, means, own in zip(entrants, again, readings, values, strict=True)
            if first.is_baseline or not any(trial.error for trial in runs)
        ]
        return [standings[0], *sorted(standings[1:], key=lambda standing: -standing["gain"]["value"])]

    def shares(self, standing: dict[str, Any]) -> tuple[float, float] | None:
        """A finalist's interval as a share of the baseline, if the figure is a single metric."""
        own, baseline = (
            [t.value for t in self.trials if t.phase == "final" and t.repeats == n and t.value is not None]
            for n in (standing["trial"], BASELINE)
        )
        gain = Gain(**standing["gain"])
        return None if self._scoring.combined else gain.shares(own, baseline, self._scoring.sign)

    def get_state(self) -> State:
        finals = None if self._finals is None else list(self._finals)
        return {"tuner": self.tuner.get_state(), "trials": list(map(asdict, self.trials)), "finals": finals}

    def _suggestions(self, count: int) -> list[Config]:
        configs = []
        try:
            for _ in range(count):
                configs.append(self.tuner.ask())
        except SpaceExhausted:
            pass
        return configs

    def _interleaved(self) -> list[int]:
        """Each pass has its own order, so that a drift or a warm cache favours no one."""
        entrants = [BASELINE, *(trial.number for trial in self.leaders()[: self._finalists])]
        rng = np.random.default_rng(self.tuner.seed)
        return [
            n for _ in range(self._repeats * (len(entrants) > 1)) for n in rng.permutation(entrants).tolist()
        ]

    def _in_space(self, config: Config) -> bool:
        try:
            self.tuner.space.point(config)
        except ValueError:
            return False
        return True


def _mean_readings(trials: list[Trial]) -> dict[str, float]:
    readings = [trial.readings or {} for trial in trials]
    return {name: statistics.fmean(each[name] for each in readings) for name in readings[0]}
