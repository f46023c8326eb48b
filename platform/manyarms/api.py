"""What a user can do with an experiment. The command line is a thin layer over this."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from manyarms.experiment.errors import InputError
from manyarms.experiment.job import Job, Result
from manyarms.experiment.source import Source
from manyarms.jobs import job_type
from manyarms.runs.folder import RunFolder
from manyarms.runtime.local import run_to_end
from manyarms.runtime.run import report_run

StrPath: TypeAlias = str | PathLike[str]
Experiment: TypeAlias = StrPath | Mapping[str, Any]


@dataclass(frozen=True)
class Checked:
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
    """Run an experiment and return what its `result.json` holds. `result["timing"]["folder"]` is its folder.

    Args:
        experiment: A file, or a dict with the same content whose paths start at the working directory.
        out: The run folder, which must be new or empty. By default a new one under `runs/`.
        overrides: Values to replace, by dotted key.
        address: The Ray cluster to use. By default the caller's `ray.init`, or else one that this starts.
        progress: Show progress on standard error.

    Raises:
        InputError: The experiment or its data is wrong.
    """
    source = Source.of(experiment).overridden(overrides or {})
    job = _prepare(source)
    folder = RunFolder.create(None if out is None else Path(out), source.name, _resolved(job))
    try:
        with folder.locked(), source.placing_errors(), _resumable(folder):
            return run_to_end(job, folder, address=address, progress=progress)
    except InputError:
        folder.abandon()
        raise


def resume(folder: StrPath, *, address: str | None = None, progress: bool = True) -> Result:
    """Continue a run from its last checkpoint. A finished run gives its result and is left as it is."""
    run_folder = RunFolder.open(Path(folder))
    if (result := run_folder.read_result()) is None:
        source = Source.of(run_folder.experiment)
        with run_folder.locked(), source.placing_errors(), _resumable(run_folder):
            return run_to_end(_prepare(source), run_folder, address=address, progress=progress)
    result["timing"]["folder"] = str(run_folder.path)
    return result


def check(experiment: Experiment, *, overrides: Mapping[str, Any] | None = None) -> Checked:
    """Validate an experiment and read its data, without running it."""
    job = _prepare(Source.of(experiment).overridden(overrides or {}))
    return Checked(_resolved(job), job.description)


def report(folder: StrPath) -> Path:
    """Write a run's `report.html` again, whether or not it has finished, and return its path."""
    run_folder = RunFolder.open(Path(folder))
    source = Source.of(run_folder.experiment)
    with source.placing_errors():
        kind = source.values.get("job")
        report_run(job_type(kind), str(kind), run_folder, run_folder.read_result())
    return run_folder.report


def summary(result: Result) -> dict[str, str]:
    """A few labelled lines on a result."""
    return job_type(result["job"]).summary(result)


def copy_examples(folder: StrPath) -> list[Path]:
    """Copy the shipped experiments into a folder. A file that differs from its example is never replaced."""
    package = Path(__file__).parent
    shipped = (
        package / "_examples" if (package / "_examples").is_dir() else package.parents[1] / "experiments"
    )
    copies = {Path(folder, file.name): file for file in sorted(shipped.iterdir()) if file.is_file()}
    for copy, file in copies.items():
        if copy.exists() and (not copy.is_file() or copy.read_bytes() != file.read_bytes()):
            raise InputError(f"{copy} already exists and differs from the example. Choose another folder.")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for copy, file in copies.items():
            if not copy.exists():
                shutil.copyfile(file, copy)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}. Choose another folder.") from None
    return list(copies)


def _prepare(source: Source) -> Job[Any]:
    with source.placing_errors():
        kind = job_type(source.values.get("job"))
        return kind(source.settings(kind.settings_type))


def _resolved(job: Job[Any]) -> dict[str, Any]:
    return job.settings.model_dump(mode="json", exclude_none=True)


@contextmanager
def _resumable(folder: RunFolder) -> Iterator[None]:
    """Tell whoever sees the run end early how to go on with it."""
    try:
        yield
    except InputError:
        raise
    except BaseException as error:
        error.add_note(f"Continue with: manyarms resume {folder.path}")
        raise
