"""Turn figures into the JSON that plotly.js draws."""

import html
import itertools
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from manyarms.reports.figures import Chart, Intervals, Lines, Scatter, Shares, printable

Spec: TypeAlias = dict[str, Any]

_MAX_BANDS = 12
_MAX_HEAT_MAP_LABELS = 14
_MAX_LABEL = 36
_MAX_TOOLTIP = 80
_COLOURS = [
    *("#4269d0", "#ef8b2c", "#3ca951", "#e4572e", "#a463f2", "#6cc5b0"),
    *("#ff8ab7", "#9c6b4e", "#97bbf5", "#efc718", "#1b4965", "#9498a0"),
]
_GREY = "#777777"
_STAR = {"symbol": "star", "size": 17, "line": {"color": "white", "width": 1}}


def plotly_spec(chart: Chart | Intervals | Scatter) -> Spec:
    """Return the chart's `data` and `layout`, in the form that `Plotly.react` takes."""
    layout: Spec = {
        "xaxis": _axis(chart.x_label),
        "yaxis": _axis(chart.y_label),
        "height": 360,
        "margin": {"l": 8, "r": 8, "t": 28, "b": 8},
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#1c2330"},
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        "hoverlabel": {"bgcolor": "white", "align": "left"},
        "uirevision": "kept",  # a redraw keeps the zoom and the hidden series
    }
    if isinstance(chart, Intervals):
        data = _intervals(chart, layout)
    elif isinstance(chart, Scatter):
        data = _scatter(chart, layout)
    else:
        data = _series(chart, layout)
    entries = [trace for trace in data if "name" in trace] + layout.get("shapes", [])
    layout["showlegend"] = len(entries) > 1 or bool(layout.get("shapes")) or isinstance(chart, Lines)
    layout["height"] += 10 * min(len(entries), _MAX_BANDS)
    return {"data": data, "layout": layout}


def _series(chart: Chart, layout: Spec) -> list[Spec]:
    x = _numbers(chart.x)
    if chart.time:
        x = [seconds and 1000 * seconds for seconds in x]
        layout["xaxis"] |= {"type": "date", "hoverformat": "%Y-%m-%d %H:%M:%S UTC"}
    else:
        layout["xaxis"] |= _whole_ticks(chart.x)
    if isinstance(chart, Lines):
        return _lines(chart, x, layout)
    assert isinstance(chart, Shares)
    return (_bands if len(chart.series) <= _MAX_BANDS else _heat_map)(chart, x, layout)


def _lines(chart: Lines, x: list[float | None], layout: Spec) -> list[Spec]:
    data = []
    colours = itertools.cycle(_COLOURS)
    for (name, values), colour in zip(chart.series.items(), colours, strict=False):
        points = list(zip(x, _numbers(values), strict=True))
        known = [point for point in points if point[1] is not None]
        dashed = name in chart.references
        style = {
            "mode": "lines+markers" if chart.gaps or len(known) < 10 else "lines",
            "line": {"color": _GREY if dashed else colour, "dash": "dash" if dashed else "solid"},
        }
        data.append(_trace(name, points if chart.gaps else known) | style)
    for (name, (at, value)), colour in zip(chart.marks.items(), colours, strict=False):
        star = {"mode": "markers", "marker": _STAR | {"color": colour}}
        data.append(_trace(name, [(1000 * at if chart.time else at, value)]) | star)
    every_y = [y for values in chart.series.values() for y in values]
    layout["yaxis"] |= (chart.log_scale and _log_if_wide(every_y)) or _whole_ticks(every_y)
    layout["hovermode"] = "x unified"
    return data


def _bands(chart: Shares, x: list[float | None], layout: Spec) -> list[Spec]:
    layout["yaxis"] |= {"range": [0, 1], "tickformat": ".0%", "hoverformat": ".2%"}
    layout |= {"hovermode": "x unified", "barmode": "stack"}
    data = []
    for (name, values), colour in zip(chart.series.items(), _COLOURS, strict=False):
        style: Spec = {"stackgroup": "shares", "mode": "none", "fillcolor": colour}
        if len(x) == 1 or chart.time:  # an area has no width at a single x, and would span idle periods
            style = {"type": "bar", "marker": {"color": colour}}
        data.append(_trace(name, list(zip(x, _numbers(values), strict=True))) | style)
    return data


def _heat_map(chart: Shares, x: list[float | None], layout: Spec) -> list[Spec]:
    # Plotly keeps categories in a plain object, where a bare "constructor" is taken already.
    rows = [f"{_text(name, _MAX_TOOLTIP)}\u200b" for name in chart.series]
    step = math.ceil(len(rows) / _MAX_HEAT_MAP_LABELS)
    layout["yaxis"] = _axis(chart.series_label) | {
        "type": "category",
        "autorange": "reversed",
        # A tick exactly on its row would put its shortened text in the tooltip too.
        "tickvals": [row + 0.1 for row in range(0, len(rows), step)],
        "ticktext": [_text(name, 14) for name in chart.series][::step],
    }
    heat_map = {
        "type": "heatmap",
        "x": x,
        "y": rows,
        "z": [[share and round(share, 5) for share in _numbers(own)] for own in chart.series.values()],
        "zmin": 0,
        "colorscale": [[0, "#f7fbff"], [1, "#08306b"]],
        "colorbar": {"tickformat": "~%", "thickness": 10, "xpad": 2},
        "hovertemplate": f"%{{y}}<br>%{{x}}: %{{z:.2%}} {_text(chart.y_label)}<extra></extra>",
    }
    return [heat_map]


def _intervals(chart: Intervals, layout: Spec) -> list[Spec]:
    """Write each name above its row, which leaves the whole width of a phone to the intervals."""
    data = []
    labels = []
    for row, (name, point) in enumerate(chart.points.items()):
        low, middle, high = _numbers(point)
        colour = _GREY if chart.highlighted and name not in chart.highlighted else _COLOURS[0]
        tooltip = f"{_text(name, _MAX_TOOLTIP)}<br>%{{x}}"
        ends = {"symbol": "line-ns-open", "size": 8, "color": colour}
        shown = {"y": [row, row], "mode": "lines+markers", "line": {"color": colour}, "marker": ends}
        if low is not None and high is not None:
            tooltip += f" ({low:,.6g} to {high:,.6g})"
            data.append(shown | {"x": [low, high], "hoverinfo": "skip", "showlegend": False, "opacity": 0.6})
        dot = {"x": [middle], "y": [row], "mode": "markers", "marker": {"color": colour, "size": 10}}
        data.append(dot | {"hovertemplate": f"{tooltip}<extra></extra>", "showlegend": False})
        label = f"<b>{_text(name, 48)}</b>" if name in chart.highlighted else _text(name, 48)
        place = {"xref": "paper", "x": 0, "xanchor": "left", "y": row, "yshift": 15, "showarrow": False}
        labels.append(place | {"text": label, "bgcolor": "rgba(255, 255, 255, 0.7)"})
    # Unseen markers at the marks make Plotly pad the axis, so that no dashed line lies on its edge.
    marks = _numbers(chart.x_marks.values())
    unseen = {"mode": "markers", "opacity": 0, "hoverinfo": "skip", "showlegend": False}
    data += [unseen | {"x": marks, "y": [0] * len(marks)}] if marks else []
    layout["yaxis"] |= {"range": [len(labels) - 0.6, -0.7], "visible": False, "fixedrange": True}
    layout |= {"annotations": labels, "shapes": _rules(chart.x_marks, {}), "hovermode": "y"}
    layout["height"] = 110 + 40 * len(labels) + 20 * len(chart.x_marks)
    return data


def _scatter(chart: Scatter, layout: Spec) -> list[Spec]:
    data = []
    for (name, points), colour in zip(chart.groups.items(), itertools.cycle(_COLOURS)):
        values = f"{_text(chart.x_label)}: %{{x}}<br>{_text(chart.y_label)}: %{{y}}"
        style = {
            "mode": "lines+markers" if name in chart.joined else "markers",
            "line": {"shape": "hv" if all(isinstance(x, int) for x, _ in points) else "linear"},
            "marker": (_STAR if len(points) == 1 else {"size": 8}) | {"color": colour},
            "hovertemplate": f"{_text(name, _MAX_TOOLTIP)}<br>{values}<extra></extra>",
        }
        data += [_trace(name, points) | style] if points else []
    for column, (axis, marks) in enumerate((("xaxis", chart.x_marks), ("yaxis", chart.y_marks))):
        own = [point[column] for points in chart.groups.values() for point in points]
        counted = all(isinstance(value, int) for value in own)
        layout[axis] |= _whole_ticks(own) if counted else _log_if_wide([*own, *marks.values()])
    layout["shapes"] = _rules(chart.x_marks, chart.y_marks)
    return data


def _trace(name: str, points: Sequence[tuple[float | None, float | None]]) -> Spec:
    return {
        "name": _text(name),
        "uid": f"series-{zlib.crc32(ascii(name).encode())}",
        "x": _numbers(x for x, _ in points),
        "y": _numbers(y for _, y in points),
        "hovertemplate": f"{_text(name, _MAX_TOOLTIP)}: %{{y}}<extra></extra>",
    }


def _rules(x_marks: Mapping[str, float], y_marks: Mapping[str, float]) -> list[Spec]:
    """Return a dashed line across the chart for each mark."""
    dashes = itertools.cycle(["dash", "dot", "dashdot"])
    return [
        {"type": "line", "name": _text(name), "showlegend": True}
        | {"line": {"color": _GREY, "dash": next(dashes), "width": 1.5}}
        | {f"{at}0": float(value), f"{at}1": float(value)}
        | {f"{across}ref": "paper", f"{across}0": 0, f"{across}1": 1}
        for at, across, marks in (("x", "y", x_marks), ("y", "x", y_marks))
        for name, value in marks.items()
        if math.isfinite(value)
    ]


def _axis(label: str) -> Spec:
    return {
        "title": {"text": _text(label, 48), "standoff": 8},
        "type": "linear",
        "automargin": True,
        "zeroline": False,
        "gridcolor": "#e6e9ef",
        "hoverformat": ",.8~g",
        "separatethousands": True,
        "exponentformat": "e",
        "minexponent": 7,
    }


def _whole_ticks(values: Sequence[float | None]) -> Spec:
    """Keep the ticks on whole numbers for a short run of counts, where Plotly would add fractions."""
    counts = [value for value in values if value is not None]
    whole = counts and all(isinstance(value, int) for value in counts)
    return {"dtick": 1} if whole and max(counts) - min(counts) <= 8 else {}


def _log_if_wide(values: Sequence[float | None]) -> Spec:
    """Make an axis logarithmic if its values are positive and span a decade."""
    known = [value for value in _numbers(values) if value is not None]
    wide = known and 0 < 10 * min(known) < max(known)
    return {"type": "log", "minorloglabels": "complete"} if wide else {}


def _numbers(values: Iterable[float | None]) -> list[float | None]:
    """Convert to what JSON can hold, with `None` for NaN and the infinities."""
    return [float(value) if value is not None and math.isfinite(value) else None for value in values]


def _text(text: str, limit: int = _MAX_LABEL) -> str:
    """Escape what Plotly would read as a tag, an entity or a `%{placeholder}`, and shorten a long label.

    The middle is left out, since similar names tend to differ at one of their ends.
    """
    text = printable(text).replace("\n", " ")
    short = text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - (limit + 1) // 2 :]}"
    return html.escape(short, quote=False).replace("%", "&#37;")
