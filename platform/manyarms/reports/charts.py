"""Drawing a job's charts as SVG."""

import io
import itertools
import warnings

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from manyarms.reports.figures import Chart, Intervals, Lines, Scatter, Shares

_MAX_BANDS = 12
_COLOURS = [
    *("#4269d0", "#ef8b2c", "#3ca951", "#e4572e", "#a463f2", "#6cc5b0"),
    *("#ff8ab7", "#9c6b4e", "#97bbf5", "#efc718", "#1b4965", "#9498a0"),
]
_GREY = "#777777"
_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "font.size": 10,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "manyarms",
    "text.parse_math": False,  # a $ in a user's label is a dollar
    "text.usetex": False,
}


def draw(chart: Chart | Intervals | Scatter) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.add_subplot(xlabel=chart.x_label, ylabel=chart.y_label)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(_plain_number)
        if isinstance(chart, Intervals):
            _intervals(axes, chart)
        elif isinstance(chart, Scatter):
            _scatter(axes, chart)
        else:
            _series(axes, chart)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _intervals(axes: Axes, chart: Intervals) -> None:
    low, middle, high = np.array(list(chart.points.values()), dtype=float).T
    rows = np.arange(len(middle))
    axes.hlines(rows, low, high, color=_COLOURS[8], linewidth=3)
    axes.plot(middle, rows, "o", color=_COLOURS[0])
    axes.set_yticks(rows, [_shortened(name) for name in chart.points], fontsize=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_ylabel(_shortened(chart.y_label, 48))
    axes.grid(alpha=0.25)


def _scatter(axes: Axes, chart: Scatter) -> None:
    handles: dict[str, Artist] = {}
    for index, (name, points) in enumerate(chart.groups.items()):
        if points:
            (handles[name],) = axes.plot(
                *zip(*points, strict=True),
                color=_COLOURS[index % len(_COLOURS)],
                linestyle="-" if name in chart.joined else "",
                marker="*" if len(points) == 1 else "o",
                markersize=15 if len(points) == 1 else 6,
                markeredgecolor="white",
            )
    styles = itertools.cycle(["--", ":", "-."])
    for line, marks in ((axes.axvline, chart.x_marks), (axes.axhline, chart.y_marks)):
        for name, value in marks.items():
            handles[name] = line(value, color=_GREY, linestyle=next(styles), linewidth=1)
    for column, (axis, marks) in enumerate(((axes.xaxis, chart.x_marks), (axes.yaxis, chart.y_marks))):
        values = [point[column] for points in chart.groups.values() for point in points]
        if all(isinstance(value, int) for value in values):
            axis.set_major_locator(_whole_ticks())
        else:
            _log_if_wide(axis, np.array([*values, *marks.values()], dtype=float))
    axes.grid(alpha=0.25)
    if len(handles) > 1:
        axes.legend(handles.values(), map(_shortened, handles), fontsize=9)


def _whole_ticks() -> MaxNLocator:
    return MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def _log_if_wide(axis: Axis, values: np.ndarray) -> bool:
    """Make the axis logarithmic if its values are positive and span a decade, and say whether they do."""
    shown = values[np.isfinite(values)]
    if not (len(shown) and 0 < 10 * shown.min() < shown.max()):
        return False
    (axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale)("log")
    if shown.max() < 1000 * shown.min():  # powers of ten alone could leave a single label
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(_plain_number)
    axis.set_minor_formatter(NullFormatter())
    return True


def _plain_number(value: float, _position: float) -> str:
    """As people write it, such as 558,900, with an exponent only for extremes."""
    return f"{value + 0.0:,.12g}".replace("-", "−", int(value < 0))


def _series(axes: Axes, chart: Chart) -> None:
    values = np.array(list(chart.series.values()), dtype=float)  # (series, x), NaN for None
    if isinstance(chart, Lines):
        _lines(axes, chart, values)
    elif isinstance(chart, Shares):
        (_bands if len(values) <= _MAX_BANDS else _heat_map)(axes, chart, values)
    axes.xaxis.set_major_locator(_whole_ticks())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:,.0f}"))


def _lines(axes: Axes, chart: Lines, values: np.ndarray) -> None:
    handles: list[Artist] = []
    for index, (name, y) in enumerate(zip(chart.series, values, strict=True)):
        known = np.isfinite(y)
        colour, style = (_GREY, "--") if name in chart.references else (_COLOURS[index % len(_COLOURS)], "-")
        marker = "o" if known.sum() < 10 else ""
        handles += axes.plot(np.array(chart.x)[known], y[known], color=colour, linestyle=style, marker=marker)
    for index, point in enumerate(chart.marks.values()):
        colour = _COLOURS[(len(values) + index) % len(_COLOURS)]
        handles += axes.plot(*point, "*", color=colour, markersize=15, markeredgecolor="white")
    logarithmic = chart.log_scale and _log_if_wide(axes.yaxis, values)
    if not logarithmic and all(isinstance(y, int) for series in chart.series.values() for y in series):
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    if len(handles) > 1:
        axes.legend(handles, [_shortened(name) for name in (*chart.series, *chart.marks)], fontsize=9)


def _bands(axes: Axes, chart: Shares, values: np.ndarray) -> None:
    x = list(chart.x)
    if len(x) == 1:
        x = [0, *x]
        values = values.repeat(2, axis=1)
    handles = axes.stackplot(x, values, colors=_COLOURS, linewidth=0)
    axes.set(xlim=(x[0], x[-1]), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    names = [_shortened(name) for name in chart.series]
    axes.legend(handles[::-1], names[::-1], loc="center left", bbox_to_anchor=(1, 0.5), fontsize=9)


def _heat_map(axes: Axes, chart: Shares, values: np.ndarray) -> None:
    names = list(chart.series)
    extent = (0, chart.x[-1], len(names) - 0.5, -0.5)
    image = axes.imshow(values, cmap="Blues", aspect="auto", interpolation="nearest", extent=extent, vmin=0)
    ticks = range(0, len(names), -(-len(names) // 16))
    axes.set_yticks(ticks, [_shortened(names[tick]) for tick in ticks], fontsize=8)
    axes.set_ylabel(_shortened(chart.series_label, 48))
    axes.figure.colorbar(image, label=chart.y_label, format=PercentFormatter(1))


def _shortened(name: str, most: int = 32) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name)
    return printable if len(printable) <= most else f"{printable[: most - 1]}…"
