"""What a user can do with an experiment. The command line is a thin layer over this."""

import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.folder import RunFolder
from manyarms.core.job import Exportable, Job, Result, Reversible, Tunable
from manyarms.core.kinds import job_type
from manyarms.core.paths import StrPath, is_address, user_path
from manyarms.core.run import report_failure, report_run
from manyarms.core.search import has_ranges, tune_settings, without_tune
from manyarms.core.source import Source
from manyarms.distributed.local import run_to_end
from manyarms.errors import InputError, SettingError, WriteError
from manyarms.tune.leaderboard import grid_result, read_outcomes
from manyarms.tune.plan import GridPlan
from manyarms.tune.report import grid_answer, grid_summary, report_grid
from manyarms_models.exporting import Traceable

if TYPE_CHECKING:
    from manyarms_models.offline import OfflinePolicy

Experiment: TypeAlias = StrPath | Mapping[str, Any]


@dataclass(frozen=True)
class Checked:
    """What `check` found."""

    settings: dict[str, Any]
    """The experiment with every default filled in and every path absolute."""
    data: str
    """One line on the data, as it was understood."""


def run(
    experiment: Experiment,
    *,
    out: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Result:
    """Run an experiment, or a grid of them if it has search ranges.

    Args:
        experiment: A file, or a dict with the same content whose paths start at the working directory.
        out: The run folder, which must be new or empty. By default a new one under `runs/`.
        overrides: Values to replace, by dotted key.
        address: The Ray cluster to use. By default the caller's `ray.init`, or else one that this starts.
        progress: Show progress on standard error.

    Returns:
        What the run's `result.json` holds. `result["timing"]["folder"]` is its folder.

    Raises:
        InputError: If the experiment or its data is wrong.
        RunError: If the run could not go on. `resume` continues it from its last checkpoint.

    Examples:
        >>> import manyarms
        >>> experiment = {"job": "bandit", "data": {"builtin": "digits"}}
        >>> result = manyarms.run(experiment, overrides={"steps": 300}, out="first", progress=False)
        >>> result["steps"]
        300
    """
    source = Source.of(experiment).overridden(overrides or {})
    work = _plan(source)
    was_there = out is not None and os.path.lexists(user_path(out))
    folder = RunFolder.create(None if out is None else user_path(out), source.name, _resolved(work))
    try:
        with folder.locked(), source.locating_errors(), _resumable(folder):
            return _drive(work, folder, address, progress)
    except InputError:
        folder.abandon(was_there=was_there)
        raise


def resume(folder: StrPath, *, address: str | None = None, progress: bool = True) -> Result:
    """Continue a run or a grid from its last checkpoint. A finished one is left as it is.

    Args:
        folder: The run folder.
        address: The Ray cluster to use. By default the caller's `ray.init`, or else one that this starts.
        progress: Show progress on standard error.

    Returns:
        The result that the run would have given without the interruption.

    Raises:
        InputError: If the folder is damaged or in use, or the settings or the data have changed.
        RunError: If the run could not go on.
    """
    run_folder = RunFolder.open(user_path(folder))
    if (result := run_folder.read_result()) is None:
        source = Source.of(run_folder.experiment)
        with run_folder.locked(), source.locating_errors(), _resumable(run_folder):
            return _drive(_plan(source, _pinned(run_folder)), run_folder, address, progress)
    result["timing"]["folder"] = str(run_folder.path)
    return result


def check(experiment: Experiment, *, overrides: Mapping[str, Any] | None = None) -> Checked:
    """Validate an experiment and read its data, without running it.

    Args:
        experiment: A file, or a dict with the same content.
        overrides: Values to replace, by dotted key.

    Returns:
        The resolved `settings`, and in `data` one line on how the data was understood.

    Raises:
        InputError: If the experiment or its data is wrong.

    Examples:
        >>> import manyarms
        >>> manyarms.check({"job": "bandit", "data": {"builtin": "digits"}}).data
        'digits: 1,797 rows, 65 features, 10 arms'
    """
    work = _plan(Source.of(experiment).overridden(overrides or {}))
    return Checked(_resolved(work), work.description)


def report(folder: StrPath, *, bandit: str = "default") -> Path:
    """Write a run's `report.html` again, whether or not it has finished. Or write a page on a live store.

    Args:
        folder: The run folder, or a `LiveBandit`'s store, which may be in use.
        bandit: Which of a store's bandits.

    Returns:
        The path of the page. A store's is its own with `.html` added, or `store.html` for PostgreSQL.

    Raises:
        InputError: If it is neither, or is damaged.
    """
    if is_address(folder) or user_path(folder).is_file():
        from manyarms.bandits.live.report import report_store

        return report_store(folder, bandit)
    run_folder = RunFolder.open(user_path(folder))
    source = Source.of(run_folder.experiment)
    with source.locating_errors():
        name = source.values.get("job")
        kind = job_type(name)
        result = run_folder.read_result()
        if has_ranges(source):
            outcomes = read_outcomes(run_folder)
            result = grid_result(str(name), tune_settings(source, _tunable(kind).objectives), outcomes)
            report_grid(kind, run_folder, result, outcomes)
        else:
            report_run(kind, run_folder, result)
    return run_folder.report


def restore(folder: StrPath) -> dict[str, str]:
    """Put back the original values of the knobs that a run changed.

    Args:
        folder: The folder of a knobs run, which may have been killed.

    Returns:
        The restored values, by knob.

    Raises:
        InputError: If it is not the folder of a knobs run.
        RunError: If a value could not be put back.
    """
    run_folder = RunFolder.open(user_path(folder))
    kind = job_type(Source.of(run_folder.experiment).values.get("job"))
    if not issubclass(kind, Reversible):
        raise InputError(
            f"{run_folder.path} is not a knobs run, so it changed nothing that could be put back."
        )
    with ExitStack() as stack:
        with suppress(WriteError):  # the system must be put back even from a read-only disk
            stack.enter_context(run_folder.locked())
        return kind.undo(run_folder.path)


def export(source: "StrPath | OfflinePolicy", out: StrPath) -> Path:
    """Write a run's policy, or a FedEx run's model, as ONNX with its standardisation inside.

    Args:
        source: The folder of an offline, episodic or FedEx run, of a grid of them, whose best trial is taken,
            or of `offline_trainer`. Or an `OfflinePolicy`.
        out: The file. One that is there is replaced atomically.

    Returns:
        The file's path.

    Raises:
        InputError: The folder holds nothing that can be exported.
        ValueError: The `onnx` extra is not installed.
    """
    from manyarms.interop.onnx import write_onnx
    from manyarms_models.offline import OfflinePolicy, traceable_policy

    model = traceable_policy(source) if isinstance(source, OfflinePolicy) else _traceable(user_path(source))
    write_onnx(model, user_path(out))
    return user_path(out)


def trainable(experiment: Experiment, *, overrides: Mapping[str, Any] | None = None) -> type[Any]:
    """Wrap an experiment as a `ray.tune.Trainable`, for your own `tune.Tuner`.

    Args:
        experiment: A file, or a dict with the same content. It may have no search ranges.
        overrides: Values to replace, by dotted key.

    Returns:
        The class. A trial's config, with dotted or nested keys, overrides the experiment. Each iteration
        reports a metrics row, and the last one the result too. A checkpoint is a run folder.

    Raises:
        InputError: If the experiment or its data is wrong.
    """
    from manyarms.tune.trainable import make_trainable

    source = Source.of(experiment).overridden(overrides or {})
    if has_ranges(source):
        raise InputError(f"{source.place(())}: it has search ranges. Move them to the Tuner's param_space.")
    with source.locating_errors():
        _tunable(job_type(source.values.get("job")))
    return make_trainable(without_tune(source), _prepare)


def summary(result: Result) -> dict[str, str]:
    """Describe a result in a few labelled lines, of which the first is its answer."""
    kind = job_type(result["job"])
    if "groups" in result:
        return {"Result": grid_answer(result)} | grid_summary(kind, result)
    return {"Result": kind.reporter.headline(result)} | kind.reporter.summary(result)


def failure(result: Result) -> str | None:
    """Return why the run failed, or `None`. A grid does not fail when only some of its trials do."""
    return None if "groups" in result else job_type(result["job"]).reporter.failure(result)


def copy_examples(folder: StrPath) -> list[Path]:
    """Copy the shipped experiments into a folder. A file that differs from its example is never replaced."""
    package = Path(__file__).parent
    shipped = (
        package / "_examples" if (package / "_examples").is_dir() else package.parents[1] / "experiments"
    )
    copies = {user_path(folder) / file.name: file for file in sorted(shipped.iterdir()) if file.is_file()}
    for copy, file in copies.items():
        if os.path.lexists(copy) and (not copy.is_file() or copy.read_bytes() != file.read_bytes()):
            raise InputError(f"{copy} already exists and differs from the example. Choose another folder.")
    try:
        user_path(folder).mkdir(parents=True, exist_ok=True)
        for copy, file in copies.items():
            if not copy.exists():
                shutil.copyfile(file, copy)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}. Choose another folder.") from None
    return list(copies)


def _plan(source: Source, pinned: Mapping[str, Any] | None = None) -> Job[Any] | GridPlan:
    prepare = partial(_prepare, pinned=pinned)
    with source.locating_errors():
        kind = job_type(source.values.get("job"))
        if has_ranges(source):
            tunable = _tunable(kind)
            return GridPlan.of(source, tune_settings(source, tunable.objectives), tunable, prepare)
        if source.values.get("tune"):
            tune_settings(source, _tunable(kind).objectives)
            warnings.warn("The tune block has no effect, since no value is a range.", stacklevel=1)
        return prepare(without_tune(source))


def _pinned(folder: RunFolder) -> dict[str, Any]:
    """Return the settings that keep a run as an earlier release began it."""
    with suppress(InputError):  # the runner says what is wrong with a checkpoint
        return Checkpoint.read(folder.checkpoint).pinned
    return {}


def _traceable(path: Path) -> Traceable:
    folder = RunFolder(path)
    if folder.checkpoint.is_file() and not folder.experiment.exists():
        kind = job_type("offline")  # offline_trainer writes no experiment
    else:
        source = Source.of(RunFolder.open(path).experiment)
        kind = job_type(source.values.get("job"))
        if (result := folder.read_result()) is None:
            raise InputError(f"{path}: the run has not finished. Continue it with `manyarms resume {path}`.")
        if has_ranges(source) and issubclass(kind, Exportable):
            if not result["best"]:
                raise InputError(f"{path}: the grid has no best trial. Name a folder in {path / 'trials'}.")
            return _traceable(path / "trials" / result["best"]["name"])
    if not issubclass(kind, Exportable):
        raise InputError(f"{path} has no model to export. Offline, episodic and FedEx runs have one.")
    return kind.traceable(path)


def _tunable(kind: type[Job[Any]]) -> type[Tunable[Any]]:
    if not issubclass(kind, Tunable):
        raise SettingError("job", "this kind has no metric that a search could rank by. Give single values.")
    return kind


def _drive(work: Job[Any] | GridPlan, folder: RunFolder, address: str | None, progress: bool) -> Result:
    if isinstance(work, GridPlan):
        from manyarms.tune.runner import run_grid  # it imports Tune

        return run_grid(work, folder, address=address, progress=progress)
    try:
        return run_to_end(work, folder, address=address, progress=progress)
    except Exception as error:
        if not isinstance(error, InputError):
            report_failure(type(work), folder, error)
        raise


def _prepare(source: Source, pinned: Mapping[str, Any] | None = None) -> Any:
    """Build the job of an experiment without ranges, which reads and checks its data."""
    with source.locating_errors():
        kind = job_type(source.values.get("job"))
        return kind(source.with_defaults(pinned or {}).settings(kind.settings_type))


def _resolved(work: Job[Any] | GridPlan) -> dict[str, Any]:
    return work.settings.resolved() if isinstance(work, Job) else work.experiment


@contextmanager
def _resumable(folder: RunFolder) -> Iterator[None]:
    """Add the command that resumes the run to any error that ends it early."""
    try:
        yield
    except InputError:
        raise
    except BaseException as error:
        error.add_note(f"Continue with: manyarms resume {folder.path}")
        raise
