"""The offline job, and building the learner that it names."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from manyarms.core.folder import RunFolder
from manyarms.core.imports import Reference
from manyarms.core.job import Exportable, Metrics, Result, Tunable
from manyarms.core.saved import load
from manyarms.core.source import Source
from manyarms.envs.sequential import SequentialEnv
from manyarms.errors import InputError, SettingError, as_setting_error
from manyarms.offline.recording import record
from manyarms.offline.report import REPORTER
from manyarms.offline.settings import NEURAL, Algorithm, OfflineSettings
from manyarms.offline.training import POLICY_FILE, EnvEvaluator, Plan, TrainingJob, action_space, fit_of_env
from manyarms.offline.transitions.pieces import Fit
from manyarms.offline.transitions.reading import read_log, with_names
from manyarms_models.bandits.linear import DiscreteBandit, Kind, check_size
from manyarms_models.exporting import Traceable
from manyarms_models.offline import (
    Hooks,
    LearnerAdapter,
    LinearLearner,
    NamedTransitions,
    OfflinePolicy,
    Schedule,
    Transitions,
    checked_widths,
    described,
    digest,
    require_one_step,
    traceable_policy,
)
from manyarms_models.seeding import seeded_globals
from manyarms_models.spaces import Bounds, describe_actions
from manyarms_models.state import State


def own_code(settings: OfflineSettings) -> Reference | None:
    """Return the reference to the user's learner, or else to their network."""
    algorithm = settings.algorithm
    key = "network" if algorithm.factory is None else "factory"
    text = None if algorithm.is_bandit else getattr(algorithm, key)
    return None if text is None else Reference(f"algorithm.{key}", text, settings.folder)


def network_of(settings: OfflineSettings) -> Callable[[int, int], Any] | None:
    """Return the user's network factory, in the form that the learners take."""
    if (reference := own_code(settings)) is None:
        return None
    options = settings.algorithm.options
    return lambda inputs, outputs: reference.call(
        options, "algorithm.options", inputs=inputs, outputs=outputs
    )


def check_learner(settings: OfflineSettings, plan: Plan) -> None:
    """Raise what `build_learner` would, without building a learner of ours, which would claim the GPU."""
    algorithm = settings.algorithm
    actions = len(plan.actions.low) if isinstance(plan.actions, Bounds) else plan.actions
    features = plan.log.observations.shape[1]
    if own_code(settings):
        build_learner(settings.model_copy(update={"device": "cpu"}), plan)
    elif algorithm.is_bandit:
        with as_setting_error("algorithm.kind"):
            require_one_step(plan.log)
            check_size(actions, features)
    else:
        with as_setting_error("algorithm.hidden"):
            checked_widths(features, algorithm.hidden, actions)


def build_learner(settings: OfflineSettings, plan: Plan) -> Any:
    """Build the learner. It sees no held-out episode, not even to standardise by."""
    log = plan.training_log()
    actions = plan.actions
    algorithm = settings.algorithm
    features = log.observations.shape[1]
    seed = settings.seed
    device = settings.device_here()
    if algorithm.factory is not None and (factory := own_code(settings)):
        with seeded_globals(seed, device):
            offered = {"actions": actions, "features": features, "transitions": log, "seed": seed}
            return _checked(factory.call(algorithm.options, "algorithm.options", **offered, device=device))
    arguments: dict[str, Any] = algorithm.arguments() | {"seed": seed, "device": device}
    with as_setting_error("algorithm.network" if algorithm.network else "algorithm"):
        if algorithm.is_bandit:
            count = cast(int, actions)
            names = [str(name) if isinstance(name, float) else name for name in log.action_names or ()]
            arms = names if len(names) == count else count
            return DiscreteBandit(arms, features, kind=cast(Kind, algorithm.kind), **arguments)
        examples = log.observations if algorithm.standardize else features
        return NEURAL[algorithm.kind](actions, examples, network=network_of(settings), **arguments)


def _checked(learner: Any) -> Any:
    if isinstance(learner, LinearLearner):
        return learner
    with as_setting_error("algorithm.factory"):
        adapter = LearnerAdapter.of(learner)
        if not adapter.storable:
            raise SettingError(
                "algorithm.factory",
                "the learner needs state_dict() and load_state_dict(state), so that it can be stored.",
            )
        adapter.get_state()
        adapter.policy()
    return learner


class OfflineJob(TrainingJob[OfflineSettings], Tunable[OfflineSettings], Exportable):
    settings_type = OfflineSettings
    objectives: ClassVar = {"best_reward": "max"}
    reporter = REPORTER

    def __init__(self, settings: OfflineSettings) -> None:
        env = None
        if settings.env is not None:
            env = SequentialEnv.load(
                settings.env, settings.folder, settings.env_options, settings.max_episode_steps
            )
        fit = _fit(settings, env)
        log = _read(settings, env, fit)
        if log.continuous and "algorithm" not in settings.model_fields_set:
            if fit.actions is None and _takes_few_values(log.actions):
                log = _read(settings, env, replace(fit, needs_continuous=False))
            else:
                settings = settings.model_copy(update={"algorithm": Algorithm(kind="iql")})
        actions = action_space(log, fit.actions)
        schedule = Schedule(
            settings.epochs,
            settings.updates_per_epoch,
            settings.batch_size,
            settings.log_every,
            settings.seed,
        )
        with as_setting_error("batch_size"):
            schedule.require_room(log.observations.shape[1])
        evaluation = settings.evaluation
        with as_setting_error("data"):
            super().__init__(
                settings, Plan.of(log, actions, schedule, env, evaluation.holdout, evaluation.gamma)
            )
        check_learner(settings, self._plan)
        self._reward_metric = _function(settings, "evaluation.reward_metric", evaluation.reward_metric)
        self.fingerprint = digest(log)
        self.description = f"{described(log)}; {describe_actions(actions)}"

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
        self._model = build_learner(settings, plan)
        with as_setting_error("algorithm"):
            learner = plan.adapt(self._model)
        if plan.env is not None:
            code = own_code(settings)
            self._evaluator = EnvEvaluator(
                plan.env,
                plan.log,
                settings.seed,
                settings.evaluation.episodes,
                settings.evaluation.confirm_episodes,
                settings.resources(),
                on_each_actor=code.load if code else int,
            )
        hooks = Hooks(
            stop_fn=lambda best: settings.stop_reward is not None and best >= settings.stop_reward,
            reward_metric=self._reward_metric or _sole_agent,
        )
        self._logged_reward = plan.logged_reward()
        self._begin(learner, hooks, state)

    def step(self) -> Metrics:
        row = super().step()
        return row | {"logged_reward": self._logged_reward} if "epoch" in row else row

    def result(self) -> Result:
        outcome = self.training.summary()
        comparison = outcome.comparison
        algorithm = self.settings.algorithm
        return {
            "data": self.description,
            "algorithm": algorithm.kind or algorithm.factory,
            "verdict": comparison.verdict,
            "reason": comparison.reason,
            "difference": comparison.difference,
            "interval": comparison.interval,
            "coverage": comparison.coverage,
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
                "hosts": self._evaluator.hosts() if self._evaluator else [],
            },
        }

    def artifacts(self) -> dict[str, Any]:
        bandit = {"bandit.safetensors": self._model} if isinstance(self._model, LinearLearner) else {}
        return {POLICY_FILE: self._learner.artifact(self.training.best_policy)} | bandit

    @staticmethod
    def traceable(folder: Path) -> Traceable:
        policy = load(folder / POLICY_FILE)
        if not isinstance(policy, OfflinePolicy):
            raise InputError(
                f"{folder} holds a learner of your own, whose act cannot be traced. Export its module with "
                "torch.onnx.export, or give it to a built-in learner as its network."
            )
        experiment = RunFolder(folder).experiment  # offline_trainer writes none
        try:
            network = experiment.exists() and network_of(Source.of(experiment).settings(OfflineSettings))
            return traceable_policy(policy.with_network(network) if network else policy)
        except ValueError as error:
            raise InputError(f"{folder}: {error}") from None


def _fit(settings: OfflineSettings, env: SequentialEnv | None) -> Fit:
    """Combine what the environment, the data keys and the algorithm expect of the log. They must agree."""
    declared = settings.data.actions
    fit = fit_of_env(env) if env else Fit("data.actions")
    if isinstance(declared, list):
        with as_setting_error("data.actions"):
            fit = with_names(fit, declared)
    elif env and declared is not None and (fit.continuous or declared != env.actions):
        raise SettingError("data.actions", f"{env.name} has {describe_actions(env.actions)}; remove it.")
    elif limits := settings.data.action_range:
        fit = Fit("data.action_range", actions=Bounds(*np.array([limits.low, limits.high], np.float32)))
    elif declared is not None:
        fit = replace(fit, actions=declared)
    needed = settings.algorithm.needs_continuous if "algorithm" in settings.model_fields_set else None
    if needed is not None and fit.actions is not None and needed != fit.continuous:
        raise SettingError(
            "algorithm.kind",
            f"{fit.owner} has {describe_actions(fit.actions)}, and {settings.algorithm.kind} takes "
            f"{'continuous ones. Use cql, bcq' if needed else 'discrete ones. Use iql'} or bc.",
        )
    return replace(fit, needs_continuous=needed, infer_cuts=settings.data.infer_cuts)


def _read(settings: OfflineSettings, env: SequentialEnv | None, fit: Fit) -> Transitions:
    data = settings.data
    if data.record is not None:
        assert env is not None
        act = _function(settings, "data.record.policy", data.record.policy)
        log = record(env, data.record.steps, act, data.record.epsilon, data.record.seed)
        return NamedTransitions(**vars(log), action_names=fit.action_names) if fit.action_names else log
    assert data.transitions is not None
    naming: Any = data.columns.model_dump(exclude_none=True) if data.columns else {}
    step_limit = data.max_episode_steps or (env.step_limit if env else settings.max_episode_steps)
    return read_log(
        data.transitions, naming, step_limit, fit, sheet=data.sheet, one_step=settings.algorithm.is_bandit
    )


def _takes_few_values(actions: np.ndarray) -> bool:
    """Tell whether fractional actions are a few fixed choices, such as the doses 0.5, 1 and 2."""
    return actions.shape[1] == 1 and len(np.unique(actions)) <= min(16, len(actions) // 20)


def _function(settings: OfflineSettings, key: str, text: str | None) -> Callable[..., Any] | None:
    return None if text is None else Reference(key, text, settings.folder).load()


def _sole_agent(returns: np.ndarray) -> np.ndarray:
    if returns.shape[1] > 1:
        raise SettingError(
            "evaluation.reward_metric",
            f"the env rewards {returns.shape[1]} agents. Name a module:function that reduces an array "
            "(episodes, agents) to one number an episode.",
        )
    return returns
