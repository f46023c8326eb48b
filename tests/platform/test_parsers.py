"""Properties of every parser of our own: what is written reads back, and damage is read or refused."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import example as example_input
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal

import manyarms
from manyarms import InputError
from manyarms.bandits.logs.log import Fields
from manyarms.bandits.logs.tabular import TableLog
from manyarms.bandits.logs.vowpal import VowpalLog, dialect_of
from manyarms.core.source import Source, parse_overrides
from manyarms.core.yaml_files import dump_yaml
from manyarms.federated.data.corpora import read_play
from manyarms.tables import files
from manyarms.tables.reader import read_table
from manyarms_models.knobs import magnitude
from manyarms_models.knobs._rules import Rule
from tests.support import FIXTURES, ROOT, damaged, workbook

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FILE = Path("given")  # no word that a message might hold anyway
NUMBERS = st.floats(-1e9, 1e9, allow_subnormal=False)
WORDS = st.text('xyü,;" \n', min_size=1, max_size=6).map("<{}>".format)
DECISIONS = st.lists(
    st.tuples(st.integers(1, 3), NUMBERS, st.floats(0.001, 1), NUMBERS, WORDS), min_size=1, max_size=12
)
YAML_PIECES = [*"[]{}:,-&*!|>'\"#\n\t 019.", "null", "true", "1e400", ".nan", "<<: ", "? ", "- "]


def columns_of(log, names):
    batches = list(log.batches(Fields(names)))
    return (
        [int(batch.names[arm]) for batch in batches for arm in batch.arms],
        np.concatenate([batch.rewards for batch in batches]).tolist(),
        np.concatenate([batch.propensities for batch in batches]).tolist(),
        *(pd.concat(batch.context[name] for batch in batches).tolist() for name in names),
    )


@given(DECISIONS, st.sampled_from([(",", "."), (";", ","), ("\t", ".")]), st.integers(30, 400))
def test_a_log_reads_back_wherever_its_pieces_are_cut(decisions, marks, chunk):
    # The first piece decides what the decimal mark is, so it must show one.
    decisions = [(1, 0.5, 0.5, 0.5, "<x>"), *decisions]
    frame = pd.DataFrame(decisions, columns=["arm", "reward", "propensity", "age", "note"])
    frame.to_csv(FILE, sep=marks[0], decimal=marks[1], index=False)
    with mock.patch.object(files, "_CHUNK", chunk):
        log = TableLog(FILE, {role: role for role in frame.columns[:3]})
        assert columns_of(log, ["age", "note"]) == tuple(frame[name].tolist() for name in frame)


@given(DECISIONS, st.sampled_from(["cb", "cb_adf"]))
def test_vowpal_wabbits_lines_read_back(decisions, dialect):
    def written(arm, reward, propensity, age, _):
        label = f"{arm}:{-reward!r}:{propensity!r}"
        if dialect == "cb":
            return f"{label} |user age:{age!r} new\n"
        actions = "".join(f"{label if place == arm else ''} |item n{place}\n" for place in range(4))
        return f"shared |user age:{age!r} new\n{actions}\n"

    FILE.write_text("".join(written(*decision) for decision in decisions))
    assert dialect_of(FILE) == dialect
    expected = tuple(map(list, zip(*decisions, strict=True)))[:4]
    assert columns_of(VowpalLog(FILE, dialect, None), ["user^age"]) == expected


@given(st.lists(st.tuples(st.integers(-(10**9), 10**9).map(lambda n: n / 1000), WORDS), min_size=1))
def test_a_sheet_reads_back(rows):
    FILE.write_bytes(workbook(rows=[["number", "text"], *rows]))
    table = read_table(FILE)
    assert_equal(table.numbers("number"), [number for number, _ in rows])
    assert table.texts("text").tolist() == [text for _, text in rows]


@given(st.lists(st.tuples(st.sampled_from(["Ann", "Old Bob"]), st.text("ab,", min_size=1)), min_size=1))
def test_every_speech_of_a_play_goes_to_its_speaker(speeches):
    FILE.write_text("A title\n\n" + "\n\n".join(f"{name}:\n{line}" for name, line in speeches))
    expected = {name: "".join(f"{line}\n" for by, line in speeches if by == name) for name, _ in speeches}
    assert read_play(FILE) == (expected, 1)


@given(
    st.lists(st.text("ab_", min_size=1), min_size=1, max_size=4),
    st.booleans() | st.integers() | NUMBERS | st.text("on01=.: ") | st.lists(st.integers()),
)
def test_an_override_lands_at_its_path(path, value):
    text = dump_yaml([[value]]).removeprefix("- ").strip()
    found = Source({"kept": 1}).overridden(parse_overrides([f"{'.'.join(path)}={text}"])).values
    assert found.pop("kept") == 1
    for key in path:
        found = found[key]
    assert found == [value]


TERMS = st.recursive(
    st.sampled_from(["a", "b", "2", "0", "1.5"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "%"]), inner),
    max_leaves=4,
)
CONDITIONS = st.recursive(
    st.builds("{} {} {}".format, TERMS, st.sampled_from(["<", "<=", "==", "!=", ">"]), TERMS),
    lambda inner: (
        inner.map("not ({})".format)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=3,
)


@given(CONDITIONS, st.integers(-3, 3), st.integers(-3, 3))
def test_a_condition_means_what_it_does_in_python(text, a, b):
    try:
        expected = eval(text, {"a": a, "b": b})
    except ZeroDivisionError:
        expected = False
    assert Rule(text, "ab").holds({"a": a, "b": b}) == expected


def test_a_damaged_condition_is_refused_or_means_what_it_does_in_python():
    whole = "`a.x` * b <= 64 and b in [1, 'y'] or not -b > 2"
    refusals = []
    judged = []

    @given(damaged(whole, [*"`'()[].,=<*\0 ab1", "_quoted7", "1e999"]))
    def attempt(text):
        try:
            rule = Rule(text, ["a.x", "b"])
        except ValueError as error:
            refusals.append(str(error))
            return
        assert rule.holds({"a.x": 2, "b": "auto"}) in (True, False)
        with suppress(TypeError, SyntaxError, NameError, OverflowError):
            expected = eval(text.replace("`a.x`", " a "), {"a": 2, "b": -3})
            judged.append(rule.holds({"a.x": 2, "b": -3}) == bool(expected))

    attempt()
    assert {"condition" in refusal for refusal in refusals} == set(judged) == {True}


@given(st.integers(1, 10**6), st.sampled_from(["{}", "{} ", "{}B", "{}iB"]))
def test_sizes_with_units_grow_with_their_unit(number, form):
    sizes = [magnitude(f"{number}{form.format(unit)}".strip()) for unit in "KMG"]
    assert magnitude(str(number)) == number < sizes[0] < sizes[1] < sizes[2]


def read_cells(path):
    table = read_table(path)
    return [table.numbers(name) for name in table.cells]


def evaluate(path):
    return manyarms.check({"job": "evaluate", "data": {"log": path}, "target": {"kind": "ucb"}})


def check_atune(path, role):
    own = {name: f"examples/knobs_atune_{name}.yml" for name in ("server", "client")}
    return manyarms.check({"job": "knobs", "atune": own | {role: path}})


def example(name):
    return re.sub(r"\s*#.*", "", (ROOT / "experiments" / name).read_text())


READERS = {
    "table": (read_cells, 'x;y;name\n1,5;2;"a;b"\n2,5;NA;c\n3;4;d\n', [*';,"\n\r\t|.e-1 \0', "sep=", "١"]),
    "log": (evaluate, "arm,reward,propensity\n" + "1,0,0.5\n2,1,0.5\n" * 3, [*';,"\n\r\t|.e-1: ', "١"]),
    "cb": (evaluate, "1:0.5:0.2 'tag|u:2 a:1 b\n2:-1:0.8 1 3 | :3 c\n" * 2, [*":|'\n 10-e^", "nan", "²"]),
    "cb_adf": (evaluate, "shared |u a:1\n|i x\n0:1:0.5 |i y\n\n" * 3, [*":|'\n 10-", "shared", "²"]),
    "play": (read_play, "ANN:\nHello.\n\nBob:\nHi.\n", [*":\n\r .A"]),
    "experiment": (manyarms.check, example("bandit_grid.yaml"), YAML_PIECES),
    "knobs": (manyarms.check, example("knobs.yaml"), YAML_PIECES),
    "A-Tune server": (
        lambda path: check_atune(path, "server"),
        example("knobs_atune_server.yml"),
        YAML_PIECES,
    ),
    "A-Tune client": (
        lambda path: check_atune(path, "client"),
        example("knobs_atune_client.yml"),
        YAML_PIECES,
    ),
    "FederatedScope": (
        lambda path: manyarms.import_federatedscope(path, FIXTURES / "fedex/space_factored.yaml"),
        (FIXTURES / "fedex/adaptive_fedex.yaml").read_text(),
        YAML_PIECES,
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused_by_name(name):
    read, text, pieces = READERS[name]
    shutil.copytree(ROOT / "experiments", "examples", ignore=shutil.ignore_patterns("runs"))
    refusals = []
    accepted = set()

    @given(damaged(text, pieces))
    @example_input(text)
    @example_input(text + "\n")
    @example_input(text + "\0")
    def attempt(content):
        FILE.write_text(content)
        try:
            read(FILE)
            accepted.add(content)
        except InputError as error:
            refusals.append(str(error))

    attempt()
    assert {text, text + "\n"} <= accepted
    assert text + "\0" not in accepted
    assert [text for text in refusals if FILE.name not in text and not text.startswith("experiment: ")] == []
