"""The offline job."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from manyarms.data.transitions.checking import Fit
from manyarms.data.transitions.reading import read_log
from manyarms.envs.sequential import SequentialEnv
from manyarms.errors import SettingError, as_setting_error
from manyarms.experiment.imports import Reference
from manyarms.experiment.job import Metrics, Result, Tunable
from manyarms.jobs.offline.judge import EnvJudge
from manyarms.jobs.offline.learners import build_learner, check_learner, factory_of
from manyarms.jobs.offline.plan import POLICY_FILE, Plan, warn_of_unlogged_actions
from manyarms.jobs.offline.recording import record
from manyarms.jobs.offline.report import REPORTER
from manyarms.jobs.offline.settings import OfflineSettings
from manyarms.runs.saved import save
from manyarms_models.offline import Bandit, Hooks, Schedule, Transitions, described, digest
from manyarms_models.state import State


class OfflineJob(Tunable[OfflineSettings]):
    settings_type = OfflineSettings
    unit = "update"
    objectives: ClassVar = {"best_reward": "max"}
    reporter = REPORTER

    def __init__(self, settings: OfflineSettings) -> None:
        super().__init__(settings)
        settings.device_here()
        self._env = None
        if settings.env is not None:
            self._env = SequentialEnv.load(
                settings.env, settings.folder, settings.env_options, settings.max_episode_steps
            )
        log, actions = self._read()
        schedule = Schedule(
            settings.epochs,
            settings.updates_per_epoch,
            settings.batch_size,
            settings.log_every,
            settings.seed,
        )
        with as_setting_error("batch_size"):
            schedule.require_room(log.observations.shape[1])
        with as_setting_error("data"):
            evaluation = settings.evaluation
            self._plan = Plan.of(log, actions, schedule, self._env, evaluation.holdout, evaluation.gamma)
        check_learner(settings, self._plan)
        warn_of_unlogged_actions(log, actions)
        self._reward_metric = self._function("evaluation.reward_metric", evaluation.reward_metric)
        self.total = schedule.updates
        self.fingerprint = digest(log)
        self.description = f"{described(log)}; {actions:,} actions"
        self._judge: EnvJudge | None = None
        self._ended = False

    @property
    def finished(self) -> bool:
        return self._ended

    def check_objective(self, metric: str, by: float) -> None:
        if self.settings.updates_per_epoch > math.ceil(by):
            raise SettingError(
                "updates_per_epoch",
                f"trials are compared after {math.ceil(by):,} updates, before any trained policy is "
                "evaluated. Lower it, and raise epochs.",
            )

    def start(self, state: State | None) -> None:
        settings = self.settings
        plan = self._plan
        self._learner = build_learner(settings, plan)
        with as_setting_error("algorithm"):
            self._trainee = plan.trainee(self._learner)
        if self._env is not None:
            factory = factory_of(settings)
            evaluation = settings.evaluation
            self._judge = EnvJudge(
                self._env,
                settings.seed,
                evaluation.episodes,
                evaluation.confirm_episodes,
                self.settings.resources(),
                on_each_actor=factory.load if factory else int,
            )
        hooks = Hooks(
            save_fn=lambda policy: save(self._trainee.product(policy), self.folder / POLICY_FILE),
            stop_fn=lambda best: settings.stop_reward is not None and best >= settings.stop_reward,
            reward_metric=self._reward_metric or _sole_agent,
        )
        self._training = plan.training(self._trainee, self._judge, hooks)
        if state is not None:
            self._training.set_state(state)
        self._logged_reward = plan.logged_reward()
        self._catch_up()

    def step(self) -> Metrics:
        row = self._training.step()
        self._catch_up()
        return row | {"logged_reward": self._logged_reward} if "epoch" in row else row

    def get_state(self) -> State | None:
        return self._training.get_state()

    def result(self) -> Result:
        outcome = self._training.summary()
        algorithm = self.settings.algorithm
        return {
            "data": self.description,
            "algorithm": algorithm.kind or algorithm.factory,
            "best_reward": outcome.best_reward,
            "best_reward_std": outcome.best_reward_std,
            "best_epoch": outcome.best_epoch,
            "confirmed_reward": outcome.confirmed_reward,
            "confirmed_reward_std": outcome.confirmed_reward_std,
            "logged_reward": self._logged_reward,
            "evaluated_by": outcome.evaluated_by,
            "epochs": outcome.evaluations[-1].epoch,
            "updates": outcome.updates,
            "ended_by": "stop_reward" if outcome.ended_by == "stop_fn" else outcome.ended_by,
            "losses": outcome.losses,
            "timing": {
                "train_seconds": round(outcome.train_seconds, 3),
                "evaluation_seconds": round(outcome.evaluation_seconds, 3),
                "updates_per_second": round(outcome.updates_per_second, 1),
                "hosts": self._judge.hosts() if self._judge else [],
            },
        }

    def artifacts(self) -> dict[str, Any]:
        bandit = {"bandit.safetensors": self._learner} if isinstance(self._learner, Bandit) else {}
        return {POLICY_FILE: self._trainee.product(self._training.best_policy)} | bandit

    def close(self) -> None:
        if self._judge is not None:
            self._judge.close()

    def _catch_up(self) -> None:
        training = self._training
        self.done = training.updates
        self.status = training.status
        self._ended = bool(training.ended_by)

    def _read(self) -> tuple[Transitions, int]:
        """The log, and the number of actions."""
        settings = self.settings
        data = self.settings.data
        env = self._env
        if env and data.actions not in (None, env.actions):
            raise SettingError("data.actions", f"{env.name} has {env.actions}; remove it.")
        if data.record is not None:
            assert env is not None
            act = self._function("data.record.policy", data.record.policy)
            return record(env, data.record.steps, act, data.record.epsilon, data.record.seed), env.actions
        assert data.transitions is not None
        fit = Fit(env.name, env.features, env.actions) if env else Fit("data.actions", None, data.actions)
        naming: Any = data.columns.model_dump(exclude_none=True) if data.columns else {}
        step_limit = data.max_episode_steps or (env.step_limit if env else settings.max_episode_steps)
        log = read_log(
            data.transitions, naming, step_limit, fit, sheet=data.sheet, one_step=settings.algorithm.is_bandit
        )
        return log, fit.actions or int(log.actions.max()) + 1

    def _function(self, key: str, text: str | None) -> Callable[..., Any] | None:
        return None if text is None else Reference(key, text, self.settings.folder).load()


def _sole_agent(returns: np.ndarray) -> np.ndarray:
    if returns.shape[1] > 1:
        raise SettingError(
            "evaluation.reward_metric",
            f"the env rewards {returns.shape[1]} agents. Name a module:function that reduces an array "
            "(episodes, agents) to one number an episode.",
        )
    return returns
