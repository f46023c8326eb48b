"""The bandit job."""

import math
from dataclasses import asdict
from typing import Any, ClassVar

from manyarms.bandits.simulate.engine import Engine
from manyarms.bandits.simulate.native import NativeEngine
from manyarms.bandits.simulate.policies import new_bandit
from manyarms.bandits.simulate.problem import Problem
from manyarms.bandits.simulate.report import REPORTER
from manyarms.bandits.simulate.runner import RewardStats, RunnerPlan
from manyarms.bandits.simulate.settings import BanditSettings
from manyarms.core.job import Metrics, Result, Tunable
from manyarms.errors import SettingError, as_setting_error
from manyarms_models.bandits import linear
from manyarms_models.bandits.features import Encoding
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
        problem = Problem.load(settings)
        _check_policy(settings, problem.shape)
        self.total = settings.steps or problem.rows or _DEFAULT_ENV_STEPS
        self._steps_per_row = _steps_per_row(settings, self.total)
        super().__init__(settings.model_copy(update={"steps": self.total, "log_every": self._steps_per_row}))
        self.fingerprint = problem.fingerprint
        self.description = problem.description
        self._plan = RunnerPlan(problem, settings.seed, max(1, settings.workers), settings.baseline)
        self._engine: Engine | None = None

    def start(self, state: State | None) -> None:
        if not self.settings.workers and self.settings.device == "cuda":
            self.settings.device_here()
        self._state = state
        self._totals = (
            RewardStats(**state["totals"]) if state else RewardStats.empty(self._plan.problem.shape.arms)
        )
        self.done = self._totals.steps
        resources = self.settings.resources()
        if resources and self.settings.engine == "rllib":
            from manyarms.bandits.simulate.rllib import RLlibEngine

            self._engine = RLlibEngine(self.settings, self._plan, resources, state)
        else:
            self._engine = NativeEngine(self.settings, self._plan, resources, state)

    def step(self) -> Metrics:
        assert self._engine is not None
        report = self._engine.play(min(self._steps_per_row, self.total - self.done))
        recent = report.stats
        self._totals += recent
        self.done = self._totals.steps
        self._state = {
            "totals": asdict(self._totals),
            "posterior": report.knowledge,
            "workers": report.workers,
        }
        return {
            "step": self.done,
            **self._scores(),
            "recent_reward": recent.reward / recent.steps,
            "recent_random_reward": recent.random_reward / recent.steps,
            "recent_pulls": self._by_arm(recent),
        }

    def get_state(self) -> State | None:
        return self._state

    def result(self) -> Result:
        return {
            "data": self.description,
            "steps": self.done,
            **self._scores(),
            "pulls": self._by_arm(self._totals),
            "feedback_delay": self.settings.feedback_delay,
            "timing": {"hosts": self._engine.hosts() if self._engine else []},
        }

    def artifacts(self) -> dict[str, Any]:
        assert self._state is not None
        problem = self._plan.problem
        bandit = new_bandit(self.settings, problem.shape, arms=problem.arms)
        bandit.set_posterior(self._state["posterior"])
        if not problem.encoding:
            return {"policy.safetensors": bandit}
        bandit.encoding = Encoding(problem.encoding)
        return {"policy.safetensors": bandit, "encoding.json": problem.encoding}

    def close(self) -> None:
        engine = self._engine
        self._engine = None
        if engine is not None:
            engine.close()

    def _scores(self) -> dict[str, float]:
        totals = self._totals
        return {
            "mean_reward": totals.reward / totals.steps,
            "regret": totals.regret,
            "random_mean_reward": totals.random_reward / totals.steps,
            "random_regret": totals.random_regret,
        }

    def _by_arm(self, stats: RewardStats) -> dict[str, int]:
        return dict(zip(map(str, self._plan.problem.arms), stats.pulls.tolist(), strict=True))


def _check_policy(settings: BanditSettings, shape: linear.BanditShape) -> None:
    if settings.policy.kind in linear.KINDS:
        with as_setting_error("data"):
            linear.check_size(1 if shape.parametric else shape.arms, shape.features)
    with as_setting_error("policy"):
        new_bandit(settings, shape)


def _steps_per_row(settings: BanditSettings, total: int) -> int:
    """Rows end where all workers have learnt everything, so that logging never changes a decision."""
    stride = settings.steps_between_syncs
    if settings.log_every is None:
        return stride * math.ceil(min(total / _ROWS, _MAX_STEPS_PER_ROW) / stride)
    if settings.log_every % stride:
        raise SettingError(
            "log_every", f"it must be a multiple of {stride:,}, the steps between two full updates."
        )
    return settings.log_every
