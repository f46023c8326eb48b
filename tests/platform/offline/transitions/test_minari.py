"""Datasets that Minari itself writes, against what Minari itself reads."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from numpy.testing import assert_equal

from manyarms import read_transitions
from tests.platform.offline.transitions.support import refused
from tests.support import outside_data

VECTOR = spaces.Box(-1, 1, (3,))
PARTS = [
    ("lamps", spaces.MultiBinary(2)),
    (
        "heat",
        spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, (2, 2)), *[spaces.Discrete(2)] * 9]),
    ),
    ("dials", spaces.MultiDiscrete([2, 4])),
]
SPACES = {
    "vectors": (VECTOR, spaces.Discrete(3)),
    "states": (spaces.Discrete(5), spaces.Box(-2, 2, (1,))),
    "nested": (spaces.Dict(PARTS), spaces.Box(0, 1, (2, 2))),
    "images": (spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(2)),
}
each_format = pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])


def samples(space, count):
    if isinstance(space, spaces.Dict):
        return {key: samples(part, count) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(samples(part, count) for part in space)
    return [space.sample() for _ in range(count)]


def write(form, observations, actions, lengths=(3, 1, 4)):
    observations.seed(0)
    actions.seed(0)
    Path("set").mkdir()
    storage = MinariStorage.new(Path("set/data").absolute(), observations, actions, data_format=form)
    for number, length in enumerate(lengths):
        last = np.arange(length) == length - 1
        episode = EpisodeBuffer(
            observations=samples(observations, length + 1),
            actions=samples(actions, length),
            rewards=list(np.arange(length) + 10.0 * number),
            terminations=list(last & (number != 1)),
            truncations=list(last & (number == 1)),
        )
        storage.update_episodes([episode])
    return storage


def row_of(values, row):
    if isinstance(values, dict):
        return {key: row_of(part, row) for key, part in values.items()}
    return tuple(row_of(part, row) for part in values) if isinstance(values, tuple) else values[row]


def as_minari_reads(storage):
    steps = []
    for episode in storage.get_episodes(range(storage.total_episodes)):
        for row, action in enumerate(episode["actions"]):
            seen, following = (
                spaces.flatten(storage.observation_space, row_of(episode["observations"], at)).astype(
                    np.float32
                )
                for at in (row, row + 1)
            )
            reward, *flags = (episode[key][row] for key in ("rewards", "terminations", "truncations"))
            steps.append((seen, action.ravel() if action.ndim else action, reward, following, *flags))
    return [np.array(column) for column in zip(*steps, strict=True)]


@each_format
@pytest.mark.parametrize("kind", SPACES)
def test_it_is_read_as_minari_reads_it(form, kind):
    storage = write(form, *SPACES[kind])
    assert_equal(list(vars(read_transitions("set")).values()), as_minari_reads(storage))


def test_episodes_keep_their_order_and_none_may_be_missing():
    storage = write("parquet", *SPACES["vectors"], lengths=[1] * 12)
    assert read_transitions("set/data").rewards.tolist() == as_minari_reads(storage)[2].tolist()
    assert len(read_transitions("set/data/3/part-0.parquet")) == len(read_transitions("set/data/3")) == 1
    shutil.copytree("set", "more/first")
    shutil.copytree("set", "more/second")
    refused("more", "holds 2 Minari datasets")
    shutil.rmtree("set/data/3")
    refused("set", "it should hold 12 episodes, and has 11")


@each_format
@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Text(3), spaces.Discrete(2), "a Text space holds no numbers"),
        (VECTOR, spaces.MultiDiscrete([2, 2]), "must be one Discrete space, or Box"),
    ],
)
def test_spaces_that_make_no_log_are_named(form, observations, actions, message):
    write(form, observations, actions)
    refused("set", message)


@each_format
@pytest.mark.parametrize(("states", "message"), [(10**12, "it must be 1 to 1,000,000"), (1, "none of the")])
def test_metadata_that_does_not_fit_is_refused(form, states, message):
    write(form, *SPACES["states"])
    metadata = json.loads((path := Path("set/data/metadata.json")).read_text())
    space = json.dumps({"type": "Discrete", "n": states, "start": 0})
    path.write_text(json.dumps(metadata | {"observation_space": space}))
    refused("set", message)


def test_the_padding_row_of_a_stored_parquet_dataset_is_no_step():
    log = read_transitions(outside_data("transitions") / "minari/cartpole/parquet-v0")
    assert (len(log), log.rewards.min(), (log.terminals | log.timeouts).sum()) == (206, 1, 12)
