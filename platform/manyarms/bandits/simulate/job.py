"""The bandit job."""

import math
from typing import Any, ClassVar

from manyarms.bandits.simulate.native import NativeEngine
from manyarms.bandits.simulate.problem import Problem
from manyarms.bandits.simulate.report import REPORTER
from manyarms.bandits.simulate.runner import Totals
from manyarms.bandits.simulate.settings import BanditSettings
from manyarms.core.job import Metrics, Result, Tunable
from manyarms.errors import SettingError
from manyarms_models.bandits.base import Policy
from manyarms_models.state import State

_DEFAULT_ENV_STEPS = 10_000
_ROWS = 100
_MAX_STEPS_PER_ROW = 20_000  # Ctrl-C and checkpoints wait for the end of a row


class BanditJob(Tunable[BanditSettings]):
    settings_type = BanditSettings
    unit = "step"
    objectives: ClassVar = {"mean_reward": "max", "regret": "min"}
    reporter = REPORTER

    def __init__(self, settings: BanditSettings) -> None:
        self._problem = problem = Problem.load(settings)
        self.total = settings.steps or problem.rows or _DEFAULT_ENV_STEPS
        self._steps_per_row = _steps_per_row(settings, self.total)
        super().__init__(settings.model_copy(update={"steps": self.total, "log_every": self._steps_per_row}))
        self.fingerprint = problem.fingerprint
        self.description = problem.description
        self._engine: Any = None
        """A `NativeEngine` or an `RLlibEngine`, once the job has started."""

    def start(self, state: State | None) -> None:
        if not self.settings.workers and self.settings.device == "cuda":
            self.settings.device_here()
        self._totals = Totals(**state["totals"]) if state else Totals.empty(self._problem.shape.arms)
        self.done = self._totals.steps
        resources = self.settings.resources()
        if resources and self.settings.engine == "rllib":
            from manyarms.bandits.simulate.rllib import RLlibEngine

            self._engine = RLlibEngine(self._problem, resources, state)
        else:
            self._engine = NativeEngine(self._problem, state)

    def step(self) -> Metrics:
        recent = self._engine.play(min(self._steps_per_row, self.total - self.done))
        self._totals += recent
        self.done = self._totals.steps
        return {
            "step": self.done,
            **self._scores(),
            "recent_reward": recent.reward / recent.steps,
            "recent_random_reward": recent.random_reward / recent.steps,
            "recent_pulls": self._by_arm(recent),
        }

    def get_state(self) -> State | None:
        return self._engine.get_state() | {"totals": vars(self._totals)} if self.done else None

    def result(self) -> Result:
        return {
            "data": self.description,
            "steps": self.done,
            **self._scores(),
            **self._budget(),
            "pulls": self._by_arm(self._totals),
            "feedback_delay": self.settings.feedback_delay,
            "timing": {"hosts": self._engine.hosts()},
        }

    def artifacts(self) -> dict[str, Any]:
        policy = self._policy()
        recipe = {"encoding.json": policy.encoding.recipe} if policy.encoding else {}
        return {"policy.safetensors": policy} | recipe

    def close(self) -> None:
        engine = self._engine
        self._engine = None
        if engine is not None:
            engine.close()

    def _policy(self) -> Policy:
        policy = self._problem.new_policy()
        policy.set_posterior(self._engine.get_state()["posterior"])
        return policy

    def _budget(self) -> dict[str, Any]:
        spending = None if self.settings.policy.budget is None else self._policy().spending()
        return {"budget": spending.budget, "budget_feasible": spending.feasible} if spending else {}

    def _scores(self) -> dict[str, float]:
        totals = self._totals
        return {
            "mean_reward": totals.reward / totals.steps,
            **({} if math.isnan(totals.cost) else {"mean_cost": totals.cost / totals.steps}),
            "regret": totals.regret,
            "random_mean_reward": totals.random_reward / totals.steps,
            "random_regret": totals.random_regret,
        }

    def _by_arm(self, stats: Totals) -> dict[str, int]:
        return dict(zip(map(str, self._problem.arms), stats.pulls.tolist(), strict=True))


def _steps_per_row(settings: BanditSettings, total: int) -> int:
    """Return the steps per metrics row: a multiple of the sync interval, so logging alters no decision."""
    stride = settings.steps_between_syncs
    if settings.log_every is None:
        return stride * math.ceil(min(total / _ROWS, _MAX_STEPS_PER_ROW) / stride)
    if settings.log_every % stride:
        raise SettingError(
            "log_every", f"it must be a multiple of {stride:,}, the steps between two full updates."
        )
    return settings.log_every
