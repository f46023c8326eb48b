"""The RLlib engine: the same job, played by a real `Algorithm` and its env runners."""

import tempfile
from typing import Any

from manyarms.experiment.job import Resources
from manyarms.jobs.bandit.arena import Arena, ArenaPlan, Tally
from manyarms.jobs.bandit.engine import Stretch
from manyarms.jobs.bandit.settings import BanditSettings
from manyarms.runtime.actors import translating_ray_errors
from manyarms.runtime.placement import worker_bundle
from manyarms_models.rllib import LinearBandit, LinearBanditConfig
from manyarms_models.state import State


class _RunnerArena(Arena):
    def __init__(self, context: Any) -> None:
        worker, states = max(0, context.worker_index - 1), context["states"]
        super().__init__(context["plan"], worker, states[worker]["arena"] if states else None)


class _Algorithm(LinearBandit):
    def _setup_logdir(self) -> None:
        # Nothing is logged there, and RLlib would leave an empty folder in ~/ray_results for every run.
        self._logdir = tempfile.gettempdir()


class RLlibEngine:
    """Every runner makes `batch` decisions; then the driver learns them all and syncs the posterior."""

    def __init__(
        self, settings: BanditSettings, plan: ArenaPlan, resources: Resources, state: State | None
    ) -> None:
        states = state["workers"] if state else None
        bundle = worker_bundle(resources)
        config = (
            LinearBanditConfig(_Algorithm)
            .environment(_RunnerArena, env_config={"plan": plan, "states": states}, disable_env_checking=True)
            .env_runners(
                num_env_runners=settings.workers,
                num_cpus_per_env_runner=bundle["CPU"],
                num_gpus_per_env_runner=bundle.get("GPU", 0),
            )
            .resources(num_gpus=int(settings.device == "cuda" and not settings.workers))
            .training(
                alpha=settings.policy.alpha,
                ridge=settings.policy.ridge,
                model={"custom_model_config": {"seed": settings.seed}},
            )
            # A runner that RLlib restarted would begin its environment anew.
            .fault_tolerance(restart_failed_env_runners=False)
            .debugging(log_sys_usage=False)
        )
        config.kind = settings.policy.kind
        self._arms = plan.problem.shape.arms
        self._stride = settings.steps_between_syncs
        self._remote = settings.workers > 0
        with translating_ray_errors():
            self._algorithm = config.build_algo()
            if state and states:
                self._algorithm.get_policy().set_weights(state["posterior"])
                self._algorithm.env_runner_group.sync_weights(timeout_seconds=None)
                self._on_runners(
                    lambda r: setattr(_stream(r), "state", states[max(0, r.worker_index - 1)]["rng"])
                )

    def play(self, steps: int) -> Stretch:
        with translating_ray_errors():
            for done in range(0, steps, self._stride):
                self._algorithm.play(min(self._stride, steps - done))
            reports = self._on_runners(_report)
        tally = sum((tally for tally, _ in reports), Tally.empty(self._arms))
        return Stretch(tally, self._algorithm.get_policy().get_weights(), [state for _, state in reports])

    def close(self) -> None:
        self._algorithm.stop()

    def _on_runners(self, function: Any) -> list[Any]:
        return self._algorithm.env_runner_group.foreach_env_runner(
            function, local_env_runner=not self._remote
        )


def _stream(runner: Any) -> Any:
    return runner.get_policy().model.regression.rng.bit_generator


def _report(runner: Any) -> tuple[Tally, State]:
    runner.get_metrics()  # RLlib keeps a record of every episode until someone asks
    arena = runner.env.unwrapped
    return arena.take_tally(), {"arena": arena.get_state(), "rng": _stream(runner).state}
