"""Logs as people's programs write them give the same steps, and the same actions back."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import manyarms


@pytest.mark.parametrize(
    ("actions", "declared"),
    [
        ([0, 5, 10], True),
        ([10, "none", 2.5], True),
        ([-1, 0, 1], False),
        ([0.1, 0.5, 2.0], False),
        ([100_000_001, 100_000_002, 7], False),
        (["-1", "1", "007"], False),
    ],
)
def test_a_policy_gives_actions_as_the_log_had_them(run, actions, declared):
    rng = np.random.default_rng(0)
    state, taken = rng.integers(3, size=(2, 300))
    column = np.array(actions, np.float32 if actions[0] == 0.1 else None)[taken]
    np.savez(
        "log.npz", obs=np.eye(3)[state], action=column, reward=5 * (state == taken), terminal=np.ones(300)
    )
    data = {"transitions": "log.npz"} | ({"actions": actions} if declared else {})
    run({"job": "offline", "data": data, "epochs": 1, "updates_per_epoch": 60})
    policy = manyarms.load("run-0/policy.safetensors")
    assert policy.act(np.eye(3)).tolist() == actions
    assert [(type(action), action) for action in map(policy.act, np.eye(3))] == [
        (type(a), a) for a in actions
    ]


@pytest.mark.parametrize(
    "cell",
    ["[np.float64({}), np.float32({})]", "({}, {})", "array([{}, {}], dtype=float32)", "tensor([[{}, {}]])"],
)
def test_cells_as_python_prints_them(cell):
    seen = [[0.5, -1e-05], [2.0, 0.25]]
    steps = {"action": "np.int64(1)", "reward": "np.float64(0.5)", "terminal": ["np.False_", "np.True_"]}
    pd.DataFrame({"obs": [cell.format(*row) for row in seen], **steps}).to_csv("log.csv", index=False)
    log = manyarms.read_transitions("log.csv")
    assert log.observations == pytest.approx(np.array(seen))
    assert (log.actions.tolist(), log.rewards.tolist(), log.terminals.tolist()) == (
        [1, 1],
        [0.5, 0.5],
        [False, True],
    )


def test_a_file_from_savetxt_keeps_its_first_column():
    np.savetxt(
        "log.csv",
        [[3, 4, 1, 0.5, 0], [5, 6, 0, 1, 1]],
        delimiter=",",
        header="obs_0,obs_1,action,reward,done",
    )
    log = manyarms.read_transitions("log.csv")
    assert (log.observations.tolist(), log.terminals.tolist()) == ([[3, 4], [5, 6]], [False, True])


@pytest.mark.parametrize("restarts", [True, False])
@pytest.mark.parametrize("next_observations", [True, False])
def test_an_episode_ends_with_its_file_unless_the_next_file_continues_it(restarts, next_observations):
    Path("log").mkdir()
    for file in range(4):
        time = (np.arange(23) + (0 if restarts else 23 * file)) % 10
        more = {"next_obs": time + 1, "timeout": time < 0} if next_observations else {}
        np.savez(f"log/{file}.npz", obs=time, action=time % 2, reward=time, terminal=time == 9, **more)
    cuts = np.flatnonzero(manyarms.read_transitions("log").timeouts).tolist()
    assert cuts == ([22, 45, 68, 91] if restarts else [91])
