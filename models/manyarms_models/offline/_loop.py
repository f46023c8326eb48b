"""The offline training loop, in steps between which it can be put down."""

import math
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch

from manyarms_models import checks
from manyarms_models.offline._trainee import Policy, Trainee
from manyarms_models.offline._transitions import Batches, Transitions
from manyarms_models.seeding import seeded_globals
from manyarms_models.state import State

Ending = Literal["epochs", "stop_fn", "nan_loss"]

_UPDATES_AVERAGED = 100
_MAX_BATCH_VALUES = 10**8


class Judge(Protocol):
    @property
    def name(self) -> Literal["env", "fqe"]: ...

    def returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        """A return for each episode, or (episodes, agents). Fresh episodes play no part in any choice."""


@dataclass(frozen=True)
class Schedule:
    epochs: int
    updates_per_epoch: int
    batch_size: int
    log_every: int
    seed: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.whole_number(name, value, at_least=0 if name == "seed" else 1)

    @property
    def updates(self) -> int:
        return self.epochs * self.updates_per_epoch

    def require_room(self, features: int) -> None:
        if self.batch_size > (most := _MAX_BATCH_VALUES // features):
            raise ValueError(f"batch_size is {self.batch_size:,}; with these features the most is {most:,}.")


@dataclass(frozen=True)
class Hooks:
    test_fn: Callable[[int, int], object] | None = None
    save_fn: Callable[[Any], object] | None = None
    stop_fn: Callable[[float], object] | None = None
    reward_metric: Callable[[np.ndarray], Any] | None = None

    def __post_init__(self) -> None:
        for name, hook in vars(self).items():
            if hook is not None and not callable(hook):
                raise ValueError(f"{name} is {hook!r}; it must be a function.")


@dataclass(frozen=True)
class Evaluation:
    """The mean and the deviation of a policy's returns, after `update` updates."""

    epoch: int
    update: int
    reward: float
    reward_std: float


@dataclass(frozen=True)
class OfflineSummary:
    """How a training ended."""

    policy: Any
    """The best: an `OfflinePolicy`, or a copy of your own learner as it then stood."""
    best_reward: float
    """The highest mean return of any evaluation. As a maximum of noisy means, it flatters."""
    best_reward_std: float
    best_epoch: int
    confirmed_reward: float
    """The best policy's mean on fresh episodes."""
    confirmed_reward_std: float
    evaluations: tuple[Evaluation, ...]
    evaluated_by: Literal["env", "fqe"]
    updates: int
    ended_by: Ending
    losses: dict[str, float]
    """The means of the last 100 updates."""
    train_seconds: float
    evaluation_seconds: float
    folder: Path | None = None
    """Where the best policy and the metrics are."""

    @property
    def updates_per_second(self) -> float:
        return self.updates / self.train_seconds if self.updates else 0.0


class Training:
    """Evaluate; then for each epoch, update on batches of `rows` and evaluate again. The best is kept."""

    def __init__(
        self,
        trainee: Trainee,
        log: Transitions,
        rows: np.ndarray,
        judge: Judge,
        schedule: Schedule,
        hooks: Hooks,
    ) -> None:
        self._trainee = trainee
        self._judge = judge
        self._schedule = schedule
        self._hooks = hooks
        self._batches = Batches(log, rows, schedule.batch_size, schedule.seed)
        self._device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        self.updates = 0
        self.ended_by: Ending | None = None
        self.best_policy: Any = None
        self._evaluations: list[Evaluation] = []
        self._best_epoch = 0
        self._recent: dict[str, deque[float]] = {}
        self._seconds = {"train": 0.0, "evaluation": 0.0}

    @property
    def losses(self) -> dict[str, float]:
        return {name: statistics.fmean(recent) for name, recent in self._recent.items()}

    @property
    def best(self) -> Evaluation:
        return self._evaluations[self._best_epoch]

    @property
    def status(self) -> str:
        """One line for a progress bar."""
        losses = "".join(f"{name} {loss:.3g}, " for name, loss in self.losses.items())
        return f"{losses}best {self.best.reward:.4g} (epoch {self.best.epoch})" if self._evaluations else ""

    def step(self) -> dict[str, Any]:
        """Work up to the next multiple of `log_every` or the epoch's end, and give a row of metrics."""
        schedule = self._schedule
        row = {}
        epoch_end = len(self._evaluations) * schedule.updates_per_epoch
        if self.updates < epoch_end:
            self._train(min(epoch_end, (self.updates // schedule.log_every + 1) * schedule.log_every))
            row["losses"] = self.losses
        if self.updates == epoch_end and self.ended_by is None:
            evaluation = self._evaluate()
            row |= asdict(evaluation)
            if (
                self._hooks.stop_fn
                and math.isfinite(self.best.reward)
                and self._hooks.stop_fn(self.best.reward)
            ):
                self.ended_by = "stop_fn"
            elif evaluation.epoch == schedule.epochs:
                self.ended_by = "epochs"
        return {"update": self.updates, **row, "best_reward": self.best.reward, "best_epoch": self.best.epoch}

    def summary(self) -> OfflineSummary:
        """Evaluate the winner once more, on fresh episodes."""
        assert self.ended_by is not None
        confirmed, confirmed_std = self._measure(self.best_policy, fresh=True)
        return OfflineSummary(
            policy=self.best_policy,
            best_reward=self.best.reward,
            best_reward_std=self.best.reward_std,
            best_epoch=self.best.epoch,
            confirmed_reward=confirmed,
            confirmed_reward_std=confirmed_std,
            evaluations=tuple(self._evaluations),
            evaluated_by=self._judge.name,
            updates=self.updates,
            ended_by=self.ended_by,
            losses=self.losses,
            train_seconds=self._seconds["train"],
            evaluation_seconds=self._seconds["evaluation"],
        )

    def get_state(self) -> State | None:
        if not self._evaluations:
            return None
        return {
            "learner": self._trainee.get_state(),
            "best_policy": self._trainee.product(self.best_policy).get_state(),
            "best_epoch": self._best_epoch,
            "updates": self.updates,
            "ended_by": self.ended_by,
            "evaluations": [asdict(evaluation) for evaluation in self._evaluations],
            "recent": {name: list(recent) for name, recent in self._recent.items()},
            "seconds": dict(self._seconds),
        }

    def set_state(self, state: State) -> None:
        self._trainee.set_state(state["learner"])
        self.best_policy = self._trainee.policy_from(state["best_policy"])
        self._best_epoch = state["best_epoch"]
        self.updates = state["updates"]
        self.ended_by = state["ended_by"]
        self._evaluations = [Evaluation(**evaluation) for evaluation in state["evaluations"]]
        self._recent = {name: deque(recent, _UPDATES_AVERAGED) for name, recent in state["recent"].items()}
        self._seconds = dict(state["seconds"])

    def _train(self, until: int) -> None:
        with self._timing("train"), self._seeded(3, self.updates):
            while self.updates < until:
                losses = self._trainee.update(batch := self._batches[self.updates])
                self.updates += 1
                if broken := [name for name, loss in losses.items() if not math.isfinite(loss)]:
                    self._give_up(f"{broken[0]} is {losses[broken[0]]}")
                    return
                for name, loss in losses.items():
                    self._recent.setdefault(name, deque(maxlen=_UPDATES_AVERAGED)).append(loss)
            if until % self._schedule.updates_per_epoch == 0 and self._trainee.has_diverged(batch):
                self._give_up("the learner's values became NaN or infinite")

    def _give_up(self, fault: str) -> None:
        self.ended_by = "nan_loss"
        warnings.warn(
            f"At update {self.updates:,}, {fault}, so training stopped. "
            f"The best policy, of epoch {self.best.epoch}, is kept. Try a lower lr.",
            stacklevel=1,
        )

    def _evaluate(self) -> Evaluation:
        epoch = len(self._evaluations)
        if self._hooks.test_fn:
            self._hooks.test_fn(epoch, self.updates)
        policy = self._trainee.policy()
        evaluation = Evaluation(epoch, self.updates, *self._measure(policy, fresh=False))
        self._evaluations.append(evaluation)
        if epoch == 0 or _rank(evaluation.reward) > _rank(self.best.reward):
            self._best_epoch = epoch
            self.best_policy = policy
            if self._hooks.save_fn:
                self._hooks.save_fn(policy)
        return evaluation

    def _measure(self, policy: Policy, *, fresh: bool) -> tuple[float, float]:
        with self._timing("evaluation"), self._seeded(6, int(fresh)):
            returns = self._judge.returns(policy, fresh=fresh)
        episodes = len(returns)
        metric = self._hooks.reward_metric
        if metric is None and returns.size != episodes:
            raise ValueError(
                f"Each episode has {returns.size // episodes} agents' rewards. Give a reward_metric that "
                "reduces an array (episodes, agents) to one number an episode."
            )
        reduced = np.asarray(metric(returns.reshape(episodes, -1)), dtype=float) if metric else returns
        if reduced.size != episodes:
            raise ValueError(f"reward_metric gave the shape {reduced.shape}; it must give ({episodes},).")
        if not np.isfinite(reduced).all():
            warnings.warn("An evaluation's return is NaN or infinite, so it ranks last.", stacklevel=1)
            return math.nan, math.nan
        return float(reduced.mean()), float(reduced.std())

    def _seeded(self, *stream: int) -> AbstractContextManager[None]:
        """A learner's dropout, say, draws from the global generators, and must do the same after a resume."""
        key = np.random.SeedSequence(self._schedule.seed, spawn_key=stream)
        return seeded_globals(int(key.generate_state(1)[0]), self._device)

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - began


def _rank(reward: float) -> float:
    return -math.inf if math.isnan(reward) else reward
