"""A federation from a play: each speaker is a client who predicts their own next character."""

import numpy as np

from manyarms.errors import SettingError
from manyarms.federated.data.federation import Federation, Shard, Split
from manyarms.federated.data.settings import FederationData
from manyarms.federated.data.speeches import read_play

_DEFAULT_WINDOW = 40
_DEFAULT_MIN_CHARACTERS = 2000


def from_play(data: FederationData, seed: int) -> Federation:
    """A row is a window of text, and its target the same window one character on.

    Windows do not overlap and are split by position, so no held-out character is ever a training target.
    """
    assert data.play is not None
    play = read_play(data.play)
    window = data.window or _DEFAULT_WINDOW
    min_characters = max(data.min_characters or _DEFAULT_MIN_CHARACTERS, window + 1)
    texts = {speaker: text for speaker, text in play.speeches.items() if len(text) >= min_characters}
    if not texts:
        longest = max(map(len, play.speeches.values()))
        raise SettingError(
            "data.min_characters",
            f"no speaker says {min_characters:,} characters; the most is {longest:,}. Lower it.",
        )
    points = np.flatnonzero(np.bincount(_code_points("".join(texts.values()))))
    alphabet = "".join(map(chr, points))
    code_of = np.zeros(points[-1] + 1, np.int64)
    code_of[points] = np.arange(len(points))
    inputs = []
    targets = []
    shards = []
    start = 0
    for text in texts.values():
        codes = code_of[_code_points(text)]
        rows = (len(text) - 1) // window
        inputs.append(codes[: rows * window].reshape(rows, window))
        targets.append(codes[1 : rows * window + 1].reshape(rows, window))
        shards.append(Shard.by_position(np.arange(start, start + rows), data))
        start += rows
    description = (
        f"{data.play.name}: {len(texts):,} speakers with {min_characters:,} characters or more (of "
        f"{len(play.speeches):,}), {start:,} windows of {window:,}, {len(alphabet):,} different characters"
    ) + (f"; {play.unattributed:,} paragraph(s) without a speaker left out" if play.unattributed else "")
    x = np.concatenate(inputs)
    y = np.concatenate(targets)
    split = Split.of(shards, data, seed)
    return Federation({"0": x}, y, len(alphabet), split, list(texts), {"alphabet": alphabet}, description)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)
