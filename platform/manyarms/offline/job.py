"""The offline job, and building the learner that it names."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch

from manyarms.core.folder import RunFolder
from manyarms.core.imports import Reference
from manyarms.core.job import Exportable, Metrics, Result, Tunable
from manyarms.core.saved import load
from manyarms.core.source import Source
from manyarms.envs.sequential import SequentialEnv
from manyarms.errors import InputError, SettingError, as_setting_error
from manyarms.offline.environment import EnvEvaluator, fit_of_env, record
from manyarms.offline.report import REPORTER
from manyarms.offline.settings import NEURAL, Algorithm, OfflineSettings
from manyarms.offline.training import POLICY_FILE, Hooks, Training, action_space
from manyarms.offline.transitions.pieces import Fit
from manyarms.offline.transitions.reading import read_log, with_names
from manyarms_models.bandits.linear import DiscreteBandit, Kind, check_size
from manyarms_models.exporting import Traceable
from manyarms_models.offline import (
    LinearLearner,
    NamedTransitions,
    OfflinePolicy,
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


def network_of(settings: OfflineSettings) -> Callable[[int, int], Any] | None:
    """Return the user's network factory, in the form that the learners take."""
    if (reference := settings.own_code()) is None:
        return None
    options = settings.algorithm.options
    return lambda inputs, outputs: reference.call(
        options, "algorithm.options", inputs=inputs, outputs=outputs
    )


class OfflineJob(Training[OfflineSettings], Tunable[OfflineSettings], Exportable):
    settings_type = OfflineSettings
    objectives: ClassVar = {"best_reward": "max"}
    reporter = REPORTER
    reward_metric_key = "evaluation.reward_metric"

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
        with as_setting_error("data"):
            super().__init__(settings, log, action_space(log, fit.actions), env)
        self._check_learner()
        self.hooks = Hooks(
            stop_fn=lambda best: settings.stop_reward is not None and best >= settings.stop_reward,
            reward_metric=_function(settings, "evaluation.reward_metric", settings.evaluation.reward_metric),
        )
        self.fingerprint = digest(log)
        self.description = f"{described(log)}; {describe_actions(self.actions)}"

    def check_objective(self, metric: str, by: float) -> None:
        if self.settings.updates_per_epoch > math.ceil(by):
            raise SettingError(
                "updates_per_epoch",
                f"trials are compared after {math.ceil(by):,} updates, before any trained policy is "
                "evaluated. Lower it, and raise epochs.",
            )

    def start(self, state: State | None) -> None:
        self._model = self.build_learner(self.settings.device_here())
        with as_setting_error("algorithm"):
            self.learner = self.adapt(self._model)
        self._logged_reward = self.evaluator.logged_reward()
        super().start(state)

    def step(self) -> Metrics:
        row = super().step()
        if "epoch" in row:
            row |= {"logged_reward": self._logged_reward, "evaluated_by": self.evaluator.name}
        return row

    def result(self) -> Result:
        outcome = self.summary()
        algorithm = self.settings.algorithm
        return {
            "data": self.description,
            "algorithm": algorithm.kind or algorithm.factory,
            **asdict(outcome.comparison),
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
                "hosts": self.evaluator.hosts() if isinstance(self.evaluator, EnvEvaluator) else [],
            },
        }

    def artifacts(self) -> dict[str, Any]:
        bandit = {"bandit.safetensors": self._model} if isinstance(self._model, LinearLearner) else {}
        return {POLICY_FILE: self.learner.artifact(self.best_policy)} | bandit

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

    def build_learner(self, device: torch.device) -> Any:
        """Build the learner. Held-out episodes are hidden from it, even for standardising observations."""
        settings = self.settings
        algorithm = settings.algorithm
        log = self.log if settings.env else self.log[self.evaluator.training_rows]
        features = log.observations.shape[1]
        arguments: dict[str, Any] = algorithm.arguments() | {"seed": settings.seed, "device": device}
        if algorithm.factory is not None and (factory := settings.own_code()):
            arguments |= {"actions": self.actions, "features": features, "transitions": log}
            with seeded_globals(settings.seed, device):
                return factory.call(algorithm.options, "algorithm.options", **arguments)
        with as_setting_error("algorithm.network" if algorithm.network else "algorithm"):
            if algorithm.is_bandit:
                names = [str(name) if isinstance(name, float) else name for name in log.action_names or ()]
                arms = names if len(names) == self.actions else cast(int, self.actions)
                return DiscreteBandit(arms, features, kind=cast(Kind, algorithm.kind), **arguments)
            examples = log.observations if algorithm.standardize else features
            return NEURAL[algorithm.kind](self.actions, examples, network=network_of(settings), **arguments)

    def _check_learner(self) -> None:
        """Raise the errors that `start` would, without building a built-in learner or claiming the GPU."""
        algorithm = self.settings.algorithm
        actions = len(self.actions.low) if isinstance(self.actions, Bounds) else self.actions
        features = self.log.observations.shape[1]
        if self.settings.own_code():
            with as_setting_error("algorithm.factory"):
                learner = self.adapt(self.build_learner(torch.device("cpu")))
                if not learner.storable:
                    raise ValueError(
                        "the learner needs state_dict() and load_state_dict(state), so that it can be stored."
                    )
                learner.get_state()
                learner.policy()
        elif algorithm.is_bandit:
            with as_setting_error("algorithm.kind"):
                require_one_step(self.log)
                check_size(actions, features)
        else:
            with as_setting_error("algorithm.hidden"):
                checked_widths(features, algorithm.hidden, actions)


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
