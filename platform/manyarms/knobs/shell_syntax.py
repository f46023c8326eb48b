"""Enough of the POSIX shell's grammar to tell how a placeholder is quoted, and which program receives it.

Each occurrence of a placeholder is first replaced by a *mark*, a private-use character of its own. Marks
survive quote removal, so they can be followed into a script that is handed to a second shell.
"""

import itertools
import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Quoting = Literal["bare", "single", "double", "heredoc", "quoted heredoc", "comment"]

_FIRST_MARK = 0xF0000
MARK = re.compile("[\U000f0000-\U000ffffd]")
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
SHELLS = {"sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"}

_KEYWORDS = {"!", "{", "do", "elif", "else", "if", "then", "until", "while"}
_WRAPPER = re.compile(  # programs that run their arguments as they are
    "busybox|chroot|command|doas|docker|env|exec|flock|ionice|kubectl|nice|nohup|nsenter|numactl|podman"
    "|setsid|sshpass|stdbuf|sudo|taskset|time|timeout"
)
_WRAPPED = {*SHELLS, "awk", "cat", "echo", "printf", "sed", "ssh", "su", "tee"}
_SHELL_OPTION = re.compile(r"[-+][-\w]*|errexit|extglob|nounset|pipefail|xtrace")
_SSH_OPTION_WITH_ARGUMENT = re.compile(r"-[46AaCfGgKkMNnqsTtVvXxYy]*[BbcDEeFIiJLlmOoPpQRSWw]")


def with_marks(text: str, placeholder: str) -> str:
    """The text with a new mark for each match of the regular expression `placeholder`."""
    codes = itertools.count(_FIRST_MARK)
    return re.sub(placeholder, lambda _: chr(next(codes)), text)


class Heredoc(NamedTuple):
    delimiter: str
    body: str


@dataclass(eq=False)
class Command:
    """A simple command. Its words have lost their quotes, and hold a `$` for each expansion."""

    captured: bool
    """It stands in a command substitution."""
    reads_pipe: bool = False
    writes_file: bool = False
    """Its standard output is redirected to one."""
    assignments: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    heredocs: list[Heredoc] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """Each word without its folder."""
        return [word.rpartition("/")[2] for word in self.words]

    @property
    def program(self) -> str:
        """The name of what it runs, past wrappers such as `sudo`."""
        return self.names[self._start] if self.words else ""

    @property
    def is_wrapped(self) -> bool:
        return bool(self.words and _WRAPPER.fullmatch(self.names[0]))

    @property
    def arguments(self) -> list[str]:
        return self.words[self._start + 1 :]

    @property
    def inner_script(self) -> str | None:
        """What it hands to a second shell through `eval`, `ssh`, `sh -c` or `su -c`."""
        arguments = self.arguments
        if self.program == "eval":
            return " ".join(arguments)
        if self.program == "ssh":
            return " ".join(_past_ssh_options(_past_ssh_options(arguments)[1:])) or None
        if self.program in SHELLS or self.program == "su":
            for index, option in enumerate(arguments):
                if re.fullmatch(r"-[a-z]*c[a-z]*", option):
                    return next(
                        (word for word in arguments[index:] if not _SHELL_OPTION.fullmatch(word)), None
                    )
                if self.program in SHELLS and not _SHELL_OPTION.fullmatch(option):
                    break  # a script's file, whose own options follow
        return None

    @property
    def _start(self) -> int:
        known = (index for index, name in enumerate(self.names) if name in _WRAPPED)
        return next(known, 0) if self.is_wrapped else 0


def _past_ssh_options(words: list[str]) -> list[str]:
    while words and words[0].startswith("-"):
        words = words[2 if _SSH_OPTION_WITH_ARGUMENT.fullmatch(words[0]) else 1 :]
    return words


class Script:
    """A parsed script.

    Attributes:
        text: The source, with its marks.
        commands: Every simple command, in the order in which they begin.
        quoting: By mark.
        understood: False if it has syntax that shells read differently, or a mark in a place not modelled.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.commands: list[Command] = []
        self.quoting: dict[str, Quoting] = {}
        self.understood = True
        try:
            _Parser(self, text).parse(captured=False)
        except RecursionError:
            self.understood = False
        self.commands = [c for c in self.commands if c.words or c.assignments or c.files or c.heredocs]

    def with_inner_commands(self) -> list[Command]:
        """Its commands, and those of every script that it hands to a second shell."""
        inner = (Script(each.inner_script) for each in self.commands if each.inner_script)
        return self.commands + [command for script in inner for command in script.with_inner_commands()]


class _Parser:
    def __init__(self, script: Script, text: str) -> None:
        self._script = script
        self._text = text
        self._position = 0

    def parse(self, *, captured: bool, until_parenthesis: bool = False) -> None:
        command = self._new_command(captured)
        heredocs: list[tuple[Command, str, bool, bool]] = []
        depth = 0
        in_pipeline = False  # it stays set, since a group or loop that follows shares the pipe
        while self._position < len(self._text):
            if self._take(r"[ \t]+|\\\n"):
                continue
            if self._take(r"<<<|[<>]\(|\(\(|\[\["):
                self._script.understood = False
            elif comment := self._take(r"#.*"):
                self._note(comment, "comment")
            elif operator := self._take(r"\d*<<-?[ \t]*"):
                start = self._position
                delimiter = self._word()
                heredocs.append((command, delimiter, "-" in operator, self._since(start) != delimiter))
                self._script.understood &= not MARK.search(delimiter) and "$" not in delimiter
            elif operator := self._take(r"\d*[<>][>&|]?[ \t]*"):
                command.files.append(self._word())
                to_file = re.fullmatch(r"1?>[>|]?\s*", operator) and not command.files[-1].startswith("/dev/")
                command.writes_file |= bool(to_file)
            elif operator := self._take(r"\|\||&&|[|;&()\n]"):
                depth += (operator == "(") - (operator == ")")
                if until_parenthesis and depth < 0:
                    self._script.understood &= not heredocs
                    return
                while operator == "\n" and heredocs:
                    self._heredoc(*heredocs.pop(0))
                in_pipeline |= operator == "|"
                command = self._new_command(captured)
                command.reads_pipe = in_pipeline
            else:
                self._add_word(command)
                # A pattern's unmatched parenthesis would seem to end the substitution.
                self._script.understood &= not (until_parenthesis and command.words == ["case"])
        self._script.understood &= not until_parenthesis

    def _new_command(self, captured: bool) -> Command:
        self._script.commands.append(Command(captured))
        return self._script.commands[-1]

    def _add_word(self, command: Command) -> None:
        start = self._position
        word = self._word()
        if not command.words and ASSIGNMENT.match(self._since(start)):
            command.assignments.append(word)
        elif command.words or self._since(start) not in _KEYWORDS:
            command.words.append(word)

    def _word(self) -> str:
        word = ""
        while True:
            if quoted := self._take(r"'[^']*'"):
                word += self._note(quoted[1:-1], "single")
            elif self._take('"'):
                word += self._expanded("double")
            elif escaped := self._take(r"\\[\s\S]?|\$?'"):  # a lone quote is unclosed, and $'' is Bash's
                self._script.understood &= escaped[0] == "\\" and not MARK.search(escaped)
                word += escaped[1:].strip("\n")
            elif piece := self._expansion() or self._note(self._take(r"[^ \t\n|&;<>()]"), "bare"):
                word += piece
            else:
                return word

    def _expanded(self, quoting: Quoting) -> str:
        """The rest of a double-quoted string, or all of an unquoted here-document."""
        escape = r'\\[$`"\\\n]' if quoting == "double" else r"\\[$`\\\n]"
        text = ""
        while not (quoting == "double" and self._take('"')):
            if escaped := self._take(escape):
                text += escaped[1].strip("\n")
            elif piece := self._expansion() or self._note(self._take(rf"\\{MARK.pattern}|[\s\S]"), quoting):
                self._script.understood &= len(piece) == 1 or piece[0] == "$"
                text += piece
            else:
                self._script.understood &= quoting == "heredoc"
                break
        return text

    def _expansion(self) -> str:
        start = self._position
        if self._take(r"\$\(\("):
            depth = 2
            while depth and (character := self._take(r"[\s\S]")):
                depth += (character == "(") - (character == ")")
            self._note(self._since(start), "double")
        elif self._take(r"\$\("):
            self.parse(captured=True, until_parenthesis=True)
            return "$"
        elif backticks := self._take(r"`(?:\\[\s\S]|[^`\\])*`?"):
            _Parser(self._script, backticks[1:-1]).parse(captured=True)
            self._script.understood &= not MARK.search(backticks)
            return "$"
        elif not self._note(self._take(r"\$\{[^}]*\}|\$\w*"), "double"):
            return ""
        self._script.understood &= not re.search(rf"['\"`\\]|.\$[({{]|{MARK.pattern}", self._since(start))
        return "$"

    def _heredoc(self, command: Command, delimiter: str, strips_tabs: bool, quoted: bool) -> None:
        body = ""
        while line := self._take(r".*\n|.+"):
            line = line.lstrip("\t") if strips_tabs else line
            if line.removesuffix("\n") == delimiter:
                break
            body += line
        if quoted:
            self._note(body, "quoted heredoc")
        else:
            self._script.understood &= "\\\n" not in body  # a joined line could hide the delimiter
            body = _Parser(self._script, body)._expanded("heredoc")
        command.heredocs.append(Heredoc(delimiter, body))

    def _take(self, pattern: str) -> str:
        """Move past the pattern, if it comes next, and give what it matched."""
        match = re.compile(pattern).match(self._text, self._position)
        self._position = match.end() if match else self._position
        return match[0] if match else ""

    def _since(self, start: int) -> str:
        return self._text[start : self._position]

    def _note(self, text: str, quoting: Quoting) -> str:
        self._script.quoting.update(dict.fromkeys(MARK.findall(text), quoting))
        return text
