"""Driving a grid's trials through Tune."""

import io
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from threading import Event
from typing import Any

import ray
from ray import tune

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.files import as_write_error, write_atomically, write_json
from manyarms.core.folder import ERROR_FILE, RunFolder
from manyarms.core.interrupts import deferred_interrupts
from manyarms.core.job import Result
from manyarms.core.progress import progress_bar
from manyarms.core.run import checked_checkpoint
from manyarms.core.yaml_files import dump_yaml
from manyarms.distributed.connection import connected, environment, quiet_ray
from manyarms.errors import InputError, RunError, WriteError
from manyarms.tune.capacity import CapacityWatch, careful_removal, reserved_bundles
from manyarms.tune.leaderboard import (
    STOPPED_FILE,
    as_csv,
    grid_result,
    read_outcomes,
    status_of,
    trial_folder,
)
from manyarms.tune.plan import GridPlan, TrialPlan, bundle_for
from manyarms.tune.report import report_grid
from manyarms.tune.schedulers import GroupHalving, HalvingScheduler, PatientSearch, seed_groups
from manyarms.tune.trainable import GridContext, GridTrial, start_folder_store
from manyarms_models.knobs import Knob, KnobTuner, Options, Range, SpaceExhausted

_MAX_REFUSALS = 100
_MAX_TRIAL_RESTARTS = 3


class AdaptiveTrials:
    """Trials that the knob tuner chooses one by one. Each is stored before it starts, for resuming."""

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
        """Return the trial at `index`, asking the tuner if it is new. `None` means the space is used up."""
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
            except InputError as error:  # values that are valid alone may be invalid together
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
        """Report newly ended trials to the tuner. A trial that failed or was stopped ranks last."""
        for trial in self.trials:
            folder = trial_folder(self._folder.path, trial)
            if trial.number not in self._told and status_of(folder) != "unfinished":
                self._told.append(trial.number)
                result = folder.read_result() or {}
                self._tuner.tell(trial.point.varied, result.get(str(self._plan.tune.metric)))


def _knob(kind: str, given: list[Any]) -> Knob:
    if kind == "choice":
        return Options(given)
    if kind == "randint":
        return Range(given[0], given[1] - 1, log=False)
    return Range(float(given[0]), float(given[1]), log=kind == "loguniform")


def run_grid(plan: GridPlan, folder: RunFolder, *, address: str | None, progress: bool) -> Result:
    """Run the trials that have not ended. One that failed before a resume is tried again."""
    began = time.monotonic()
    saved = _checked_listing(plan, folder)
    adaptive = AdaptiveTrials(plan, folder, saved) if plan.tune.search == "bandit" else None
    known = adaptive.trials if adaptive else plan.trials
    for trial in known:
        if (own := trial_folder(folder.path, trial)).metrics.exists():
            checked_checkpoint(own, Checkpoint(trial.settings.defining_values(), trial.fingerprint))
    most_cpus = max(trial.resources.workers * trial.resources.cpus_each for trial in plan.trials)
    with ExitStack() as stack:
        interrupted = stack.enter_context(deferred_interrupts())
        show = stack.enter_context(progress_bar("grid", "trial", len(plan.trials), enabled=progress))
        stack.enter_context(connected(address, most_cpus))
        bundles = reserved_bundles(plan)
        for trial in known:
            _prepare_folder(trial, trial_folder(folder.path, trial))
        watcher = _Watcher(plan, folder, interrupted, show, CapacityWatch(plan, bundles))
        _fit(plan, folder, bundles, watcher, adaptive)
    if watcher.failure:
        raise watcher.failure
    saved = replace(adaptive.saved if adaptive else saved, seconds=saved.seconds + time.monotonic() - began)
    saved.write(folder.checkpoint)
    if interrupted.is_set():
        raise KeyboardInterrupt

    outcomes = read_outcomes(folder)
    result = grid_result(plan.trials[0].settings.job, plan.tune, outcomes)
    result["timing"] |= {"seconds": round(saved.seconds, 3), "folder": str(folder.path)}
    write_atomically(folder.path / "leaderboard.csv", as_csv(result).encode("utf-8-sig"))
    report_grid(plan.job_type, folder, result, outcomes)
    if all(outcome.status not in ("finished", "stopped") for outcome in outcomes):
        error = next((outcome.error for outcome in outcomes if outcome.error), "None reported an error.")
        raise RunError(f"No trial finished. The first error:\n{error}")
    write_json(folder.result, result)
    return folder.read_result() or result


def _checked_listing(plan: GridPlan, folder: RunFolder) -> Checkpoint:
    """Return the grid's checkpoint, which lists its trials, after checking that they are unchanged."""
    settings = {f"tune.{key}": value for key, value in plan.tune.model_dump(exclude={"concurrency"}).items()}
    settings["the number of trials"] = len(plan.trials)
    for trial in plan.trials:
        settings |= {f"trial {trial.name}'s {key}": v for key, v in trial.settings.defining_values().items()}
    listed = [] if plan.tune.search == "bandit" else [trial.listing for trial in plan.trials]
    fingerprint = " ".join(dict.fromkeys(trial.fingerprint for trial in plan.trials))
    return checked_checkpoint(folder, Checkpoint(settings, fingerprint, {"trials": listed}))


def _prepare_folder(trial: TrialPlan, folder: RunFolder) -> None:
    with as_write_error(folder.path):
        folder.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        folder.error.unlink(missing_ok=True)
    write_atomically(folder.experiment, dump_yaml(trial.settings.resolved()).encode())
    if not folder.checkpoint.exists():
        Checkpoint(trial.settings.defining_values(), trial.fingerprint).write(folder.checkpoint)


def _fit(
    plan: GridPlan,
    folder: RunFolder,
    bundles: list[list[dict[str, float]]],
    watcher: "_Watcher",
    adaptive: AdaptiveTrials | None,
) -> None:
    # A scheduler must hear from every trial again, though those that have ended only repeat their scores.
    indices = [i for i in range(len(plan.trials)) if plan.tune.scheduler != "none" or i not in watcher.ended]
    if not indices:
        return
    scheduler = None
    if plan.tune.scheduler != "none":
        groups = seed_groups(plan)
        # a group's seeds run together, so wait least
        indices = [index for group in groups for index in group]
        halving = GroupHalving(plan.tune, groups)
        halving.recall(replace(plan, trials=adaptive.trials) if adaptive else plan, folder.path)
        scheduler = HalvingScheduler(halving, plan.tune.concurrency or len(indices))

    def complete(config: dict[str, Any]) -> bool:
        if adaptive and (trial := adaptive.trial(config["index"])):
            _prepare_folder(trial, trial_folder(folder.path, trial))
            config["varied"] = json.dumps(trial.point.varied)
        return not adaptive or "varied" in config

    folder_store = start_folder_store()
    context = GridContext(plan, bundle_for(plan.source), folder_store, folder.path)
    trainable = tune.with_resources(
        tune.with_parameters(GridTrial, context=context),
        lambda config: tune.PlacementGroupFactory(bundles[config["index"]], strategy="SPREAD"),
    )
    quiet = {"TUNE_DISABLE_SIGINT_HANDLER": "1", "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
    # By default Tune queues many trials ahead, which would be chosen before any result is known.
    variables = quiet | ({"TUNE_MAX_PENDING_TRIALS_PG": "1"} if adaptive else {})
    try:
        # Tune's own files are pickles that nothing here reads again.
        with (
            tempfile.TemporaryDirectory() as storage,
            environment(variables),
            redirect_stdout(io.StringIO()),
            quiet_ray(),  # under the caller's own Ray, Tune would complain of every trial's missing files
            careful_removal(),
        ):
            tune.Tuner(
                trainable,
                param_space={"index": tune.grid_search(indices)},
                tune_config=tune.TuneConfig(
                    scheduler=scheduler,
                    search_alg=PatientSearch(plan.tune.concurrency, complete),
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(
                    storage_path=storage,
                    verbose=0,
                    callbacks=[watcher],
                    stop=watcher,
                    failure_config=tune.FailureConfig(max_failures=_MAX_TRIAL_RESTARTS),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()
    finally:
        ray.kill(folder_store)


class _Watcher(tune.Callback, tune.Stopper):
    """A Tune callback and stopper that records stopped or crashed trials, and aborts the grid if it must."""

    def __init__(
        self,
        plan: GridPlan,
        folder: RunFolder,
        interrupted: Event,
        show: Callable[[int], None],
        capacity: CapacityWatch,
    ) -> None:
        self.interrupted = interrupted
        self._show = show
        self._levels = plan.tune.levels
        self._folders = [trial_folder(folder.path, trial) for trial in plan.trials]
        self.ended = {i for i, own in enumerate(self._folders) if status_of(own) in ("finished", "stopped")}
        self.failure: RunError | None = None
        """The error that aborted the grid, such as a full disk or lost nodes. It is no trial's fault."""
        self._capacity = capacity

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its configuration

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False  # only the scheduler stops single trials

    def stop_all(self) -> bool:
        return self.interrupted.is_set()

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        try:
            self._capacity.check(trials)
        except RunError as error:
            self._give_up(error)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if unwritable := trial.last_result.get("unwritable"):
            self._give_up(WriteError(*unwritable))
        if not self.interrupted.is_set():
            reached = trial.last_result.get("level", 0)
            self._end(trial, STOPPED_FILE, str(sum(level < reached for level in self._levels)))

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._end(trial, ERROR_FILE, f"{trial.get_error() or ''}\nThe trial's process died again and again.")

    def _end(self, trial: Any, file: str, text: str) -> None:
        index = trial.config["index"]
        if status_of(self._folders[index]) == "unfinished":
            try:
                write_atomically(self._folders[index].path / file, text.encode())
            except WriteError as error:
                self._give_up(error)
        self.ended.add(index)
        self._show(len(self.ended))

    def _give_up(self, error: RunError) -> None:
        self.failure = error
        self.interrupted.set()
