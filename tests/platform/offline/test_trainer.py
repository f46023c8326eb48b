import json
import math
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import manyarms
from manyarms import DiscreteBandit, DiscreteCQL, InputError, ParametricBandit
from manyarms.core.state_file import read_state, write_state
from manyarms.distributed.actors import ActorPool
from tests.offline import CELLS, Corridor, corridor_log
from tests.support import Crash, contents

LOG = corridor_log()
SHARED = Corridor()
pytestmark = pytest.mark.filterwarnings("ignore:The log never shows")
train = partial(manyarms.offline_trainer, updates_per_epoch=2, batch_size=8, progress=False)


class Menu(Corridor):
    """One step, which pays what the menu lists for the action."""

    def __init__(self, menu, noise=0.0):
        self.menu = menu
        self.noise = noise
        self.action_space = gymnasium.spaces.Discrete(len(menu))

    def step(self, action):
        return CELLS[0], self.menu[action] + self.noise * self.np_random.normal(), True, False, {}


class Counter:
    """After epoch n it plays action n. Its loss is its number of updates."""

    def __init__(self, nan_at=None):
        self.updates = 0
        self.nan_at = nan_at

    def update(self, batch):
        self.updates += 1
        return math.nan if self.updates == self.nan_at else self.updates

    def act(self, observations):
        return np.full(len(observations), self.updates // 2)


class StoredCounter(Counter):
    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


class Dropper(torch.nn.Module):
    """A module that holds its optimiser, draws random numbers and gives tensors."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 2))
        self.adam = torch.optim.Adam(self.parameters(), 0.05)

    def update(self, batch):
        logits = self.net(torch.from_numpy(batch.observations))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch.actions))
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        return {"entropy": loss}

    def act(self, observations):
        assert not self.training
        return self.net(torch.from_numpy(observations)).argmax(dim=1)


def on_disk(folder):
    return manyarms.load(Path(folder, "policy.safetensors"))


def test_hooks_come_in_order_and_the_best_epoch_is_kept():
    calls = []
    summary = train(
        learner := StoredCounter(),
        LOG,
        Menu([1, 0, 3, 3, 2]),
        epochs=4,
        test_fn=lambda *when: calls.append(when),
        save_fn=lambda policy: calls.append(f"save {policy.updates}"),
        stop_fn=calls.append,
    )
    assert calls == [(0, 0), "save 0", 1, (1, 2), 1, (2, 4), "save 4", 3, (3, 6), 3, (4, 8), 3]
    assert [evaluation.reward for evaluation in summary.evaluations] == [1, 0, 3, 3, 2]
    assert (summary.best_reward, summary.best_epoch, summary.ended_by) == (3, 2, "epochs")
    assert (summary.policy.updates, on_disk(summary.folder), learner.updates) == (4, {"updates": 4}, 8)
    assert summary.updates_per_second == 8 / summary.train_seconds
    assert summary.evaluation_seconds > 0


def test_the_first_policy_is_on_disk_before_any_update_even_if_nothing_beats_it():
    seen = []
    learner = StoredCounter()
    train(learner, LOG, Menu([5, 1]), epochs=1, out="out", stop_fn=lambda _: seen.append(on_disk("out")))
    assert seen == [{"updates": 0}] * 2


@pytest.mark.parametrize(("goal", "updates"), [(1, 0), (2, 2)])
def test_stop_fn_ends_the_training(goal, updates):
    summary = train(StoredCounter(), LOG, Menu([1, 2, 3]), epochs=2, stop_fn=lambda best: best >= goal)
    assert (summary.updates, summary.ended_by, summary.confirmed_reward) == (updates, "stop_fn", goal)


def test_a_nan_score_never_blocks_or_displaces_a_best():
    with pytest.warns(UserWarning, match="ranks last"):
        summary = train(StoredCounter(), LOG, Menu([math.nan, -4, math.nan, math.inf]), epochs=3)
    assert (summary.best_reward, summary.best_epoch, on_disk(summary.folder)) == (-4, 1, {"updates": 2})


def test_a_nan_loss_stops_at_once_with_the_best_kept():
    with pytest.warns(UserWarning, match="At update 4, loss is nan"):
        summary = train(learner := StoredCounter(nan_at=4), LOG, Menu([1, 2, 3, 4]), epochs=3)
    assert (summary.ended_by, learner.updates, summary.losses) == ("nan_loss", 4, {"loss": 2})
    assert (summary.confirmed_reward, on_disk(summary.folder)) == (2, {"updates": 2})


@pytest.mark.parametrize("own", [False, True])
def test_weights_that_an_epoch_s_last_update_ruins_are_never_evaluated_or_kept(own):
    learner = Dropper() if own else DiscreteCQL(2, 4, lr=1e38, seed=0)
    if own:
        learner.net[1].bias.register_hook(lambda gradient: gradient * math.nan)
    with pytest.warns(UserWarning, match="At update 1, the learner's values became NaN"):
        summary = train(learner, LOG, Menu([1, 0]), updates_per_epoch=1)
    assert (summary.ended_by, len(summary.evaluations)) == ("nan_loss", 1)


def test_the_winner_is_measured_again_on_episodes_that_chose_nothing():
    class Lottery(Menu):
        def step(self, action):  # each action has its own luck, and all are worth 0
            return CELLS[0], self.np_random.normal(size=len(self.menu))[action], True, False, {}

    summary = train(StoredCounter(), LOG, Lottery([0] * 31), epochs=30, episodes=2, confirm_episodes=300)
    assert summary.best_reward > 0.8
    assert (summary.confirmed_reward, summary.confirmed_reward_std) == pytest.approx((0, 1), abs=0.2)


def test_reward_metric_reduces_the_agents():
    env = Menu(np.array([[1.0, 9.0], [3.0, 4.0]]))
    summary = train(StoredCounter(), LOG, env, epochs=1, reward_metric=lambda returns: returns.min(axis=1))
    assert (summary.best_reward, summary.best_epoch) == (3, 1)
    with pytest.raises(ValueError, match="reward_metric: the env rewards 2 agents"):
        train(StoredCounter(), LOG, env)
    with pytest.raises(ValueError, match=r"reward_metric: it gave the shape \(\)"):
        train(StoredCounter(), LOG, env, reward_metric=np.mean)


def test_moving_averages_reach_tensorboard_and_the_progress_line(capsys):
    summary = train(
        StoredCounter(), LOG, Menu([0] * 126), epochs=1, updates_per_epoch=250, log_every=120, progress=True
    )
    events = EventAccumulator(str(summary.folder)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("losses/loss")] == [
        (120, 70.5),
        (240, 190.5),
        (250, 200.5),
    ]
    assert [event.step for event in events.Scalars("reward")] == [0, 250]
    assert "250/250 updates (100%) loss 200, best 0 (epoch 0)" in capsys.readouterr().err


def test_update_and_act_are_enough():
    with pytest.warns(UserWarning, match="in memory only"):
        summary = train(Counter(), LOG, lambda: Menu([0, 2, 1]), epochs=2)
    assert summary.policy.act(CELLS).tolist() == [1] * 4


def test_with_no_env_held_out_episodes_choose_and_are_never_trained_on():
    class Watcher(StoredCounter):
        def update(self, batch):
            drawn.update(batch.observations[:, -1].tolist())
            return super().update(batch)

    drawn = set()
    log = vars(corridor_log(1000, onward=0.8))
    episode = np.cumsum(log["terminals"]) - log["terminals"]
    tagged = {name: np.column_stack([log[name], episode]) for name in ("observations", "next_observations")}
    summary = train(Watcher(), log | tagged, epochs=1, batch_size=2000, gamma=0.9, holdout=0.6)
    assert (summary.evaluated_by, summary.best_epoch, len(drawn)) == ("simulator", 1, 400)
    assert (summary.best_reward, summary.confirmed_reward) == pytest.approx((0.9**3, 0.9**3), abs=0.03)


def test_a_module_resumes_exactly_and_its_file_loads_into_a_new_one():
    def crash(epoch, _update):
        if epoch == 2:
            raise Crash

    options = {
        "epochs": 3,
        "updates_per_epoch": 5,
        "log_every": 2,
        "env": Corridor(noise=0.1),
        "resume": True,
    }
    whole = train(Dropper(), LOG, out="whole", **options)
    with pytest.raises(Crash):
        train(Dropper(), LOG, out="parts", test_fn=crash, **options)
    epochs = []
    parts = train(Dropper(), LOG, out="parts", test_fn=lambda epoch, _: epochs.append(epoch), **options)
    assert (epochs, parts.evaluations, parts.losses) == ([2, 3], whole.evaluations, whole.losses)
    assert Path("parts/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()
    (fresh := Dropper()).load_state_dict(on_disk("parts"))
    assert torch.equal(fresh.net[1].weight, whole.policy.net[1].weight)

    before = contents("parts")
    with pytest.raises(InputError, match="batch_size is 9, but the run began with 8"):
        train(Dropper(), LOG, out="parts", batch_size=9, **options)
    with pytest.raises(InputError, match="already holds something"):
        train(Dropper(), LOG, out="parts")
    assert contents("parts") == before


def test_a_checkpoint_in_the_older_layout_is_resumed():
    def crash(epoch, _update):
        if epoch == 2:
            raise Crash

    log = vars(LOG) | {"actions": LOG.actions * 3}
    options = {"epochs": 3, "resume": True, "gamma": 0.9}
    whole = train(StoredCounter(), log, out="whole", **options)
    with pytest.raises(Crash):
        train(StoredCounter(), log, out="out", test_fn=crash, **options)
    saved = read_state(path := Path("out/checkpoint/state.safetensors"))[1]
    state = saved["state"]
    state["evaluations"][state["best_epoch"]]["reward"] = 99  # an estimate that ignored coverage
    older = {"defining": saved["settings"], "state": state, "mark": saved["metrics"]}
    with mock.patch("manyarms.core.state_file.FORMAT", 1):
        write_state(path, "offline_trainer checkpoint", older)
    resumed = train(StoredCounter(), log, out="out", **options)
    assert (resumed.evaluations, resumed.best_epoch, resumed.verdict) == (whole.evaluations, 3, "better")


def test_a_folder_that_cannot_be_made_is_named():
    Path("file").touch()
    with pytest.raises(OSError, match="file/out: cannot be written"):
        train(Dropper(), LOG, out="file/out")


def test_after_a_resume_the_file_is_the_winner_though_the_env_has_changed_its_mind():
    def crash(best):
        if best == 2:
            raise Crash

    with pytest.raises(Crash):
        train(StoredCounter(), LOG, Menu([1, 2]), epochs=1, out="out", stop_fn=crash)
    summary = train(StoredCounter(), LOG, Menu([1, 0]), epochs=1, out="out", resume=True)
    assert (summary.best_epoch, on_disk("out")) == (0, {"updates": 0})


def test_a_policy_that_draws_its_actions_is_seeded_with_no_env_too():
    class Dice(StoredCounter):
        def act(self, observations):
            return torch.randint(2, (len(observations),))

    first, second = (train(Dice(), LOG, epochs=1, gamma=0.5) for _ in range(2))
    assert (first.evaluations, first.confirmed_reward) == (second.evaluations, second.confirmed_reward)


def test_actions_counted_from_one_are_pointed_out():
    with pytest.warns(UserWarning, match="never shows 1 of the 3 actions, such as 0"):
        train(StoredCounter(), vars(LOG) | {"actions": LOG.actions + 1}, Menu([0, 0, 0]), epochs=1)


@pytest.mark.parametrize("parametric", [False, True])
def test_a_bandit_ends_at_the_ridge_solution_however_many_passes_it_gets(parametric):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 4)).astype(np.float32)
    actions = rng.integers(2, size=100)
    rewards = np.where(actions, x[:, 2], x[:, 0])
    bandit = ParametricBandit(2, ridge=30) if parametric else DiscreteBandit(["a", "b"], 4, ridge=30)
    log = {"obs": x, "action": actions, "reward": rewards}
    summary = train(bandit, log, Menu([0, 1]), epochs=2, updates_per_epoch=20, batch_size=7)

    def ridge(rows, y):
        return np.linalg.solve(rows.T @ rows + 30 * np.eye(rows.shape[1]), rows.T @ y)

    if parametric:
        expected = ridge(x.reshape(100, 2, 2)[np.arange(100), actions], rewards)
        scores = x.reshape(100, 2, 2) @ expected
    else:
        expected = np.array([ridge(x[actions == arm], rewards[actions == arm]) for arm in (0, 1)])
        scores = x @ expected.T
    assert bandit.regression.theta.numpy() == pytest.approx(expected, abs=1e-5)
    judged = train(type(bandit).from_state(bandit.get_state()), log, stop_fn=lambda _: True, batch_size=99)
    assert on_disk(judged.folder).act(x).tolist() == scores.argmax(axis=1).tolist()
    first = json.loads((summary.folder / "metrics.jsonl").read_text().splitlines()[1])
    assert first["losses"]["loss"] < np.mean(rewards**2)


def test_sharing_episodes_among_workers_changes_nothing():
    options = {"env": Menu([0, 1], noise=1), "epochs": 1, "episodes": 7, "confirm_episodes": 2}
    alone = train(StoredCounter(), LOG, **options)
    with mock.patch.object(ActorPool, "of_workers", lambda build, _, name: ActorPool(build, 3, None, name)):
        shared = train(StoredCounter(), LOG, **options)
    assert (shared.evaluations, shared.confirmed_reward) == (alone.evaluations, alone.confirmed_reward)


def test_numpy_numbers_are_taken_for_keywords():
    summary = train(StoredCounter(), LOG, Menu([0, 1]), epochs=np.int64(1), seed=np.int64(2**62 + 1))
    assert summary.updates == 2
    assert read_state(summary.folder / "checkpoint/state.safetensors")[1]["settings"]["seed"] == 2**62 + 1


def locked():
    learner = StoredCounter()
    learner.lock = threading.Lock()
    return learner


def silent():
    return type("Silent", (StoredCounter,), {"update": lambda *_: None})()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (object, {}, r"the method update\(batch\)"),
        (lambda: DiscreteCQL, {}, "must be an object"),
        (silent, {}, "update gave None"),
        (locked, {}, "cannot be copied"),
        (Counter, {"resume": True, "out": "out"}, "resume needs a learner with state_dict"),
        (StoredCounter, {"resume": True}, "resume needs out"),
        (StoredCounter, {"epochs": 0}, "epochs is 0"),
        (StoredCounter, {"batch_size": 10**12}, "the most is"),
        (StoredCounter, {"episodes": 10**12}, "episodes is 10+; it must be less than or equal to 1000000"),
        (StoredCounter, {"holdout": 1}, "holdout is 1"),
        (StoredCounter, {"stop_fn": 475}, "stop_fn is 475; it must be a function"),
        (StoredCounter, {"env": lambda: SHARED}, "the same object every time"),
        (StoredCounter, {"out": __file__}, "is a file"),
        (StoredCounter, {"env": 3}, "env is 3"),
        (StoredCounter, {"env": "Pendulum-v1"}, r"Pendulum-v1's observations have \(3,\)"),
        (StoredCounter, {"env": Menu([0])}, "row 1: actions is 1. Menu has the actions 0 to 0"),
        (
            StoredCounter,
            {"env": "MountainCar-v0"},
            r"row 0: observations has the shape \(4,\), but MountainCar",
        ),
        (lambda: DiscreteCQL(2, 5), {}, r"the learner's observations have \(5,\)"),
        (
            lambda: DiscreteCQL(3, 4),
            {"env": Corridor()},
            "4 features and 3 actions, but Corridor has 4 features and 2",
        ),
        (lambda: DiscreteBandit(2, 4), {}, "one-step logs"),
    ],
)
def test_mistakes_are_named(make, options, message):
    with pytest.raises(ValueError, match=message):
        train(make(), LOG, **options)
