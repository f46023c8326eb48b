"""A search whose trials the bandit engine chooses one by one, from how the earlier ones did."""

from dataclasses import replace
from typing import Any

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.folder import RunFolder
from manyarms.errors import InputError, RunError
from manyarms.tune.outcomes import status_of, trial_folder
from manyarms.tune.plan import GridPlan, TrialPlan
from manyarms_models.knobs import Knob, KnobTuner, Options, Range, SpaceExhausted

_MAX_REFUSALS = 100


class AdaptiveTrials:
    """Each choice is stored before its trial starts, so a resumed search has the same trials."""

    def __init__(self, plan: GridPlan, folder: RunFolder, saved: Checkpoint) -> None:
        self._plan = plan
        self._folder = folder
        self.saved = saved
        state = saved.state or {}
        self._told: list[int] = list(state.get("told", []))
        self.trials = [plan.trial_with(n, trial["varied"]) for n, trial in enumerate(state["trials"], 1)]
        knobs = {key: _knob(*each) for key, each in plan.trials[0].point.ranges.items()}
        goal: Any = "maximize" if plan.tune.mode == "max" else "minimize"
        new = KnobTuner(knobs, goal=goal, random_starts=min(10, len(plan.trials) // 3), seed=plan.tune.seed)
        self._tuner = KnobTuner.from_state(state["tuner"]) if "tuner" in state else new

    def trial(self, index: int) -> TrialPlan | None:
        """That trial, chosen now if it is the next one. `None` once the space is used up."""
        if index < len(self.trials):
            return self.trials[index]
        self._learn()
        for _ in range(_MAX_REFUSALS):
            try:
                varied = self._tuner.ask()
                self.trials.append(self._plan.trial_with(index + 1, varied))
                break
            except SpaceExhausted:
                return None
            except InputError as error:  # values that are valid apart may not be together
                self._tuner.tell(varied, None)
                refusal = error
        else:
            raise RunError(f"{_MAX_REFUSALS} suggestions in a row were invalid. The last: {refusal}")
        state = {
            "trials": [t.listing for t in self.trials],
            "tuner": self._tuner.get_state(),
            "told": self._told,
        }
        self.saved = replace(self.saved, state=state)
        self.saved.write(self._folder.checkpoint)
        return self.trials[-1]

    def _learn(self) -> None:
        """A trial that failed or was stopped ranks last."""
        for trial in self.trials:
            folder = trial_folder(self._folder.path, trial)
            if trial.number not in self._told and status_of(folder) != "unfinished":
                self._told.append(trial.number)
                self._tuner.tell(
                    trial.point.varied, (folder.read_result() or {}).get(str(self._plan.tune.metric))
                )


def _knob(kind: str, given: list[Any]) -> Knob:
    if kind == "choice":
        return Options(given)
    if kind == "randint":
        return Range(given[0], given[1] - 1, log=False)
    return Range(float(given[0]), float(given[1]), log=kind == "loguniform")
