"""Charts as Chromium draws them."""

import math
from pathlib import Path

import pytest

from manyarms.reports.figures import Code, Intervals, Lines, Link, Listing, Scatter, Shares
from manyarms.reports.page import render_content, render_page

MARKUP = [
    "<img src=x onerror=alert(1)>",
    "<b>bold</b> &amp;",
    '<a href="//x">a</a>',
    "%{x} $\\nope{$ '\"",
    "</script><!--",
    "constructor",
    "__proto__",
    "_日本語",
]
TWO_LINES = Lines("Loss", "", "round", "loss", [1, 2, 3], {"train": [3.0, 2.03125, 1.0], "test": [4.0, 3, 2]})


@pytest.fixture
def show(browser):
    def show(*figures, text="run", **options):
        page = Path("page.html").absolute()
        page.write_bytes(render_page(text, text, {text: text}, figures, text, **options))
        browser.goto(page.as_uri())
        browser.evaluate("manyarms.ready")
        return browser.locator(".chart").all()

    return show


def texts(chart, selector="text"):
    return chart.locator(selector).all_text_contents()


def tooltip(chart, across=0.5, down=0.5):
    area = chart.locator(".nsewdrag")
    box = area.bounding_box()
    area.hover(position={"x": across * box["width"], "y": down * box["height"]}, force=True)
    chart.locator(".hoverlayer text").first.wait_for()
    return "\n".join(texts(chart, ".hoverlayer text"))


def zoom_in(chart):
    chart.hover()
    chart.locator("[data-title='Zoom in']").click()
    return x_range(chart)


def x_range(chart):
    return chart.evaluate("chart => chart.layout.xaxis.range")


def test_a_chart_gives_exact_values_zooms_and_hides_a_series_and_a_redraw_keeps_that(browser, show):
    requests = []
    browser.on("request", lambda request: requests.append(request.url))
    (chart,) = show(TWO_LINES)
    assert "train: 2.03125" in tooltip(chart)
    low, high = zoom_in(chart)
    assert 1 < low < high < 3
    chart.locator(".legendtoggle").first.click()
    browser.wait_for_selector(".scatterlayer .trace >> nth=1", state="detached")

    longer = Lines("Loss", "", "round", "loss", [1, 2, 3, 9], {"test": [4, 3.5, 2, 1], "train": [3, 2, 1, 0]})
    content = render_content("run", "A new answer.", {}, [longer], "").decode()
    browser.evaluate("html => manyarms.redraw(html)", content)
    assert browser.text_content("#answer") == "A new answer."
    assert x_range(chart) == [low, high]
    assert tooltip(chart, 0.51).split("\n")[1:] == ["test: 3.5"]
    assert requests == [browser.url]


def test_users_text_stays_text_everywhere(browser, show):
    text = " ".join(MARKUP)
    label = MARKUP[1]
    many = [*MARKUP, *(f"arm{n}" for n in range(6))]
    lines, bands, heat_map, intervals, scatter = show(
        Lines(text, text, label, label, [1, 2, 3], dict.fromkeys(MARKUP, (1, 2, 3))),
        Shares("b", text, label, label, [1, 2, 3], dict.fromkeys(MARKUP, [1 / 8] * 3)),
        Shares("c", text, label, label, [1, 2, 3], dict.fromkeys(many, [1 / 14] * 3), label),
        Intervals("d", text, label, label, dict.fromkeys(MARKUP, (1, 2, 3)), (label,), {label: 1.5}),
        Scatter("e", text, label, label, {MARKUP[3]: [(1, 1), (2, 2), (3, 3)]}, y_marks={label: 1}),
        Listing(text, text, MARKUP, [[Link(text, "javascript:alert(1)"), *MARKUP]]),
        Code(text, text, text),
        text=text,
    )
    for chart in (lines, bands, intervals):
        assert {*MARKUP} <= {*texts(chart)}
    for chart in (lines, bands):
        shown = tooltip(chart)
        assert all(name in shown for name in MARKUP)
    assert {"constructor", "__proto__"} <= {*texts(heat_map)}
    for chart in (heat_map, intervals):
        assert MARKUP[0] in tooltip(chart, down=0.06)
    assert f"{MARKUP[3]}{label}: 2{label}: 2" == tooltip(scatter)
    assert browser.locator("#page img, #page b, #page script, svg a").count() == 0
    assert browser.locator("td a").evaluate("link => link.protocol") == "file:"
    assert browser.text_content("#answer") == browser.text_content("section pre") == text


def test_awkward_names_and_values_are_drawn(show):
    name = "lat\x00en\x1bcy\ud800"
    broken, joined, dated, empty, wide, counted = show(
        Lines("a", "", name, name, [1, 2, 3, 4, 5], {name: [1, 2, None, 4, 5]}, gaps=True),
        Lines("b", "", "", "", [1, 2, 3, 4], {"y": [558_900.0, math.nan, math.inf, 558_901.0]}),
        Lines("c", "", "", "", [0, 86_400, 172_800], {"y": [1, 2, 3]}, time=True),
        Lines("d", "", "", "", [], {"y": []}),
        Scatter("e", "", "", "", {"tried": [(1.0, 5), (200, 6)], "none": []}, x_marks={"bound": 30}),
        Scatter("f", "", "", "", {"tried": [(1, -0.3), (3, 0.6)]}),
    )
    assert "lat en cy" in map(str.strip, texts(broken))
    assert (
        broken.locator(".scatterlayer .js-line").count(),
        joined.locator(".scatterlayer .js-line").count(),
    ) == (2, 1)
    assert {"558,900", "558,901"} <= {*texts(joined, ".ytick text")}
    assert "1970-01-02 00:00:00 UTC" in tooltip(dated)
    assert empty.locator(".main-svg").count()
    assert texts(wide, ".legend text") == ["tried", "bound"]
    assert {"2", "10", "50"} <= {*texts(wide, ".xtick text")}
    assert texts(counted, ".xtick text") == ["1", "2", "3"]
    assert "0" in texts(counted, ".ytick text")


def test_a_block_of_text_is_copied_whole_and_needs_no_library(browser, show):
    browser.context.grant_permissions(["clipboard-read", "clipboard-write"])
    show(Code("Best", "", "\nlevel: 3\n  name: '<a>'\n"))
    browser.click("text=Copy")
    browser.wait_for_selector("text=Copied")
    assert browser.evaluate("navigator.clipboard.readText()") == "\nlevel: 3\n  name: '<a>'\n"
    assert Path("page.html").stat().st_size < 20_000


def test_a_pages_own_script_runs_and_may_draw_the_first_chart(browser, show):
    show(script="document.title = 'ran'")
    browser.evaluate("html => manyarms.redraw(html)", render_content("", "", {}, [TWO_LINES], "").decode())
    assert browser.title() == "ran"
    assert browser.locator(".scatterlayer .js-line").count() == 2


def test_long_names_stay_apart_and_no_text_is_reordered(show, browser):
    names = [f"Waterproof hiking boots, leather, men's, size {size}" for size in (41, 42)]
    lines = Lines("Shares", "", "day", "share", [1, 2], dict.fromkeys(names, (0.5, 0.5)))
    show(lines, Listing("Items", "", ["item"], [["a\x1b\u202eevil"]]))
    assert [text[-7:] for text in texts(browser, ".legendtext")] == ["size 41", "size 42"]
    assert browser.text_content("td") == "a  evil"
