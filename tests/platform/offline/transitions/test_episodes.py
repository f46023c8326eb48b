import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal

from manyarms import InputError, read_transitions
from tests.platform.offline.transitions.support import EPISODES, endings, make_log, refused, without


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(8)}, "row 8: rewards has 8 rows, but observations has 9"),
        ({"rewards": np.r_[np.ones(8), 1e39]}, "row 8: rewards is 1e+39"),
        ({"rewards": np.ones((9, 2))}, "rewards has the shape (2,)"),
        ({"rewards": 1.0}, "rewards is one value"),
        ({"rewards": [1] * 8 + ["x"]}, "row 8: rewards is 'x'; it must be a number"),
        ({"observations": [[1, 2]] * 8 + [[1]]}, "row 8: observations is [1]; it must be of the shape (2,)"),
        ({"observations": np.ones((9, 0))}, "it must be 1 to 1,000,000"),
        (
            {"next_observations": np.ones((9, 3))},
            "next_observations has the shape (3,), but the observations",
        ),
        ({"actions": np.ones((9, 6))}, "A discrete action is one number"),
        ({"actions": np.full(9, 2**63, np.uint64)}, "Actions are numbered within 0 to 99,999"),
        ({"terminals": np.arange(9)}, "row 2: terminals is 2"),
        ({"episode": [1] * 8 + [None]}, "row 8: episode is None"),
        ({"episode": np.ones(9), "t": np.arange(9) / 2}, "row 1: t is 0.5"),
        ({"actions": None}, "it has no actions, only observations, rewards"),
        ({"terminals": None, "timeouts": None}, "nothing says where its episodes end"),
    ],
)
def test_faulty_arrays_are_named(changes, message):
    refused({name: array for name, array in (make_log() | changes).items() if array is not None}, message)


def test_how_episodes_end():
    log = make_log([(4, False), (2, True), (4, False), (3, False)])
    log["timeouts"][-1] = False  # the log simply stops
    expected = ([5], [3, 9, 12])
    dones = log["terminals"] | log["timeouts"]
    assert endings(log) == expected
    assert endings(log | {"timeouts": dones}) == expected  # with both flags, termination wins
    assert endings(without(log, "terminals") | {"dones": dones}) == expected
    assert endings(without(log, "timeouts") | {"dones": dones}) == expected
    assert endings(without(log, "timeouts")) == expected  # the observations jump
    assert endings(without(log, "timeouts", "next_observations"), max_episode_steps=4) == expected
    only_dones = without(log, "terminals", "timeouts") | {"dones": dones}
    assert endings(only_dones, max_episode_steps=4) == expected
    assert endings(only_dones, max_episode_steps=5) == ([3, 5, 9], [12])
    refused(only_dones, "ends in transition 3 has 4 steps, over the limit of 3", max_episode_steps=3)


def test_without_next_observations_no_step_is_lost_or_joined_to_another_episode():
    log = make_log()
    read = read_transitions(without(log, "next_observations"))
    last = log["terminals"] | log["timeouts"]
    assert_equal(
        read.next_observations, np.where(last[:, None], log["observations"], log["next_observations"])
    )
    assert_equal(without(vars(read), "next_observations"), without(log, "next_observations"))


@settings(max_examples=15)
@given(EPISODES, st.randoms(use_true_random=False))
def test_shuffled_rows_are_put_back_by_episode_and_step(episodes, random):
    log = make_log(episodes)
    steps = [(f"e{number}", step) for number, (length, _) in enumerate(episodes) for step in range(length)]
    firsts = [row for row, (_, step) in enumerate(steps) if step == episodes[int(steps[row][0][1:])][0] - 1]
    others = sorted(set(range(len(steps))) - set(firsts))
    order = firsts + random.sample(others, len(others))
    tagged = without(log, "timeouts") | dict(
        zip(["eps_id", "t"], map(np.array, zip(*steps, strict=True)), strict=True)
    )
    assert_equal(vars(read_transitions({name: array[order] for name, array in tagged.items()})), log)


def test_an_episode_that_lacks_its_start_still_times_out_at_the_limit():
    log = without(make_log([(2, False), (3, True), (4, False)]), "terminals", "timeouts")
    episode = np.repeat([0, 1, 2], [2, 3, 4])
    step = np.array([3, 4, 1, 2, 3, 1, 2, 3, 4])
    log |= {"episode": episode, "step": step, "dones": np.isin(np.arange(9), [1, 4, 8])}
    assert endings(log, max_episode_steps=4) == ([4], [1, 8])


def test_dones_that_leave_out_the_time_outs_do_not_join_episodes():
    log = make_log([(3, False), (1, True), (3, False), (2, True)])
    only_dones = without(log, "terminals", "timeouts") | {"dones": log["terminals"]}
    assert endings(only_dones, max_episode_steps=4) == ([3, 8], [2, 6])


def test_a_step_is_never_joined_to_one_that_did_not_follow_it():
    log = without(make_log([(6, True)]), "next_observations") | {"episode": np.zeros(6)}
    assert endings(log | {"t": [0, 1, 2, 7, 8, 9]}) == ([5], [2])
    assert endings(log | {"t": [0, 10, 11, 25, 31, 40]}) == ([5], [])  # these are times
    refused(log | {"t": [0, 1, 2, 2, 3, 4]}, "has some step twice, and goes from step 2 to 2")


def test_rows_out_of_order_are_pointed_out():
    log = make_log([(9, True), (9, False)])
    with pytest.warns(UserWarning, match="shuffled or interleaved"):
        read_transitions({name: array[::-1] for name, array in log.items()})
    log = without(log, "next_observations") | {"episode": np.arange(18) // 9}
    with pytest.raises(InputError, match="go on after the row that ends them"):
        read_transitions({name: array[::-1] for name, array in log.items()})


def test_two_arrays_that_could_play_one_role_are_pointed_out():
    log = make_log() | {"Rewards": np.zeros(9)}
    refused(log, "both rewards and Rewards could be the rewards")
    assert_equal(read_transitions(log, columns={"rewards": "rewards"}).rewards, log["rewards"])
    refused(log, "must be different columns", columns={"actions": "actions", "rewards": "actions"})
    refused(log, "observations is 3; give a name", columns={"observations": 3})


def test_a_single_row_is_asked_for_as_a_slice():
    with pytest.raises(TypeError, match=r"such as \[2:3\]"):
        read_transitions(make_log())[2]


@pytest.mark.parametrize("flags", [{}, {"dones": np.ones(9)}])
def test_a_step_limit_of_one_makes_every_row_a_decision_of_its_own(flags):
    log = without(make_log(), "terminals", "timeouts") | flags
    assert endings(log, max_episode_steps=1) == (list(range(9)), [])
