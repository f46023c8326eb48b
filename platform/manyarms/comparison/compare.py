"""The public function."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from manyarms.comparison.groups import grouped, read_runs, summarize
from manyarms.comparison.report import answer, render_comparison
from manyarms.core.files import write_atomically
from manyarms.core.paths import user_path
from manyarms.errors import InputError


def compare(
    folders: Iterable[str | PathLike[str]], *, out: str | PathLike[str] = "comparison.html"
) -> dict[str, Any]:
    """Put finished runs of one kind of job side by side, and write a page with their curves overlaid.

    Args:
        folders: The run folders. Runs on the same data that differ only in their seed form a group.
        out: The page, whose name ends in `.html`. One that is there is replaced.

    Returns:
        The `job`, the `answer` that says which group won, the path of the `page`, and the `groups`.
        Each group has its `runs`, their `seeds`, the `settings` in which the groups differ, and `results`.
        A result has each run's `values`, and for measurements the `mean` with its 95% interval from `low`
        to `high`. An estimate also has each run's own interval in `intervals`, and its group's interval is
        no narrower than the mean of those.

    Raises:
        InputError: If there are under two runs, one is unfinished or a grid, or their jobs differ.

    Examples:
        >>> import manyarms
        >>> experiment = {"job": "bandit", "data": {"builtin": "digits"}, "steps": 200}
        >>> for kind in ("ucb", "random"):
        ...     _ = manyarms.run(experiment, overrides={"policy.kind": kind}, out=kind, progress=False)
        >>> [group["settings"]["policy.kind"] for group in manyarms.compare(["ucb", "random"])["groups"]]
        ['ucb', 'random']
    """
    page = user_path(out).absolute()
    if page.suffix != ".html" or not page.parent.is_dir() or page.is_dir():
        raise InputError(f"{out}: give a file whose name ends in .html, in a folder that exists.")
    given = [folders] if isinstance(folders, str | PathLike) else folders
    runs = read_runs([user_path(folder) for folder in given])
    groups = grouped(runs)
    summaries = summarize(groups)
    verdict = answer(groups, summaries)
    write_atomically(page, render_comparison(groups, summaries, verdict))
    job = runs[0].result["job"]
    return {"job": job, "answer": verdict, "groups": summaries, "page": str(page)}
