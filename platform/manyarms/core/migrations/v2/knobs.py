"""Version 2 of knob tuners, knob runs and `originals.json`."""

import re
import shlex
from collections.abc import Callable

import numpy as np

from manyarms_models.state import State

_CLOSED = r"""(?s)(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|[^'"\\])*+"""
_SECOND_SHELL = re.compile(
    r"\b(?:eval|ssh)\s|\b(?:su|\w{0,2}sh)\s(?:[^'\"\n;]*\s)?-\w*c\s(?=(?:-\w+ )*['\"])"
)
_SED_PART = r"(?:\\.|(?!\2)[^\\])*"
_IN_REPLACEMENT = re.compile(
    rf"\b(sed|perl)\b.*?(?<![a-zA-HJ-Z_\\-])s([^\w\s\\'\"]){_SED_PART}\2{_SED_PART}$"
)
_CLOSED_HEREDOC = re.compile(r"(?s)<<-?\s*\W?(\w+).*?\n\t*\1\n")
_TREND = (-1.0, -1.0, 1.5)  # the surrogate's new parameters, at their prior means
_REFERENCES = {"": '"${%s}"', "'": """'"${%s}"'""", '"': "${%s}"}


def upgrade_originals(stored: State) -> State:
    """Bring the content of `originals.json` up to date.

    Version 1 put any value into any command that its shell parser had found safe for it. Each original
    that is not plain therefore gets a script of its own, with the escapes that this parser added.
    """
    if stored["format"] > 1:
        return stored
    scripts = {
        name: _restore_script(knob["control"]["set"], knob["original"])
        for name, knob in stored["knobs"].items()
        if not re.fullmatch(r"[\w.,:+=@%-]+", knob["original"])
    }
    return {"variables": {}} | stored | {"format": 2, "restore_scripts": scripts}


def _restore_script(command: str, original: str) -> str:
    assignments: list[str] = []

    def replacement(match: re.Match[str]) -> str:
        before = _CLOSED_HEREDOC.sub("\n", command[: match.start()])
        line = before.rpartition("\n")[2]
        text = original
        if sed := _IN_REPLACEMENT.search(line):
            special = sed[2] + ("\\&\n" if sed[1] == "sed" else "\\$@")
            text = re.sub(f"[{re.escape(special)}]", r"\\\g<0>", text)
        for heredoc in re.finditer(r"""<<-?\s*(['"\\]?)(\w+)""", before):
            if "\n" in before[heredoc.end() :]:
                return text if heredoc[1] else "${MANYARMS_VALUE}"
        name = f"MANYARMS_VALUE_{len(assignments)}"
        assignments.append(f"{name}={shlex.quote(_for_inner_shells(before, text))}\n")
        return _REFERENCES[_split_at_open_quote(before)[1][:1]] % name

    script = re.sub(r"\$value[A-Za-z]*", replacement, command)
    return "".join(assignments) + script


def _for_inner_shells(before: str, text: str) -> str:
    """Escape text that follows `before` for each shell that `ssh`, `eval` or `sh -c` hands it to."""
    closed, opened = _split_at_open_quote(before)
    statement = re.split(r"[;&|\n]", re.sub(r"""'[^']*'|"(?:\\.|[^"\\])*\"""", "''", closed))[-1] + opened[:1]
    shell = _SECOND_SHELL.search(statement)
    if not shell or ("-" in shell[0] and "''" in statement[shell.end() :]):  # an argument after the script
        return text
    inner = re.sub(r'\\([$`"\\])', r"\1", opened[1:]) if opened[:1] == '"' else opened[1:]
    text = _for_inner_shells(inner, text)
    quote = _split_at_open_quote(inner)[1][:1]
    if quote == '"':
        return re.sub(r'[$`"\\]', r"\\\g<0>", text)
    return text.replace("'", "'\\''") if quote else shlex.quote(text)


def _split_at_open_quote(text: str) -> tuple[str, str]:
    match = re.match(_CLOSED, text)
    end = match.end() if match else 0
    return text[:end], text[end:]


def _tuner(state: State) -> State:
    history = state["history"]
    nothing = history["points"][:, :0]
    trials = {"excess": nothing, "metrics": nothing, "exact": np.ones(len(nothing), bool)}
    arguments = state["space"] | state["options"]
    return {"arguments": arguments, "history": trials | history} | _progress(state)


def _progress(state: State) -> State:
    learnt = state["learnt"]
    models = {"ranks": learnt["parameters"]} | learnt.get("others", {}) if learnt else {}
    models = {name: np.insert(parameters, -1, _TREND) for name, parameters in models.items()}
    return {"asked": state["asked"], "engine": {"models": models} if learnt else {}}


def _run(state: State, _settings: State) -> State:
    """Upgrade a knob run. The first release also stored its trials here; the run's log has them too."""
    return {
        "count": state.get("count", len(state.get("trials", ()))),
        "progress": _progress(state.get("progress") or state["tuner"]),
        "finals": state["finals"],
        "timing": state.get("durations", {}),
    } | ({"units": state["units"]} if "units" in state else {})


FILES: dict[str, Callable[[State], State]] = {"KnobTuner": _tuner}
JOBS: dict[str, Callable[[State, State], State]] = {"knobs": _run}
PINS: dict[str, Callable[[State], State]] = {}
