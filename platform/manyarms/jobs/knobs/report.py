"""The summary and the figures of a knobs run."""

from itertools import accumulate
from statistics import fmean
from typing import Any

from manyarms.experiment.job import Metrics, Result
from manyarms.jobs.knobs.campaign import BASELINE
from manyarms.jobs.knobs.scoring import COMBINED
from manyarms.reports.figures import Figure, Intervals, Lines, Listing
from manyarms.reports.reporter import Reporter

_MAX_KNOBS_SHOWN = 15
_SYSTEM = {
    "restored": "back as it was",
    "tuned": "the best configuration is in place; `manyarms restore` undoes that",
}


def summary(result: Result) -> dict[str, str]:
    failed = (
        f", of which {result['failed_trials']:,} failed; see failures/" if result["failed_trials"] else ""
    )
    lines = {
        "Task": result["data"],
        "Trials": f"{result['trial_count']:,}{failed}",
        "Verdict": _verdict(result),
    }
    lines["Baseline"] = _readings(result["baseline_readings"])
    if result["improved"]:
        lines["Best"] = _readings(result["best_readings"])
        lines["Changes"] = ", ".join(
            f"{name} {old} → {new}"
            for name, old, new in _changes(result["baseline_config"], result["best_config"])
        )
    return lines | ({"System": _SYSTEM[result["system"]]} if result["system"] in _SYSTEM else {})


def _verdict(result: Result) -> str:
    if not result["finalists"]:
        return "no improvement: no other configuration worked every time"
    gain = result["finalists"][0]["gain"]
    value, low, high = (result[f"improvement{end}"] for end in ("", "_low", "_high"))
    form = ".1%"
    if value is None or (low is None and gain["low"] is not None):  # the baseline's figure is 0
        value = gain["value"]
        low = gain["low"]
        high = gain["high"]
        form = ".4g"
    interval = (
        "one measurement each, so it may be noise" if low is None else f"95%: {low:+{form}} to {high:+{form}}"
    )
    if result["improved"] and result["figure"] == COMBINED:
        return f"a weighted gain of {value:{form}} ({interval}); a single metric may be worse"
    if result["improved"]:
        return f"{value:{form}} better than the baseline ({interval})"
    return f"no improvement that stands out from the noise (the best finalist, {interval})"


def _readings(readings: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in readings.items())


def _changes(baseline: dict[str, Any], config: dict[str, Any]) -> list[list[str]]:
    return [
        [name, _shown(baseline[name]), _shown(value)]
        for name, value in config.items()
        if value != baseline[name]
    ]


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def figures(rows: list[Metrics]) -> list[Figure]:
    trials = [trial for row in rows for trial in row["trials"]]
    last = rows[-1]
    measured = [trial for trial in trials if trial["value"] is not None and trial["phase"] != "final"]
    values = [trial["value"] for trial in measured]
    series = {
        "each trial": values,
        "best so far": list(accumulate(values, max if last["goal"] == "maximize" else min)),
    }
    again = [t["value"] for t in trials if t["repeats"] == BASELINE and t["value"] is not None]
    series["baseline"] = [fmean(again or values[:1])] * len(values)
    caption = "Single measurements, so the best so far is flattered by noise. Failed trials are left out."
    x = [trial["number"] for trial in measured]
    charts: list[Figure] = [
        Lines("The search", caption, "trial", last["figure"], x, series, ("baseline",), log_scale=True)
    ]
    if finalists := last.get("finalists"):
        gains = {
            f"trial {f['trial']}": (f["gain"]["low"], f["gain"]["value"], f["gain"]["high"])
            for f in finalists
        }
        caption = "Measured afresh, in turn with the baseline. A gain is real if its 95% interval is above 0."
        charts.append(
            Intervals(
                "The finalists",
                caption,
                COMBINED if last["figure"] == COMBINED else f"gain in {last['figure']}",
                "configuration",
                gains | {"baseline": (None, 0.0, None)},
            )
        )
    if importance := last.get("importance"):
        ranked = sorted(importance.items(), key=lambda item: -item[1])[:_MAX_KNOBS_SHOWN]
        caption = "Each knob's share of the differences between trials, as a model of them estimates it."
        charts.append(
            Intervals(
                "Which knobs mattered",
                caption,
                "share",
                "knob",
                {name: (0.0, share, share) for name, share in ranked},
            )
        )
    if finalists:
        title = (
            "What differs from the baseline"
            if last["improved"]
            else "What the best finalist changed, to no clear gain"
        )
        changes = _changes(last["baseline_config"], finalists[0]["config"])
        charts.append(Listing(title, f"Trial {finalists[0]['trial']}.", ["knob", "baseline", "new"], changes))
    listed = [
        [
            str(t["number"]),
            t["phase"],
            ", ".join(f"{k}={_shown(v)}" for k, v in t["config"].items()),
            t["error"] or _readings(t["readings"]),
        ]
        for t in trials
    ]
    return [
        *charts,
        Listing("Trials", "In the order run.", ["trial", "phase", "configuration", "outcome"], listed),
    ]


REPORTER = Reporter(summary=summary, figures=figures)
