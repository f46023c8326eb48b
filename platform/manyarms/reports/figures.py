"""The charts, tables and text blocks of a page, as plain data. All their text is shown literally."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Series: TypeAlias = Sequence[float | None]


@dataclass(frozen=True)
class Chart:
    """Named series that have a value, or `None`, at each x."""

    title: str
    caption: str
    x_label: str
    y_label: str
    x: Sequence[float]
    series: Mapping[str, Series]
    time: bool = field(default=False, kw_only=True)
    """Whether x is in Unix seconds, and is shown as dates in UTC."""


@dataclass(frozen=True)
class Lines(Chart):
    """A line for each series. Those named in `references` are drawn dashed and grey."""

    references: tuple[str, ...] = ()
    log_scale: bool = False
    marks: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Points to single out, such as the best, as (x, y) by name."""
    gaps: bool = False
    """Whether `None` breaks a line. By default, the line joins the values on either side."""


@dataclass(frozen=True)
class Shares(Chart):
    """Series that add up to 1 at every x."""

    series_label: str = "arm"
    """What a series stands for. It labels the axis where there are too many for a legend."""


@dataclass(frozen=True)
class Intervals:
    """A row for each name, with a point between its lower and upper bound, where it has those."""

    title: str
    caption: str
    x_label: str
    y_label: str
    points: Mapping[str, tuple[float | None, float, float | None]]
    highlighted: tuple[str, ...] = ()
    """The rows to emphasize. If there are any, the others are grey."""
    x_marks: Mapping[str, float] = field(default_factory=dict)
    """Dashed grey lines at these values, named in the legend."""


@dataclass(frozen=True)
class Scatter:
    """Named groups of (x, y) points.

    An axis of ints is linear, with whole ticks. Another is logarithmic if it is positive and spans a decade.
    """

    title: str
    caption: str
    x_label: str
    y_label: str
    groups: Mapping[str, Sequence[tuple[float, float]]]
    """A colour a group, later groups on top. A group of a single point is drawn as a star."""
    joined: tuple[str, ...] = ()
    """The groups whose points are also joined, in order: in steps if x is an int, such as a trial."""
    x_marks: Mapping[str, float] = field(default_factory=dict)
    y_marks: Mapping[str, float] = field(default_factory=dict)
    """Dashed grey lines at these values, such as a bound, named in the legend."""


class Link(NamedTuple):
    """A table cell that leads to another file, by its path relative to the page."""

    text: str
    target: str
    query: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Listing:
    """A table."""

    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Link]]


@dataclass(frozen=True)
class Code:
    """A block of text, such as a configuration, with a button that copies it."""

    title: str
    caption: str
    text: str


Figure: TypeAlias = Chart | Intervals | Scatter | Listing | Code


def printable(text: str) -> str:
    """Replace the control characters, other than line breaks, that could hide or reorder a user's text."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", " ", text)
