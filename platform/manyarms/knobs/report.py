"""The summary and the figures of a knobs run. Results of earlier releases lack some keys."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations, islice
from typing import Any

import numpy as np

from manyarms.core.job import Metrics, Result
from manyarms.core.yaml_files import dump_yaml
from manyarms.knobs.commands import as_text
from manyarms.knobs.quantities import format_quantity
from manyarms.knobs.scoring import COMBINED, Readings, Scoring, Trial, config_from_json, units_of
from manyarms.knobs.settings import MetricSettings
from manyarms.reports.figures import Code, Figure, Intervals, Lines, Listing, Scatter
from manyarms.reports.reporter import Reporter, Score
from manyarms_models.knobs import Config, pareto_indices

_MAX_KNOBS_SHOWN = 15
_MAX_FRONT_CHARTS = 3
_NOTHING_PREDICTED = "unknown: no model of the knobs predicts trials that it has not seen"
_SYSTEM = {
    "restored": "back as it was",
    "tuned": "the best configuration is in place; `manyarms restore` undoes that",
}


def answer(result: Result) -> str:
    verdict = _verdict(result)
    return f"The best configuration {verdict}." if result["improved"] else f"{verdict}."


def best_configuration(result: Result) -> list[Figure]:
    caption = (
        "Every knob that was tuned, as YAML. A knob whose only_if does not hold keeps its original value."
    )
    if result["best_config"] == result["baseline_config"]:
        caption = "This is the baseline, since nothing was shown to beat it."
    elif not result["improved"]:
        caption = "It was not confirmed to be better than the baseline."
    config = config_from_json(result["baseline_config"] | result["best_config"])
    return [Code("The best configuration", caption, dump_yaml(config))]


def summary(result: Result) -> dict[str, str]:
    units = units_of(result)
    lines = {"Task": result["data"], "Trials": _trial_counts(result)}
    lines["Baseline"] = format_readings(result["baseline_readings"], units)
    if result.get("baseline_borderline"):
        lines["Baseline"] += "; too near a bound to tell whether it meets it"
    if result["best_config"] != result["baseline_config"]:
        lines["Best"] = format_readings(result["best_readings"], units)
        changes = _changes(result["baseline_config"], result["best_config"])
        lines["Changes"] = ", ".join(f"{name} {old} → {new}" for name, old, new in changes)
    if nearest := result.get("nearest"):
        lines["Nearest"] = f"{format_readings(nearest['readings'], units)}, with {_config(nearest['config'])}"
    if front := result.get("pareto_front"):
        lines["Trade-off"] = f"{len(front):,} configuration(s) on the Pareto front"
    shares = [f"{name} {share:.0%}" for name, share in _ranked(result["importance"])[:3] if share >= 0.05]
    lines["What mattered"] = ", ".join(shares) if any(result["importance"].values()) else _NOTHING_PREDICTED
    if warnings := result.get("warnings"):
        lines["Warnings"] = " ".join(warnings)
    return lines | ({"System": _SYSTEM[result["system"]]} if result["system"] in _SYSTEM else {})


def figures(rows: list[Metrics]) -> list[Figure]:
    trials = [Trial.from_json(trial) for row in rows for trial in row["trials"]]
    earlier = list(map(Trial.from_json, rows[0].get("earlier_trials", [])))
    last = rows[-1]
    units = units_of(last)
    listed = [
        [
            f"{t.number:,}",
            {"final": "confirmation"}.get(t.phase, t.phase),
            _config(t.config),
            t.error or format_readings(t.readings or {}, units) or "cut short",
        ]
        for t in trials
    ]
    return [
        _search(trials, last),
        *_fronts([*earlier, *trials], last),
        *_finalists(last),
        *_importance(last),
        Listing("Trials", "In the order run.", ["trial", "phase", "configuration", "outcome"], listed),
    ]


def format_readings(readings: Readings, units: Mapping[str, str]) -> str:
    return ", ".join(
        f"{name} {format_quantity(value, units.get(name, ''))}" for name, value in readings.items()
    )


def _trial_counts(result: Result) -> str:
    notes = {
        "failed_trials": "failed; see failures/",
        "slow_trials": "cut short as slow",
        "earlier_trial_count": "more from earlier runs",
        "earlier_failed_trials": "of those failed or were slow, and were not tried again",
    }
    counts = [f"{result[key]:,} {note}" for key, note in notes.items() if result.get(key)]
    return f"{result['trial_count']:,}" + (f" ({', '.join(counts)})" if counts else "")


def _verdict(result: Result) -> str:
    """Describe what the best configuration achieves, or else explain why there is no improvement."""
    bounds = " and ".join(
        _bound(metric) for metric in result.get("metrics", []) if metric["target"] is not None
    )
    if result.get("out_of_time"):
        return "No improvement was shown: max_seconds ran out before a finalist was measured twice more"
    if not result.get("bounds_met", True):
        return f"No configuration was shown to meet {bounds}"
    if result["trial_count"] == 1 and not result["finalists"]:
        return "Only the baseline was measured"
    if not result["finalists"]:
        return "The baseline is best: no other configuration worked every time"
    if not result["finalists"][0].get("meets_bounds", True):
        return f"The baseline is best: no finalist was shown to meet {bounds}"
    gain = result["finalists"][0]["gain"]
    value, low, high = (result[f"improvement{end}"] for end in ("", "_low", "_high"))
    shown: Any = "{:.1%}".format
    if value is None or (low is None and gain["low"] is not None):  # the baseline's figure is 0
        value, low, high = (gain[end] for end in ("value", "low", "high"))
        shown = partial(format_quantity, unit=units_of(result).get(result["figure"], ""))
    if low is None:
        return "No improvement was confirmed, since nothing was measured twice; raise trials or repeats"
    interval = "95%: " + " to ".join(f"{'-' if end < 0 else '+'}{shown(abs(end))}" for end in (low, high))
    if low == high:
        interval = "the same in every measurement"
    if not result["improved"] and result["best_config"] != result["baseline_config"]:
        return f"No improvement was confirmed, but a finalist meets {bounds}, which the baseline may miss"
    if not result["improved"] and high < 0:
        by = shown(-high) if low == high else f"{shown(-high)} to {shown(-low)}"
        return f"The baseline is best: the best finalist was {by} worse"
    if not result["improved"] and low == high:
        return "The baseline is best: the best finalist did exactly as well"
    if not result["improved"]:
        return f"No improvement stands out from the noise (the best finalist, {interval})"
    verdict = f"is {shown(abs(value))} {'worse' if value < 0 else 'better'} than the baseline ({interval})"
    if result["figure"] == COMBINED:
        verdict = f"has a weighted gain of {shown(value)} ({interval}), though one metric may be worse"
    if not result.get("baseline_meets_bounds", True):
        misses = "may miss" if result.get("baseline_borderline") else "misses"
        return f"meets {bounds}, which the baseline {misses}; in {result['figure']}, it {verdict}"
    return f"{verdict}, with {bounds}" if bounds else verdict


def curves(rows: list[Metrics]) -> list[Figure]:
    """Plot the best value so far, at every trial of the search."""
    trials = [Trial.from_json(trial) for row in rows for trial in row["trials"]]
    search = _search(trials, rows[-1])
    records = search.groups.get("best so far", [])
    numbers = [trial.number for trial in trials if trial.phase != "final"]
    best = [next((value for at, value in reversed(records) if at <= number), None) for number in numbers]
    return [Lines("Best so far", search.caption, search.x_label, search.y_label, numbers, {"best": best})]


def _search(trials: list[Trial], last: Metrics) -> Scatter:
    """Plot the search, with gains relative to the baseline that the verdict uses."""
    scoring = _scoring(last["metrics"]) if "metrics" in last else None
    reference = last.get("baseline_readings") or trials[0].readings or {}
    sign = 1 if last["goal"] == "maximize" else -1
    groups: dict[str, list[tuple[float, float]]] = {"a trial": [], "past a bound": [], "best so far": []}
    best = groups["best so far"]
    for trial in trials:
        if trial.readings is None or trial.value is None or trial.phase == "final":
            continue
        value = scoring.value(trial.readings, reference) if scoring else trial.value
        within = not (scoring and scoring.shortfall(trial.readings))
        groups["a trial" if within else "past a bound"].append((trial.number, value))
        if within and (not best or sign * value > sign * best[-1][1]):
            best.append((trial.number, value))
    baseline: float = last.get("baseline_value", trials[0].value or 0.0)
    unit = units_of(last).get(last["figure"], "")
    return Scatter(
        "The search",
        "Single measurements, so noise overstates the best so far. Failed trials are left out.",
        "trial",
        _label(last["figure"], unit),
        {name: points for name, points in groups.items() if points},
        joined=("best so far",),
        y_marks={f"baseline, {format_quantity(baseline, unit)}": baseline},
    )


def _fronts(trials: list[Trial], last: Metrics) -> Iterator[Figure]:
    """Plot the Pareto front for pairs of metrics, with one point for each configuration."""
    if not (front := last.get("pareto_front")):
        return
    metrics = last["metrics"]
    scoring = _scoring(metrics)
    costs = np.array([scoring.costs(entry["readings"]) for entry in front])
    measured = {_key(trial.config): trial.readings for trial in reversed(trials) if trial.readings}
    measured |= {_key(entry["config"]): entry["readings"] for entry in (*last["finalists"], *front)}
    measured[_key(last["baseline_config"])] = last["baseline_readings"]
    # Keep only dominated points. The rest are on the front, failed later, or are outside this run's space.
    beaten = [
        readings
        for readings in measured.values()
        if (costs <= scoring.costs(readings)).all(axis=1).any()
        and scoring.costs(readings) not in costs.tolist()
    ]
    for pair in islice(combinations(range(len(metrics)), 2), _MAX_FRONT_CHARTS):
        y, x = (metrics[index] for index in pair)
        leading = pareto_indices(costs[:, pair])
        groups = {
            "beaten": beaten,
            "on the front in other metrics": [e["readings"] for n, e in enumerate(front) if n not in leading],
            "the front": [front[n]["readings"] for n in leading],
            "baseline": [last["baseline_readings"]],
            "best": [last["best_readings"]] if last["improved"] else [],
        }
        better = [f"{'lower' if m['goal'] == 'minimize' else 'higher'} {m['name']}" for m in (x, y)]
        yield Scatter(
            "The Pareto front" + (f" of {y['name']} and {x['name']}" if len(metrics) > 2 else ""),
            f"No configuration beats a point on the line with both {' and '.join(better)}. "
            "The finalists and the baseline are means, and the other points are single measurements.",
            _label(x["name"], x["unit"]),
            _label(y["name"], y["unit"]),
            {
                group: sorted((each[x["name"]], each[y["name"]]) for each in readings)
                for group, readings in groups.items()
                if readings
            },
            joined=("the front",),
            x_marks={} if x["target"] is None else {_bound(x): x["target"]},
            y_marks={} if y["target"] is None else {_bound(y): y["target"]},
        )
    rows = [[format_readings(entry["readings"], units_of(last)), _config(entry["config"])] for entry in front]
    yield Listing("The configurations on the front", "", ["readings", "configuration"], rows)


def _finalists(last: Metrics) -> Iterator[Figure]:
    if not (finalists := last.get("finalists")):
        return
    gains = {
        _name(finalist) + ("" if finalist.get("meets_bounds", True) else ", bound not confirmed"): tuple(
            finalist["gain"][end] for end in ("low", "value", "high")
        )
        for finalist in finalists
    }
    figure = last["figure"]
    yield Intervals(
        "The finalists",
        "Each was measured again, in turn with the baseline. A gain is real if its 95% interval is above 0.",
        COMBINED if figure == COMBINED else f"gain in {_label(figure, units_of(last).get(figure, ''))}",
        "configuration",
        gains | {"baseline": (None, 0.0, None)},
    )
    title = (
        "What differs from the baseline"
        if last["improved"]
        else "What the best finalist changed, to no clear gain"
    )
    changes = _changes(last["baseline_config"], finalists[0]["config"])
    yield Listing(title, f"{_name(finalists[0]).capitalize()}.", ["knob", "baseline", "new"], changes)


def _importance(last: Metrics) -> Iterator[Figure]:
    title = "Which knobs mattered"
    if any((importance := last.get("importance", {})).values()):
        caption = (
            "Each knob's share of the differences that a model predicts, in trials that it has not seen too."
        )
        shares = {
            name: (0.0, 100 * share, 100 * share) for name, share in _ranked(importance)[:_MAX_KNOBS_SHOWN]
        }
        yield Intervals(title, caption, "share, %", "knob", shares)
    elif importance:
        yield Listing(
            title, f"That is {_NOTHING_PREDICTED}. There may be too few trials, or only noise.", [], []
        )


def _scoring(metrics: list[dict[str, Any]]) -> Scoring:
    def settings(metric: dict[str, Any]) -> MetricSettings:
        bound = {"max" if metric["goal"] == "minimize" else "min": metric["target"]}
        return MetricSettings(goal=metric["goal"], weight=metric["weight"], **bound)

    return Scoring({metric["name"]: settings(metric) for metric in metrics})


def _bound(metric: dict[str, Any]) -> str:
    relation = "≤" if metric["goal"] == "minimize" else "≥"
    return f"{metric['name']} {relation} {format_quantity(metric['target'], metric['unit'])}"


def _label(name: str, unit: str) -> str:
    return f"{name}, {unit}" if unit else name


def _name(finalist: dict[str, Any]) -> str:
    return f"{'earlier ' * (finalist['trial'] < 0)}trial {abs(finalist['trial'])}"


def _ranked(importance: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(importance.items(), key=lambda item: -item[1])


def _changes(baseline: Config, config: Config) -> list[list[str]]:
    return [
        [name, _value(baseline[name]), _value(new)] for name, new in config.items() if new != baseline[name]
    ]


def _key(config: Config) -> str:
    return repr(config_from_json(config))


def _config(config: Config) -> str:
    return ", ".join(f"{name}={_value(value)}" for name, value in config.items())


def _value(value: Any) -> str:
    """Format a value as in a configuration file, without thousands separators."""
    if isinstance(value, float):
        return np.format_float_positional(value, precision=6, fractional=False, trim="-")
    return as_text(value)


def score(result: Result) -> Score:
    """Rank runs by the value that they reached, since a poor baseline inflates the improvement."""
    return Score("best_value", "max" if result["goal"] == "maximize" else "min")


REPORTER = Reporter(
    answer=answer,
    summary=summary,
    result_figures=best_configuration,
    figures=figures,
    curves=curves,
    score=score,
)
