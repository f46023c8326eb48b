"""Values go through a real shell into the file k. One that ran as code would make the file `ran`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import manyarms
from manyarms import InputError, RunError
from manyarms.knobs.commands import as_text, could_run_output, with_value
from manyarms.knobs.shell import Shell
from manyarms.knobs.system import System

PIECES = [
    *("$(touch ran)", "`touch ran`", "; touch ran;", " touch ran", "| touch ran", "$HOME", "$value"),
    *("EOF", "-n", "%s", "2", "a", "\\n", "é", "/e;", *" \t\n'\"\\&/#*~!{}()<>"),
]
VALUES = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
PRINT = "printf '%s\\n'"
ANY_VALUE = [
    f"{PRINT} $value > k",
    f"{PRINT} $value>k",
    f"{PRINT} '$value' > k",
    f'{PRINT} "$UNSET$value" > k',
    f"# don't restart for $value\n{PRINT} $value > k # it's \"$value\"",
    f"{PRINT} $value | tee k > /dev/null 2>&1 && echo -n",
    "sh set.sh $value",
    """sh -c 'printf "%s\\n" "$MANYARMS_VALUE" > k'""",
    """printf '%s\\n' "$MANYARMS_VALUE" | ssh host 'cat > k'""",
    "sed -i 's/.*/$value/' k",
    'sed -i --expression="1,+3s/.*/$value/" k',
    "sed -i '/^OLD/Is/.*/$value/' k",
    r"sed -i '/^\s*old\s*/s/.*/$value/' k",
]
ANY_VALUE_IN_FORMAT_1 = [
    f"cat <<EOF > /dev/null\nit's\nEOF\n{PRINT} $value | tee k > /dev/null",
    f"case 1 in 0) ;; 1) if true; then {PRINT} $value > k; fi;; esac",
    f'sh -c "{PRINT} $value > k"',
    f"""env A=1 sh -ec "{PRINT} '$value' > k\"""",
    """sh -c 'printf "%s\\n" "$value" > k'""",
    """sh -c 'printf "%s\\n" "$1" > k' sh $value""",
    """V=$value sh -c 'printf "%s\\n" "$V" > k'""",
    f'eval "{PRINT} $value > k"',
    f'ssh -p 22 host "{PRINT} $value > k"',
    """ssh host printf "'%s\\n'" $value '>' k""",
    f'''ssh host "sh -c \\"{PRINT} $value > k\\""''',
    f"{PRINT} $value | ssh host 'cat > k'",
    "sh -e set.sh $value",
    f'sh -c -e "{PRINT} $value > k"',
    "sh -c \"sed -i '1s#.*#$value#' k\"",
    f"{PRINT} $value > k; sh -e restart.sh",
]
WORDS_IN_FORMAT_1 = [
    "echo $value > k",
    'sh -c "echo $value > k"',
    'printf "$value\\n" > k',
    "cat > k <<EOF\n$value\nEOF\n",
    "cat > k <<'EOF'\n$value\nEOF\n",
    "cat > k <<-\\EOF\n\t$value\n\tEOF\n",
    "sh -c 'cat > k <<EOF\n$value\nEOF\n'",
    "ssh host 'cat > k' <<EOF\n$value\nEOF\n",
    f'v=$value; {PRINT} "$v" > k',
    """awk 'BEGIN { print "$value" }' > k""",
]
PLAIN_AT_LEAST = [
    'echo "echo $value > k" | sh',
    '{ echo "echo $value > k"; } | ssh host',
    "sh <<EOF\necho $value > k\nEOF\n",
    'echo "echo $value > k" > s; sh s',
    'echo "echo $value > k" | tee s > /dev/null; . ./s',
    'echo "echo $value > k" 2> /dev/null | sh',
    'v=$value; sh -c "echo $v > k"',
    'f() { eval "echo $1 > k"; }; f $value',
    'remote "echo $value > k"',
    'remote sh -c "echo $value > k"',
    "echo `echo $value` > k",
    "echo ${UNSET:-$value} > k",
    "echo $value | xargs -I@ sh -c 'echo @ > k'",
    '$SHELL_HERE -c "echo $value > k"',
    'echo "echo $value > k" > s; sh -e s',
    'echo "echo $value > k" > s; sh "$PWD/s"',
    'echo "echo $value > k" > s; cat s | sh',
    'echo "echo $value > k" > s; chmod +x s; nice ./s',
    'echo "echo $value > k" > s; cp s t; sh -c ". ./t"',
    'echo V= > s; sed -i "s/^V=.*/V=$value/" s && . ./s && echo "$V" > k',
    """V=$value sh -c 'sh -c "echo $V > k"'""",
    "V=$value sh -c 'eval echo $V > k'",
    "env V=$value sh -c 'echo $V > k'",
    """sh -c 'sh -c "echo $1 > k"' _ $value""",
    "sh -c 'echo $1 > k' _ $value",
    "V=$value; echo $V > k",
    'echo "$value" | { read v; echo "$v" > k; }',
]


@pytest.fixture(params=[shell for shell in ("dash", "bash") if shutil.which(shell)])
def _tools(request, monkeypatch):
    """That shell as `sh`, and local stand-ins for ssh, which join their arguments and run them."""
    Path("bin").mkdir()
    Path("bin/sh").symlink_to(shutil.which(request.param))
    Path("bin/ssh").write_text('#!/bin/sh\n[ "$1" = -p ] && shift 2\nshift\nexec sh -c "${*:-sh}"\n')
    Path("bin/remote").write_text('#!/bin/sh\n[ $# = 1 ] && exec sh -c "$1"\nexec "$@"\n')
    for tool in ("ssh", "remote"):
        Path("bin", tool).chmod(0o755)
    Path("set.sh").write_text(f'{PRINT} "$1" > k')
    Path("restart.sh").touch()
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    monkeypatch.setenv("SHELL_HERE", "sh")


def arrives(command, value):
    """False if it is refused. Otherwise it must arrive exactly."""
    try:
        script, variables = with_value(command, value)
    except ValueError:
        return False
    Path("k").write_text("old\n")
    subprocess.run(["sh", "-c", script], env=os.environ | variables, check=True)
    assert (Path("k").read_text(), Path("ran").exists()) == (f"{value}\n", False), script
    return True


@pytest.mark.usefixtures("_tools")
@settings(max_examples=20)
@given(VALUES)
def test_a_value_arrives_exactly_or_is_refused(value):
    assert [command for command in ANY_VALUE if not arrives(command, value)] == []
    for command in ANY_VALUE_IN_FORMAT_1 + WORDS_IN_FORMAT_1 + PLAIN_AT_LEAST * bool(value):
        arrives(command, value)


@pytest.mark.usefixtures("_tools")
def test_ordinary_values_are_not_refused():
    for value in ("2", "-1", "/var/log/x"):
        commands = ANY_VALUE + ANY_VALUE_IN_FORMAT_1 + WORDS_IN_FORMAT_1 + PLAIN_AT_LEAST
        assert [c for c in commands if not arrives(c, value)] == [WORDS_IN_FORMAT_1[2]] * (value == "-1")
    through_a_variable = 'option=$(echo $value); sed -i "s#old#$option#" k'
    assert all(arrives(command, "/var/log/x main") for command in ("echo $value > k", through_a_variable))


@pytest.mark.usefixtures("_tools")
@pytest.mark.parametrize("original", ["4096\t87380  6291456", 'it\'s "$(touch ran)"; a/e & `touch ran` \\n'])
def test_an_original_that_the_first_format_accepted_is_put_back(original):
    for command in ANY_VALUE + ANY_VALUE_IN_FORMAT_1 + WORDS_IN_FORMAT_1 * ("$" not in original):
        control = {"get": "cat k", "set": command, "restart": False, "pasted": False}
        stored = {"format": 1, "folder": ".", "timeout": 9, "stop": None, "start": None, "read_back": False}
        knobs = {"k": {"original": original, "control": control}}
        Path("originals.json").write_text(json.dumps(stored | {"knobs": knobs}))
        Path("k").write_text("old\n")
        System.recorded(Path.cwd()).restore()
        assert (Path("k").read_text(), Path("ran").exists()) == (f"{original}\n", False), command


def test_floats_reach_commands_without_an_exponent():
    values = [1e-5, 2.0, 1e17, [5e-7, "a"], {"rate": 1e-5}]
    assert list(map(as_text, values)) == [
        "0.00001",
        "2.0",
        "100000000000000000.0",
        '[0.0000005, "a"]',
        '{"rate": 0.00001}',
    ]


@pytest.mark.usefixtures("_tools")
@pytest.mark.parametrize("value", ["$(touch ran)", "a touch ran", "*", "a  b", " a"])
def test_no_longer_way_runs_or_alters_a_value(value):
    for command in PLAIN_AT_LEAST:
        arrives(command, value)


@pytest.mark.skipif(not shutil.which("perl"), reason="there is no Perl")
@pytest.mark.parametrize("group", ["$1", "\\1"])
def test_a_number_does_not_extend_a_group_s_number_in_perl(group):
    assert arrives(f"perl -pi -e 's/()old/{group}$value/' k", "10")


@pytest.mark.parametrize(
    ("command", "value"),
    [
        ('sed -i "s/^V=[^/]*/V=$value/" k', "/work/x"),
        ('sed -i "/^V=/c $value" k', " a"),
        ('echo "s/.*/$value/" | sed -i -f - k', "a; touch ran/e;#"),
        ("echo $value | sed e", "touch ran"),
        ("""perl -e 'print "$value"'""", "me@host"),
        ("""sh -c 'sed -i "s/.*/$1/" k' _ $value""", "a/b"),
        ("make -s V=$value", "a;touch ran"),
    ],
)
def test_what_another_program_would_misread_is_refused(command, value):
    with pytest.raises(ValueError, match="MANYARMS_VALUE"):
        with_value(command, value)
    assert "7" in with_value(command, "7")[0]


@pytest.mark.parametrize("value", ["-n", "EOF", "a\\tb"])
def test_a_value_that_looks_harmless_is_refused_where_it_is_not(value):
    with pytest.raises(ValueError, match="MANYARMS_VALUE"):
        with_value("echo $value > k; cat > k <<'EOF'\n$value\nEOF", value)


def experiment(options, command):
    knobs = {"k": {"options": options, "get": "cat k", "set": command}}
    metrics = {"s": {"pattern": r"(\d+)"}}
    return {"job": "knobs", "trials": 3, "knobs": knobs, "benchmark": "wc -c < k", "metrics": metrics}


def test_an_unsafe_option_is_refused_by_check():
    with pytest.raises(InputError, match=r"knobs.k.set: .*'a; b'.*MANYARMS_VALUE"):
        manyarms.check(experiment(["a", "a; b"], f'{sys.executable} -c "print($value)" > k'))


def test_an_unsafe_original_is_refused_before_anything_changes(run):
    Path("k").write_text("a\\nb\n")
    with pytest.raises(RunError, match="putting back k is not safe.*MANYARMS_VALUE.*Nothing was changed"):
        run(experiment(["a", "b"], "echo $value > k"))
    result = run(experiment(["a", "bb"], f'{PRINT} "$MANYARMS_VALUE" > k'))
    assert (result["best_config"], Path("k").read_text()) == ({"k": "a"}, "a\\nb\n")


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["'", '"', "`touch ran`", "$(touch ran)", "; touch ran;", "\n", "*", "x"])))
def test_output_is_data_inside_any_quotes(pieces):
    output = "<" + "".join(pieces) + ">"
    command = """# don't\nprintf '%s|' '$out' "$out" $out "$(printf %s '$out')" "it's $out" '$outer'"""
    printed = Shell(Path.cwd(), 10).run_on("get", command, output, {})
    assert printed == f"{output}|" * 4 + f"it's {output}|$outer|"
    assert not Path("ran").exists()


def test_a_command_that_would_run_the_output_is_known():
    assert all(map(could_run_output, ["eval echo $out", "bash -c 'echo $out'", "$out", "echo '$out' | sh"]))
    assert all(
        map(could_run_output, ["echo $out | /bin/sh -e", "sh -e -c $out", ":\n$out", "ssh h echo $out"])
    )
    filters = ["grep -c shards | sha1sum", "grep 'eval time'", "sh parse.sh", "./parse.sh -c"]
    assert not any(could_run_output(f"echo '$out' | {command}") for command in filters)
