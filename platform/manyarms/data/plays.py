"""Reading a play as what each speaker says."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from manyarms.data.files import whole_file
from manyarms.errors import InputError
from manyarms.experiment.text import decode

_LONGEST_NAME = 60


@dataclass(frozen=True)
class Play:
    speeches: dict[str, str]
    """By speaker, in order of appearance: all their lines."""
    unattributed: int
    """The paragraphs that name no speaker, such as titles and stage directions."""


def read_play(path: Path) -> Play:
    """Empty lines separate speeches. A speech's first line is its speaker: `Name:`, or a name in capitals."""
    return _parse(whole_file(path), path)


@functools.lru_cache(maxsize=1)  # every trial of a grid reads the same play
def _parse(content: bytes, path: Path) -> Play:
    text = "\n".join(line.strip() for line in decode(content, path).splitlines())
    spoken: dict[str, list[str]] = {}
    unattributed = 0
    for paragraph in filter(None, re.split(r"\n{2,}", text.strip())):
        first, _, speech = paragraph.partition("\n")
        if len(first) <= _LONGEST_NAME and (first.endswith(":") or first.isupper()):
            spoken.setdefault(first.rstrip(":. "), []).append(f"{speech}\n" if speech else "")
        else:
            unattributed += 1
    if not any(map(any, spoken.values())):
        raise InputError(
            f"{path}: found no speech. Put an empty line between speeches, and start each with a line that "
            "holds only the speaker, such as `HAMLET:`."
        )
    return Play({speaker: "".join(parts) for speaker, parts in spoken.items()}, unattributed)
