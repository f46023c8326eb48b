"""A harness from A-Tune's server and client files."""

from dataclasses import replace
from typing import Any, get_args

from manyarms.errors import SettingError
from manyarms.knobs.atune.document import Entry
from manyarms.knobs.atune.server import Server
from manyarms.knobs.harness import Harness
from manyarms.knobs.settings import ATuneSettings, MetricSettings
from manyarms.knobs.substitution import could_run_output
from manyarms_models.knobs import EngineName

_SERVER_KEYS = ("project", "maxiterations", "startworkload", "stopworkload", "object")
_CLIENT_KEYS = ("project", "engine", "iterations", "random_starts", "benchmark", "evaluations")
_UNUSED_PREFIXES = ("feature_", "split_count", "eval_fluctuation", "history_path")
_GOALS: dict[str, Any] = {"positive": "minimize", "negative": "maximize"}


def from_atune(settings: ATuneSettings) -> Harness:
    if not settings.server and settings.client is None:
        raise SettingError("atune", "give a server file and a client file.")
    files = list(map(Entry.read, settings.server))
    for file in files:
        if "object" not in file.fields:
            raise file.error(None, "there is no object, the list of knobs. Is this a client file?")
        file.warn_of_unknown(_SERVER_KEYS)
    server = Server.of(files, settings)
    if not server.knobs and not server.lacks:
        server.lacks.append("atune.server gives no knob to tune.")
    harness = Harness(
        knobs=server.knobs,
        controls=server.controls,
        metrics={"value": MetricSettings()},
        constraints=server.constraints,
        only_if=server.only_if,
        settings_for=server.settings_for,
        stop=files[0].text("stopworkload") if files else None,
        start=files[0].text("startworkload") if files else None,
        lacks=server.lacks,
    )
    if settings.client is None:
        return replace(harness, lacks=[*server.lacks, "There is no atune.client, which says how to measure."])
    return _with_client(harness, Entry.read(settings.client), files)


def _with_client(harness: Harness, client: Entry, servers: list[Entry]) -> Harness:
    benchmark = client.text("benchmark", required=True)
    unused = [key for key in client.fields if key.startswith(_UNUSED_PREFIXES)]
    client.warn_of_unknown((*_CLIENT_KEYS, *unused))
    if unused:
        client.warn(
            unused[0], f"{', '.join(unused)}: not used. The engine learns which knobs matter as it goes."
        )
    projects = [name.strip() for name in client.text("project").split(",")]
    for server in servers:
        if server.text("project") not in projects:
            server.warn(
                "project", f"the client's project is {client.text('project')}; the file is used anyway."
            )
    engine: Any = client.text("engine") or "bandit"
    if engine not in get_args(EngineName):
        client.warn("engine", f"there is no engine {engine} here, so bandit is used.")
        engine = "bandit"
    iterations = int(client.number("iterations") or 0)
    starts = client.number("random_starts")
    if iterations < 1:
        raise client.error("iterations", "iterations must be there, and 1 or more.")
    if servers and 0 < (most := int(servers[0].number("maxiterations") or 0)) < iterations:
        client.warn("iterations", f"the server allows {most} iterations, so that many are run.")
        iterations = most
    return replace(
        harness,
        metrics=_metrics(client),
        benchmark=benchmark,
        trials=iterations + 1,  # A-Tune does not count the baseline
        engine=engine,
        random_starts=harness.random_starts if starts is None else max(0, int(starts)),
    )


def _metrics(client: Entry) -> dict[str, MetricSettings]:
    metrics = {}
    evaluations = client.entries("evaluations")
    for evaluation in evaluations:
        name = evaluation.text("name", required=True)
        info = evaluation.entry("info")
        if info is None or name in metrics:
            raise evaluation.error("name", f"{name} must be there once, with its info.")
        info.warn_of_unknown(("get", "type", "weight", "threshold"))
        command = info.text("get", required=True)
        weight = float(info.number("weight") or 0)
        if info.text("type") not in _GOALS or weight < 0:
            raise info.error(
                "type", "type is positive (smaller is better) or negative, and weight is 0 or more."
            )
        if could_run_output(command):
            raise info.error("get", "it could run $out as shell code. Pipe it into a filter instead.")
        if info.number("threshold"):
            info.warn("threshold", "threshold is not enforced, here or in A-Tune.")
        metrics[name] = MetricSettings(
            goal=_GOALS[info.text("type")], command=command, weight=weight if len(evaluations) > 1 else 1
        )
    if not any(metric.weight for metric in metrics.values()):
        raise client.error("evaluations", "there must be an evaluation, and among several one with a weight.")
    return metrics
