"""The `manyarms` command. It parses, calls and prints; heavy imports wait until a command needs them."""

import atexit
import functools
import gc
import json
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from manyarms import __version__
from manyarms.core.streams import redirect_fd
from manyarms.errors import InputError, RunError
from manyarms_models.extras import MissingExtra, optional

_LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

app = typer.Typer(
    help="Try something, measure it, and learn what to try next.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _start_logging(verbosity: int) -> None:
    if verbosity:
        logging.basicConfig(format=_LOG_FORMAT)
        for package in ("manyarms", "manyarms_models"):
            logging.getLogger(package).setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"manyarms {__version__}")
        raise typer.Exit


Verbose = Annotated[
    int,
    typer.Option(
        "--verbose",
        "-v",
        count=True,
        callback=_start_logging,
        metavar="",
        show_default=False,
        help="Log what happens on standard error; twice for more.",
    ),
]
File = Annotated[Path, typer.Argument(metavar="FILE", help="An experiment file.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Replace a value, such as policy.alpha=0.5."),
]
Address = Annotated[
    str | None, typer.Option(metavar="ADDR", help="A running Ray cluster: HOST:PORT, or auto.")
]
Store = Annotated[str, typer.Argument(metavar="STORE", help="An SQLite file, or a postgresql:// address.")]
Bandit = Annotated[str, typer.Option(metavar="NAME", help="Which of a store's bandits.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    verbose: Verbose = 0,
) -> None:
    pass


@app.command()
def run(
    file: File,
    assignments: Set = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder; by default a new one in runs/.")
    ] = None,
    address: Address = None,
    as_json: Json = False,
    verbose: Verbose = 0,
) -> None:
    """Run an experiment."""
    with _outcome():
        from manyarms import api
        from manyarms.core.source import parse_overrides

        result = api.run(file, out=out, overrides=parse_overrides(assignments or []), address=address)
    _show(result, as_json)


@app.command()
def resume(folder: Folder, address: Address = None, as_json: Json = False, verbose: Verbose = 0) -> None:
    """Continue an interrupted run or grid."""
    with _outcome():
        from manyarms import api

        result = api.resume(folder, address=address)
    _show(result, as_json)


@app.command()
def check(file: File, assignments: Set = None, verbose: Verbose = 0) -> None:
    """Validate an experiment and its data, and print the resolved settings."""
    with _outcome():
        from manyarms import api
        from manyarms.core.source import parse_overrides
        from manyarms.core.yaml_files import dump_yaml

        checked = api.check(file, overrides=parse_overrides(assignments or []))
    print(f"# {_escaped(checked.data)}\n{dump_yaml(checked.settings)}", end="")


@app.command()
def report(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A run folder, or a live store.")],
    bandit: Bandit = "default",
) -> None:
    """Rebuild a run's report.html, or write a page on a live store."""
    with _outcome():
        from manyarms import api

        path = api.report(folder, bandit=bandit)
    print(path)


@app.command()
def restore(folder: Folder, verbose: Verbose = 0) -> None:
    """Put back the original values of the knobs that a run changed."""
    with _outcome():
        from manyarms import api

        values = api.restore(folder)
    print(*(f"{name} = {value}" for name, value in values.items()), sep="\n")


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    verbose: Verbose = 0,
) -> None:
    """Write a run's policy, or a FedEx run's model, as ONNX."""
    with _outcome():
        from manyarms import api

        path = api.export(folder, out)
    print(path)


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR DIR...", help="Finished runs of one job.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("comparison.html"),
    as_json: Json = False,
) -> None:
    """Show the settings that differ and the results side by side, and overlay the curves on a page."""
    with _outcome():
        from manyarms.comparison.compare import compare as compare_runs

        comparison = compare_runs(folders, out=out)
    if as_json:
        print(json.dumps(comparison, indent=2))
    else:
        _print_comparison(comparison)


@app.command()
def serve(
    store: Store,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8080,
    window: Annotated[float | None, typer.Option(help="Seconds to wait for a reward. At first 3600.")] = None,
    default_reward: Annotated[float | None, typer.Option(help="Earned if none comes. At first 0.")] = None,
    combine: Annotated[str | None, typer.Option(metavar="first|sum", help="Which rewards count.")] = None,
    reward_range: Annotated[
        tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="Refuse other rewards.")
    ] = None,
    baseline_share: Annotated[float | None, typer.Option(help="Traffic that gets the first action.")] = None,
    keep_days: Annotated[float | None, typer.Option(help="Delete older decisions.")] = None,
    fsync: Annotated[bool, typer.Option(help="Flush every answer to the disk first.")] = True,
    bandit: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Add this bandit if the store lacks it.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let this site's pages call from a browser.")
    ] = None,
    verbose: Verbose = 0,
) -> None:
    """Serve a store's bandits over HTTP. The store is made if need be, and remembers its settings."""
    options = {
        "window": window,
        "default_reward": default_reward,
        "combine": combine,
        "reward_range": reward_range,
        "baseline_share": baseline_share,
        "keep_days": keep_days,
        "fsync": fsync,
    }
    with os.fdopen(os.dup(1), "w") as stdout, _outcome():
        for module in ("starlette", "uvicorn", "httptools", "prometheus_client"):
            optional(module, "manyarms serve")
        from manyarms.bandits.serving import server

        logging.basicConfig(format=_LOG_FORMAT)
        say = functools.partial(print, file=stdout, flush=True)
        server.serve(store, host, port, options, names=bandit or (), origins=allow_origin or (), say=say)


@app.command()
def copy(
    store: Store,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A postgresql:// address, or a new file.")],
) -> None:
    """Copy a live store, whole, such as from SQLite into PostgreSQL."""
    with _outcome():
        from manyarms.bandits.live.transfer import copy_store

        decisions = copy_store(store, target)
    for name, count in decisions.items():
        print(f"Copied {name}, with {count:,} decisions.")


@app.command()
def log(
    store: Store,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The Parquet file to write.")],
    bandit: Bandit = "default",
) -> None:
    """Write a live store's decisions and rewards as Parquet."""
    with _outcome():
        from manyarms.bandits.live.transfer import write_parquet

        rows = write_parquet(store, bandit, out)
    print(f"Wrote {rows:,} decisions to {out}.")


@app.command()
def examples(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put them.")]) -> None:
    """Copy the shipped experiments into a folder."""
    with _outcome():
        from manyarms import api

        copies = api.copy_examples(folder)
    print(*copies, sep="\n")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {_escaped(str(message))}\n"
    # Scanning the libraries' objects for cycles, on import and at exit, would take a fifth of a short run.
    gc.set_threshold(20_000)
    atexit.register(_skip_final_collections)
    app(prog_name="manyarms")


def _skip_final_collections() -> None:
    gc.collect()  # closes the files that the user's objects have left open
    gc.freeze()


@contextmanager
def _outcome() -> Iterator[None]:
    """Turn errors into a message and an exit status. Meanwhile, all output goes to standard error."""
    try:
        with redirect_fd(1, 2), redirect_stdout(sys.stderr):  # the user's code may print
            yield
    except (InputError, MissingExtra) as error:
        _stop(2, str(error), error)
    except KeyboardInterrupt as error:
        _stop(130, "Interrupted.", error)
    except RunError as error:
        _stop(1, str(error), error)
    except Exception:
        traceback.print_exc()
        raise typer.Exit(1) from None


def _escaped(text: str, keep: str = "") -> str:
    """Spell out control characters, so that a data file's text cannot start a line or drive the terminal."""
    controls = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e]"
    return re.sub(controls, lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], text)


def _stop(status: int, message: str, error: BaseException) -> None:
    print(_escaped(message, keep="\n"), *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    raise typer.Exit(status) from None


def _show(result: dict[str, Any], as_json: bool) -> None:
    from manyarms import api

    if as_json:
        print(json.dumps(result, indent=2))
    else:
        _print_summary(result)
    if failure := api.failure(result):
        print(f"The run failed. {failure}", file=sys.stderr)
        raise typer.Exit(1)


def _print_comparison(comparison: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from manyarms.comparison.report import table

    print(f"{_escaped(comparison['answer'])}\n")
    header, *rows = table(comparison["groups"])
    printed = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        printed.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000).print(
        printed
    )
    print(f"\nPage  {comparison['page']}")


def _print_summary(result: dict[str, Any]) -> None:
    from manyarms import api

    timing = result["timing"]
    lines = api.summary(result) | {
        "Time": f"{timing['seconds']:.1f} s",
        "Report": str(Path(timing["folder"], "report.html")),
    }
    width = max(map(len, lines))
    for label, text in lines.items():
        print(f"{label:<{width}}  {_escaped(text)}")
