import multiprocessing
import re
import subprocess
import threading
import warnings
from decimal import Decimal
from pathlib import Path

import pytest

import manyarms
from manyarms import InputError
from manyarms.core.yaml_files import dump_yaml
from manyarms.knobs.atune import from_atune
from manyarms.knobs.atune_optimizer import Domain
from manyarms.knobs.settings import ATuneSettings
from tests.support import outside_data, rows_of

pytestmark = pytest.mark.filterwarnings(r"ignore:.*line \d+")
EXPERIMENT = {"job": "knobs", "atune": {"server": "s.yaml", "client": "c.yaml"}}


def knob(name, **info):
    Path(name).write_text(str(info.pop("now", 1)))
    relationships = info.pop("relationships", [])
    common = {
        "get": f"cat {name}",
        "set": f"echo '$value' > {name}",
        "needrestart": "false",
        "type": "discrete",
    }
    return {
        "name": name,
        "info": common | {"dtype": "int", "scope": [1, 4], "step": 1} | info,
        "relationships": relationships,
    }


def write(knobs, benchmark='echo "it\'s $(cat a)"', kind="negative", **client):
    Path("s.yaml").write_text(dump_yaml({"project": "p", "maxiterations": 100, "object": knobs}))
    evaluation = {"name": "m", "info": {"get": "echo '$out' | awk '{print $2}'", "type": kind, "weight": 100}}
    client = {
        "project": "p",
        "engine": "gbrt",
        "iterations": 40,
        "benchmark": benchmark,
        "evaluations": [evaluation],
    } | client
    Path("c.yaml").write_text(dump_yaml(client))


def checked(monkeypatch, **files):
    """The warnings of `check`, which may start no process."""
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("check ran a command"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        manyarms.check({"job": "knobs", "atune": files})
    return "\n".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(("kind", "best"), [("negative", 4), ("positive", 1)])
def test_its_files_run_with_its_signs_and_an_engine_that_we_lack(run, kind, best):
    write([knob("a", now=2)], kind=kind)
    with pytest.warns(UserWarning, match="c.yaml, line 2: there is no engine gbrt here, so bandit"):
        assert run(EXPERIMENT)["best_config"] == {"a": best}
    assert Path("a").read_text() == "2\n"


def test_a_unit_after_the_value_is_not_doubled_on_the_way_back(run):
    write([knob("a", now="2M", set="echo $valueM > a")], benchmark="echo x $(tr -d M < a)")
    assert run(EXPERIMENT)["best_config"] == {"a": 4}
    assert Path("a").read_text() == "2M\n"


@pytest.mark.parametrize(
    ("original", "value"), [("1G", "$valueM"), ("4096", "$valueM"), ("a $b", "$value"), ("3", "${value}")]
)
def test_an_original_goes_back_as_it_was(run, original, value):
    write([knob("a", now=f"{original}\n", set=f"sed -i 's/.*/{value}/' a")], "echo x 1", iterations=2)
    assert (run(EXPERIMENT)["failed_trials"], Path("a").read_text()) == (0, f"{original}\n")


def test_a_set_without_a_value_is_not_run(run):
    write([knob("a", set="echo 2 > a")])
    with pytest.raises(InputError, match="a could not be put back"):
        run(EXPERIMENT)


def test_the_pipe_takes_float32_numbers_for_their_decimals():
    ours, theirs = multiprocessing.Pipe()
    theirs.send("1")
    tenth = {"name": "f", "dtype": "float", "range": [0.10000000149011612, 0.20000000298023224]}
    assert manyarms.atune_optimizer([tenth], ours, 1) == {"f": 0.1}


def test_relationships(run):
    named = {"get": "echo 1", "set": "echo $name:$value > d", "scope": [1, 1]}
    write(
        [
            knob("a", scope=[1, 3], relationships=[{"type": "less", "target": "b"}]),
            knob("b", scope=[1, 2]),
            knob("c", scope=[5, 5], relationships=[{"type": "rely_on", "target": "a", "value": "2"}]),
            knob(
                "d",
                **named,
                relationships=[{"type": "depend_on", "target": "b", "value": "2", "src_name": "two"}],
            ),
            knob("e", scope=[3, 3], relationships=[{"type": "multiple", "target": "b"}]),
        ],
        benchmark="echo $(cat a) $(cat b) $(cat d) $(cat e) >> seen; echo x 1",
    )
    trials = [t for row in rows_of(run(EXPERIMENT, {"repeats": 0})) for t in row["trials"]][1:]
    assert all(("c" in trial["config"]) == (trial["config"]["a"] == 2) for trial in trials)
    seen = {re.sub(" :1 ", " 1 ", line) for line in Path("seen").read_text().splitlines()[1:]}
    assert seen == {"1 1 1 3", "1 2 two:1 6", "2 2 two:1 6"}


def test_what_only_a_run_needs_is_a_warning_in_check_and_an_error_in_run(run, monkeypatch):
    write([{"name": "a"}, {"name": "gone"}, knob("b", get="cat {disk}", set="echo $value > {disk}")])
    Path("all.yaml").write_text(dump_yaml({"object": [knob("a")]}))
    files = {"server": "s.yaml", "catalogue": "all.yaml"}
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(InputError, match="(?s)gone has no info.*names no device.*no atune.client"),
    ):
        run({"job": "knobs", "atune": files})
    assert checked(monkeypatch, **files).count("A run needs it") == 3


def test_a_catalogue_and_several_devices(run):
    write(
        [{"name": "a"}, knob("b", get="cat {disk}", set="echo $value > {disk}", scope=[1, 2])], iterations=12
    )
    Path("all.yaml").write_text(dump_yaml({"object": [knob("a"), knob("a", scope=[8, 9])]}))
    knob("sda"), knob("sdb")
    result = run(EXPERIMENT, {"atune.catalogue": "all.yaml", "atune.disk": ["sda", "sdb"]})
    assert (list(result["best_config"]), result["best_value"], result["trial_count"]) == (
        ["a", "b-sda", "b-sdb"],
        4,
        13,
    )


@pytest.mark.parametrize(
    ("dtype", "scope", "step", "items", "values"),
    [
        ("int", [10, 20, 30, 40, 50], 10, [], [10, 20, 30, 40]),
        ("int", [4, 9], 2, [-1, 4], [-1, 4, 6, 8]),
        ("float", ["0.1", "0.4"], 0, [], [0.1, 0.2, 0.3]),
        ("int", ["1.37E+11", "137000000001"], 0, [], [137 * 10**9, 137 * 10**9 + 1]),
        ("string", [1, 2], 1, [], ["4 16", "8 32"]),
    ],
)
def test_domains(dtype, scope, step, items, values):
    domain = Domain(
        "discrete", dtype, list(map(Decimal, scope)), Decimal(step), list(map(Decimal, items)), [], "4\t16"
    )
    found = domain.knob(lambda *_: None)
    assert [found.value(code) for code in range(found.size)] == values


def test_check_reads_every_published_file_and_names_what_is_doubtful(monkeypatch):
    folder = outside_data("atune")
    said = []
    for file in sorted(folder.rglob("*.yaml")):
        files = {"client" if "client" in file.name else "server": file}
        if file.parent.name == "name-only":
            files["catalogue"] = folder / "tuning_params_all.yaml"
        if file.parent.name == "ffmpeg" or file.name == "gm_client.yaml":
            with pytest.raises(InputError, match=rf"{file.name}, line \d+: "):
                checked(monkeypatch, **files)
        else:
            said.append(checked(monkeypatch, **files))
    expected = [
        "items is empty",
        "log scale",
        "in order of size",
        "off the grid",
        "is not replaced",
        "followed by",
        "no needrestart",
        "no usable step",
        "has spaces",
        "one option",
        "32 bits",
        "values.",
        "pairs",
        "Is a dash missing",
        "there twice",
        "key Except",
        "not in the catalogue",
    ]
    lines = "\n".join(said).splitlines()
    assert [part for part in expected if not any(part in line and ", line " in line for line in lines)] == []


def test_irregularities_are_named_by_line(monkeypatch):
    write([knob("a", dtype=None, options=["", "x"])])
    Path("s.yaml").write_bytes(Path("s.yaml").read_bytes().replace(b"\n", b"\r\n"))
    said = checked(monkeypatch, server="s.yaml", client="c.yaml")
    assert re.search(
        r"(?s)line 1: lines end in CRLF.*line 9: a: there is no dtype.*line 13: a: an option is empty", said
    )


@pytest.mark.parametrize(
    ("written", "meant"), [("True", True), ("'TRUE'", True), ("yes", True), ("No", False)]
)
def test_true_and_false_are_read_in_any_spelling(written, meant):
    write([knob("a", needrestart="FLAG"), knob("b", skip="FLAG")])
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("FLAG", written))
    controls = from_atune(ATuneSettings(server="s.yaml")).controls
    assert (controls["a"].restart, "b" not in controls) == (meant, meant)


def test_a_flag_that_is_neither_true_nor_false_is_named(monkeypatch):
    write([knob("a", needrestart="ture")])
    assert "needrestart is neither true nor false" in checked(monkeypatch, server="s.yaml")


def test_knobs_share_keys_through_an_anchor():
    Path("s.yaml").write_text(
        "object:\n"
        "- {name: a, info: &common {get: cat a, set: echo $value > a, needrestart: true,\n"
        "                           type: continuous, dtype: int, scope: [1, 4]}}\n"
        "- {name: b, info: {<<: *common, scope: [1, 9]}}\n"
    )
    harness = from_atune(ATuneSettings(server="s.yaml"))
    assert (harness.controls["b"].restart, harness.knobs["b"].size) == (True, 9)


def test_the_pipe_protocol():
    knobs = [
        {
            "name": "n",
            "type": "discrete",
            "dtype": "int",
            "range": [1.0, 9.0],
            "step": 2.0,
            "items": None,
            "options": None,
        },
        {
            "name": "s",
            "type": "discrete",
            "dtype": "string",
            "range": None,
            "step": 0,
            "options": ["a", "0,1"],
        },
    ]
    ours, theirs = multiprocessing.Pipe()
    thread = threading.Thread(target=manyarms.atune_optimizer, args=(knobs, ours, 9))
    thread.start()
    scores = {}
    while "finished" not in (message := theirs.recv()):
        n, text = message["param"].values()
        scores[n, text] = n + len(text)
        theirs.send(f"{n},{len(text)}")
    thread.join()
    assert len(scores) == 9
    assert tuple(message["param"].values()) == min(scores, key=scores.get)
    assert manyarms.atune_optimizer([{"name": "broken"}], ours, 9) is None
    assert isinstance(theirs.recv(), ValueError)
