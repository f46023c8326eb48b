import re

from manyarms.reports.charts import draw
from manyarms.reports.figures import Lines, Scatter


def texts(chart):
    return re.findall(r">([^<>]+)</text>", draw(chart).decode())


def test_ticks_read_as_people_write_numbers():
    labels = texts(Lines("", "", "trial", "bytes", [1, 2], {"size": [558_900.0, 558_901.0]}))
    assert {"558,900", "558,900.2", "558,901"} <= set(labels)


def test_ticks_around_zero_show_no_rounding():
    labels = texts(Lines("", "", "step", "y", [1, 2], {"y": [-0.3, 0.6]}))
    assert {"−0.2", "0", "0.6"} <= set(labels)
    assert not [label for label in labels if "e-" in label]


def test_a_scatter_names_its_groups_and_marks_and_is_logarithmic_where_wide():
    groups = {"tried": [(1.0, 5), (200, 6)], "none": [], "best": [(20, 5.5)]}
    labels = texts(Scatter("", "", "seconds", "size", groups, x_marks={"bound": 30}))
    assert {"tried", "best", "bound", "2", "50", "5.2"} <= set(labels)
    assert "none" not in labels


def test_a_scatter_counts_in_whole_even_steps():
    def x_ticks(last):
        labels = texts(Scatter("", "", "trial", "", {"tried": [(1, 0.5), (last, 0.6)]}))
        return labels[: labels.index("trial")]

    assert x_ticks(3) == ["1", "2", "3"]
    assert x_ticks(50) == ["0", "10", "20", "30", "40", "50"]
