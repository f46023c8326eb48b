from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import manyarms
from manyarms import InputError
from manyarms.api import copy_examples
from manyarms.core.source import parse_overrides
from manyarms.core.yaml_files import compose_leniently, dump_yaml, parse_yaml
from tests.support import DIGITS, FEDEX

HEAD = "job: bandit\ndata: {builtin: digits}\n"


def refusal(text, **overrides):
    Path("e.yaml").write_text(text)
    with pytest.raises(InputError) as error:
        manyarms.check("e.yaml", overrides=overrides)
    return str(error.value)


def test_scalars_mean_what_they_look_like():
    text = "[1e-3, 1.5E+2, .5, -7, 10_000, on, no, 010, 1:30, 2024-01-02, true, null, '1e-3']"
    expected = [0.001, 150.0, 0.5, -7, 10000, "on", "no", "010", "1:30", "2024-01-02", True, None, "1e-3"]
    assert parse_yaml(text, "text").value == expected


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("01e-+._:onul ")


@given(
    st.recursive(
        SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab.1"), inner), max_leaves=12
    )
)
def test_what_is_written_reads_back_here_and_in_pyyaml(value):
    assert parse_yaml(dump_yaml(value), "text").value == value == yaml.safe_load(dump_yaml(value))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_files(encoding):
    Path("e.yaml").write_bytes(f"# café\n{HEAD}steps: 1e3\n".replace("\n", "\r\n").encode(encoding))
    assert manyarms.check("e.yaml").settings["steps"] == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "policy:\n  alhpa: 1\n", "e.yaml, line 4: unknown key policy.alhpa. Did you mean alpha?"),
        (HEAD + "policy: {ridge: 0}\n", "e.yaml, line 3: policy.ridge is 0; it must be greater than 0."),
        (HEAD + "policy: {alpha: .nan}\n", "line 3: policy.alpha is nan"),
        (HEAD + "policy: ucb\n", "line 3: policy is 'ucb'; it must be a mapping"),
        (HEAD + "steps: true\n", "line 3: steps: true is not a value"),
        (HEAD + "steps: 5\nsteps: 6\n", "line 4: steps is already set on line 3"),
        (HEAD + "policy:\n\tkind: ucb\n", "line 4: YAML does not allow a tab"),
        (f"```yaml\n{HEAD}```\n", "line 1: YAML does not allow a backtick"),
        (HEAD + "seed: !!python/object/apply:os.getpid []\n", "line 3: the tag"),
        (HEAD + "seed: &a [*a]\n", "nested more than 64"),
        (HEAD + "batch: 4\nlog_every: 6\n", "line 4: log_every: it must be a multiple of 4"),
        ("job: bandits\n", "line 1: job: there is no kind bandits. Did you mean bandit?"),
        ("steps: 3\n", "job: it is missing. Choose from bandit, "),
        ("job: bandit\n", "e.yaml: data is missing"),
        ("job: bandit\ndata: {}\n", "line 2: data: give exactly one of builtin, table, env"),
        ("job: bandit\ndata:\n  table: t.csv\n", "line 2: data.label: it is missing"),
        ("job: bandit\ndata: {table: t.csv, label: y}\n", "t.csv: cannot be read"),
        (HEAD + "policy: {alpha: 0,5}\n", "line 3: unknown key policy.5. If it ends a number"),
        (HEAD + "policy: {alpha:0.5}\n", "Put a space after the colon"),
        (HEAD + "policy.alpha: 0.5\n", "Write it as policy: {alpha: ...}"),
        (HEAD + "policy:\n\u00a0\u00a0alpha: 1\n", "non-breaking spaces"),
        (HEAD + f"seed: {list(range(999))}\n", "4, 5, ...]; it must be one number, or a range"),
        (HEAD + "steps: 10,000\n", "steps is '10,000'; it must be a plain number"),
        (HEAD + "seed:\n", "line 3: seed is empty"),
        (HEAD + "---\n", "line 3: --- starts a second document"),
        (HEAD + 'folder: "C:\\data"\n', "line 3: in double quotes a backslash"),
        (HEAD + "policy:\n  kind: ucb\n   alpha: 1\n", "check the indentation"),
        ("job: bandit\ndata: {table: 2024, label: y}\n", "data.table is 2024; it must be a file's path"),
        ("job: bandit\nfolder: ~no-one\ndata: {table: ~no-one/t, label: y}\n", "~no-one/t: cannot be read"),
        ("", "an experiment file must be a mapping"),
    ],
)
def test_mistakes_are_named_with_their_line(text, message):
    assert message in refusal(text)


def test_a_block_whose_lines_are_commented_out_takes_its_defaults():
    Path("e.yaml").write_text("job: bandit\ndata:\n  builtin: digits\n  drop:\npolicy:\n  # alpha: 1\n")
    assert manyarms.check("e.yaml") == manyarms.check({"job": "bandit", "data": {"builtin": "digits"}})


KNOBS = {"job": "knobs", "objective": "builtins:len", "knobs": {"level": {"range": [1, 9]}}}


@pytest.mark.parametrize(
    ("experiment", "key", "value"),
    [
        (DIGITS, "steps", 10**30),
        (DIGITS, "workers", 10**9),
        (DIGITS, "cpus_per_worker", 10**9),
        (DIGITS, "seed", {"randint": [0, 10**30]}),
        (DIGITS, "policy.alpha", {"uniform": [0, 10**400]}),
        (FEDEX, "workers", 10**9),
        (FEDEX, "train.steps", 10**12),
        (FEDEX, "space.epochs", [1, 10**12]),
        (KNOBS, "trials", 10**12),
        (KNOBS, "random_starts", 10**10),
    ],
)
def test_an_absurd_size_is_refused_before_the_run(experiment, key, value):
    with pytest.raises(InputError, match=f"--set {key}: .*(less than|limit|within)"):
        manyarms.check(experiment, overrides={key: value})


@pytest.mark.parametrize(
    "command", [lambda out: manyarms.run(DIGITS, out=out), manyarms.resume, copy_examples]
)
def test_a_folder_that_cannot_be_looked_at_is_named(command):
    with pytest.raises(InputError, match="aaa: cannot be (read|written): File name too long"):
        command("a" * 300)


def test_an_alias_bomb_is_refused():
    levels = "".join(f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 10)}]\n" for n in range(9))
    assert "aliases expanded" in refusal(f"k0: &k0 [1]\n{levels}")


def test_size_is_limited_before_and_after_aliases_are_expanded():
    assert "larger than 4 MiB" in refusal(HEAD + "#" * 2**22)
    assert "more than 4 MiB, aliases expanded" in refusal(f"a: &a {'x' * 5000}\nb: [{'*a, ' * 1000}]\n")
    assert "nested more than 64" in refusal(f"a: {'[' * 70}{']' * 70}")


@pytest.mark.parametrize("text", ["[" * 100_000 + "]" * 100_000, "a: &a [*a]"], ids=["deep", "endless"])
def test_the_limits_hold_for_a_tunes_files_too(text):
    with pytest.raises(InputError, match="nested more than 64|nesting depth"):
        compose_leniently(text, "server.yaml")


def test_a_dict_that_holds_itself_is_refused():
    experiment = dict(DIGITS)
    experiment["policy"] = experiment
    with pytest.raises(InputError, match="hold themselves"):
        manyarms.check(experiment)


def test_overrides_take_dotted_keys_and_yaml_values():
    overrides = parse_overrides(["policy.alpha=1e-1", "policy.kind=thompson", "steps = 7"])
    settings = manyarms.check(DIGITS, overrides=overrides).settings
    policy = manyarms.check(DIGITS).settings["policy"] | {"kind": "thompson", "alpha": 0.1, "ridge": 1.0}
    assert (settings["policy"], settings["steps"]) == (policy, 7)
    assert DIGITS["policy"]["kind"] == "ucb"


def test_an_override_reaches_a_key_that_holds_dots():
    experiment = FEDEX | {"space": {"train.optimizer.lr": [1]}}
    overrides = {"space.train.optimizer.lr": [2, 3]}
    assert manyarms.check(experiment, overrides=overrides).settings["space"] == {"train.optimizer.lr": [2, 3]}


def test_a_bad_override_is_blamed_and_not_the_file():
    assert refusal(HEAD + "policy: {alpha: 1}\n", **{"policy.alpha": -1}).startswith("--set policy.alpha: ")
    assert "job is one value" in refusal(HEAD, **{"job.kind": 1})
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_overrides(["steps"])


def test_paths_start_at_the_file_and_the_resolved_settings_stand_alone(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "t.csv").write_text("x,y\n1,a\n2,b\n")
    (tmp_path / "project" / "e.yaml").write_text("job: bandit\ndata: {table: t.csv, label: y}\n")
    settings = manyarms.check("project/e.yaml").settings
    assert (settings["data"]["table"], settings["steps"]) == (str(tmp_path / "project" / "t.csv"), 2)
    assert manyarms.check(settings).settings == settings
