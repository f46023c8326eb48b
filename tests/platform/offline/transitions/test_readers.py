import gzip
import io
import json
import os
import pickle
import tracemalloc
import zipfile
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal

from manyarms import InputError, read_transitions
from manyarms.offline.transitions import checking, tabular
from manyarms.tables import files
from tests.platform.offline.transitions.support import EPISODES, endings, make_log, refused, without
from tests.support import outside_data

RLLIB = {
    "observations": "obs",
    "next_observations": "new_obs",
    "terminals": "terminateds",
    "timeouts": "truncateds",
}


def as_lists(log):
    return {RLLIB.get(name, name): array.tolist() for name, array in log.items()}


def as_frame(log):
    columns = {}
    for name, array in log.items():
        wide = (
            {f"{RLLIB.get(name, name)}_{i}": column for i, column in enumerate(array.T)}
            if array.ndim == 2
            else {}
        )
        columns |= wide or {name: array}
    return pd.DataFrame(columns)


def write_npz(path, log, convert=np.asarray):
    with path.open("wb") as file:
        np.savez_compressed(file, **{name: convert(array) for name, array in log.items()})


def write_hdf5(path, log):
    with h5py.File(path, "w") as file:
        file.update(log)


def write_minari(path, log):
    starts = np.flatnonzero(log["terminals"] | log["timeouts"])[:-1] + 1
    with h5py.File(path, "w") as file:
        for number, rows in enumerate(
            np.split(np.arange(len(log["actions"])), starts), 8
        ):  # 10 sorts before 8
            file.create_group(f"episode_{number}").update(
                observations=np.vstack([log["observations"][rows], log["next_observations"][rows[-1]]]),
                actions=log["actions"][rows],
                rewards=log["rewards"][rows],
                terminations=log["terminals"][rows],
                truncations=log["timeouts"][rows],
            )


def batches_of(log):
    return [as_lists({k: v[at : at + 4] for k, v in log.items()}) for at in range(0, len(log["actions"]), 4)]


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


WRITERS = {
    "npz": write_npz,
    "npz of doubles, by column": lambda path, log: write_npz(
        path, log, lambda a: np.asfortranarray(a, float)
    ),
    "hdf5": write_hdf5,
    "minari": write_minari,
    "json batches": lambda path, log: write_lines(path, batches_of(log)),
    "json policies": lambda path, log: write_lines(
        path, ({"policy_batches": {"p": b}} for b in batches_of(log))
    ),
    "json steps": lambda path, log: write_lines(path, pa.table(as_lists(log)).to_pylist()),
    "parquet lists": lambda path, log: pq.write_table(pa.table(as_lists(log)), path),
    "parquet batches": lambda path, log: pq.write_table(pa.Table.from_pylist(batches_of(log)), path),
    "parquet columns": lambda path, log: as_frame(log).iloc[:, ::-1].to_parquet(path),
    "csv": lambda path, log: as_frame(log).iloc[:, ::-1].to_csv(path, sep=";", decimal=","),
    "csv lists": lambda path, log: pd.DataFrame(as_lists(log)).to_csv(path),
}
each_format = pytest.mark.parametrize("form", WRITERS)


def written(form, log):
    WRITERS[form](path := Path("log"), log)
    return path


@each_format
@settings(max_examples=4)
@given(episodes=EPISODES, features=st.sampled_from([1, 3, 11]))
def test_every_format_reads_back_wherever_its_blocks_are_cut(form, episodes, features):
    log = make_log(episodes, features if form[:3] != "csv" else min(features, 3))
    with (
        mock.patch.object(checking, "_BLOCK_BYTES", 50),
        mock.patch.object(files, "_CHUNK", 900),
        mock.patch.object(files, "_VALUES_PER_BATCH", 30),
        mock.patch.object(tabular, "_CHUNK_LINES", 3),
    ):
        read = vars(read_transitions(written(form, log)))
    assert_equal(read, log)
    assert [array.dtype for array in read.values()] == [array.dtype for array in log.values()]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", ["npz", "json batches", "json steps", "parquet lists", "csv lists"])
def test_damage_is_read_or_refused(form):
    content = written(form, make_log()).read_bytes()
    Path("log").write_bytes(content)
    assert_equal(vars(read_transitions("log")), make_log())
    accepted = 0
    rng = np.random.default_rng(0)
    for _ in range(15):
        at = rng.integers(len(content))
        length = rng.integers(4)
        patch = bytes(rng.choice(list(b'\0\xff[]{},"-e9.\n'), length).tolist())
        Path("log").write_bytes(content[:at] + patch + content[at + length :] if length else content[:at])
        with suppress(InputError):
            log = read_transitions("log")
            assert np.isfinite(log.observations).all()
            assert {len(array) for array in vars(log).values()} == {len(log)}
            accepted += 1
    assert accepted < 15


@pytest.mark.parametrize(
    ("form", "place"),
    [
        ("npz", "row 5: observations[1] is nan"),
        ("hdf5", "row 5: observations[1] is nan"),
        ("minari", "episode_10, row 0: observations[1] is nan"),
        ("json batches", "line 2, row 1: obs[1] is nan"),
        ("json steps", "line 6: obs[1] is nan"),
        ("parquet lists", "row 6: obs[1] is nan"),
        ("parquet batches", "row 2: obs[1] is nan"),
        ("parquet columns", "row 6: obs_1 is nan"),
        ("csv", "row 7: obs_1 is empty"),
        ("csv lists", "row 7: obs[1] is 'nan'"),
    ],
)
def test_a_nan_is_named_as_the_format_counts(form, place):
    log = make_log()
    log["observations"][5, 1] = np.nan
    refused(written(form, log), f"log, {place}")


def test_a_folder_is_read_in_order_though_its_files_reuse_episode_numbers():
    log = make_log([(3, False)])
    Path("logs/inner").mkdir(parents=True)
    records = batches_of(without(log, "timeouts") | {"eps_id": np.zeros(3, int), "t": np.arange(3)})
    write_lines(Path("logs/a.json"), records)
    Path("logs/inner/b.json.gz").write_bytes(gzip.compress(Path("logs/a.json").read_bytes()))
    Path("logs/LICENSE").write_text("no log")
    assert_equal(vars(read_transitions("logs")), {name: np.concatenate([a, a]) for name, a in log.items()})
    write_lines(Path("logs/c.json"), [without(records[0], "t")])
    assert len(read_transitions("logs")) == 9
    write_lines(Path("logs/c.json"), [without(records[0], "new_obs")])
    refused("logs", "c.json, line 1, row 0: new_obs is missing")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "obs,action,reward,done\n1,0,0,1\n1,1,0,1\n1,l,0,1\n",
            "row 4: action is l. Most actions are numbers",
        ),
        (
            "obs,action,reward,done\n1,up,0,1\n1,up,0,1\n1,3,0,1\n",
            "row 4: action is 3. Most actions are names",
        ),
        ("obs,action,reward,done\n1,up,0,1\n1,Up,0,1\n", "row 3: action is Up. Another is up"),
        ("obs,action,reward,done\n1,up,0,1\n1,,0,1\n", "row 3: action is blank. Every step needs"),
        (
            "obs,action,reward,done\n" + "1,0,0,1\n" * 200 + "1,1.5,0,1\n",
            "row 202: action is 1.5. A discrete",
        ),
        (
            "obs,action,reward,done\n1,0,0,1\n2,0,0,1\n3 kg,0,0,1\n",
            "row 4: obs is '3 kg'; it must be a plain",
        ),
        ("obs_0,obs_1,obs_id,action,reward,done\n1,2,3,0,0,1\n", "obs_id is named like the numbered"),
        ("obs,action,reward,done\n", "it holds no transitions"),
        ("obs,action,reward,done\n1,0,0,maybe\n", "row 2: done is 'maybe'"),
        ("obs,action,reward,done\n[1 2],0,0,0\n[1],0,0,1\n", "row 3: obs is '[1]'; it must have 2 values"),
        ('{"policy_batches": {"a": {}, "b": {}}}', "line 1: it has batches of 2 policies"),
        ('\n{"agent_index": [0, 1]}', "line 2: agent_index shows several agents"),
        ('[{"obs": 1}]', "on each line, not a JSON array"),
        ("[" * 10**5, "line 1: this is not JSON"),
    ],
    ids=lambda text: text[:30],
)
def test_faulty_text_is_named(content, message):
    Path("log").write_text(content)
    refused("log", message)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    log = make_log()
    trap = pickle.dumps(Trap())
    refused(written("npz", log | {"observations": np.array([Trap()] * 9)}), "numpy stores as a pickle")
    write_lines(Path("log"), [as_lists(log) | {"obs": b64encode(trap).decode()}])
    refused("log", "obs is compressed. RLlib's compressed columns are pickles")
    pq.write_table(pa.table(as_lists(log) | {"obs": [trap] * 9}), "log")
    refused("log", "RLlib's compressed columns are pickles")
    Path("log").write_bytes(trap)
    refused("log", "this is a pickle")
    assert not Path("unpickled").exists()
    assert len(read_transitions(written("npz", log | {"infos": np.array([Trap()])}))) == 9


def test_parquet_tensors_are_read_as_their_lists():
    log = make_log()
    tensors = {"obs": pa.FixedShapeTensorArray.from_numpy_ndarray(log["observations"])}
    pq.write_table(pa.table(as_lists(log) | tensors), "log")
    assert_equal(vars(read_transitions("log")), log)
    pq.write_table(pa.table(as_lists(log) | {"obs": [[1, 2]] * 8 + [[1]]}), "log")
    refused("log", "row 9: obs has 1 values, but row 1 has 2")


def test_a_small_file_that_declares_a_huge_shape_is_refused():
    with h5py.File("log", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (10**13,), "f4", chunks=(100,))
    refused("log", "GB of memory")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)})
    with zipfile.ZipFile("log", "w") as archive:
        for name in ("observations", "actions", "rewards"):
            archive.writestr(f"{name}.npy", header.getvalue())
    refused("log", "does not hold the shape")


def test_many_small_pieces_are_refused_before_they_fill_the_memory():
    path = written("json batches", make_log([(400, True)]))
    with (
        mock.patch.object(checking, "_BLOCK_BYTES", 16),
        mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=1000)),
    ):
        refused(path, "transitions need")


def test_hdf5_never_leads_to_another_file():
    write_hdf5(Path("other"), log := make_log())
    refused(written("hdf5", log | {"rewards": h5py.ExternalLink("other", "rewards")}), "rewards is a link")
    with h5py.File(written("hdf5", without(log, "rewards")), "a") as file:
        file.create_dataset("rewards", (9,), "u1", external="other")
    refused("log", "kept in other files")


@each_format
@pytest.mark.parametrize("width", [1, 3])
def test_every_format_holds_continuous_actions(form, width):
    log = make_log() | {"actions": np.random.default_rng(0).normal(size=(9, width)).astype(np.float32)}
    read = read_transitions(written(form, log))
    assert_equal(vars(read), log)
    assert (read.continuous, read.actions.dtype) == (True, np.float32)


@pytest.mark.parametrize(
    "form", [form for form in WRITERS if form not in ("minari", "npz of doubles, by column")]
)
def test_every_format_holds_names(form):
    log = make_log()
    names = np.array(["none", "discount", "call"], "S" if form == "hdf5" else "U")[log["actions"]]
    path = written(form, log | {"actions": names})
    read = read_transitions(path)
    assert (read.action_names, read.actions.tolist()) == (
        ("call", "discount", "none"),
        list(2 - log["actions"]),
    )
    assert read[1:3].action_names == read.action_names
    listed = read_transitions(path, actions=["none", "discount", "call", "visit"])
    assert listed.actions.tolist() == log["actions"].tolist()
    refused(path, "It is not among the actions. Did you mean calls?", actions=["none", "discount", "calls"])


def test_listed_names_may_look_like_numbers():
    Path("log").write_text("obs,action,reward,done\n1,20,0,1\n1,none,0,1\n1,10.0,0,1\n")
    assert read_transitions("log", actions=["none", 10, 20]).actions.tolist() == [2, 0, 1]


def test_a_log_that_changes_while_it_is_read_is_refused():
    path = written("npz", make_log())
    with mock.patch.object(checking, "require_memory", side_effect=lambda *_, **__: os.utime(path, (0, 0))):
        refused(path, "changed while it was read")


def test_a_line_past_the_limit_is_refused_with_the_limit():
    Path("log").write_text('{"obs": "' + "x" * 67 * 2**20 + '"}\n')
    refused("log", "64 MiB")


@pytest.mark.parametrize("form", ["npz", "hdf5"])
def test_reading_holds_little_beside_the_arrays(form):
    log = {
        name: np.zeros((50_000, *array.shape[1:]), array.dtype)
        for name, array in make_log(features=32).items()
    }
    path = written(form, log | {"observations": log["observations"].astype(float)})
    tracemalloc.start()
    read_transitions(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * sum(array.nbytes for array in log.values())


def test_episodes_that_are_in_order_are_not_sorted():
    rows = np.arange(200_000)
    log = {"obs": np.zeros((len(rows), 1), np.float32), "action": rows * 0, "reward": np.float32(rows)}
    log |= {"next_obs": log["obs"], "terminal": rows < 0, "episode": rows // 100, "step": rows % 100}
    tracemalloc.start()
    read_transitions(log)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * len(rows)


def test_the_logs_that_other_tools_wrote():
    folder = outside_data("transitions")
    mixed = read_transitions(folder / "cartpole_mixed.npz")
    assert_equal(vars(mixed), dict(np.load(folder / "cartpole_mixed.npz")))

    minari = read_transitions(folder / "minari/cartpole/mixed-v0")
    assert (len(minari), minari.terminals.sum() + minari.timeouts.sum()) == (1156, 10)
    steps = {row.tobytes(): index for index, row in enumerate(mixed.observations)}
    assert_equal(vars(minari), vars(mixed[np.array([steps[row.tobytes()] for row in minari.observations])]))

    large = folder / "rllib/cartpole_large.json"
    rllib = read_transitions(large, max_episode_steps=200)
    assert (len(rllib), rllib.terminals.sum(), rllib.timeouts.sum()) == (4137, 1, 20)
    for wrong_limit in (None, 500):
        assert_equal(vars(read_transitions(large, max_episode_steps=wrong_limit)), vars(rllib))
    assert endings(folder / "rllib/cartpole_small.json") == ([55, 81, 101], [])
