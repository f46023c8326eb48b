"""Small samples of everything that users store, as each release wrote them.

`python -m tests.promises.samples` writes those that the current formats lack, and never replaces one.
"""

import json
import math
import platform
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch

import manyarms
from manyarms.bandits.live.opening import FORMAT as STORE_FORMAT
from manyarms.core.files import to_json
from manyarms.core.migrations import FORMAT
from manyarms.knobs.system import ORIGINALS_FORMAT
from manyarms_models.offline import LearnerState
from tests.support import FEDEX, crash

STORED = Path(__file__).with_name("stored")
X = np.sin(np.arange(24.0)).reshape(8, 3)
SPACE = {"lr": [0.1, 1.0], "epochs": [1, 2, 3]}
VISITORS = [{"age": 20 + 5 * n, "device": ["phone", "desk"][n % 2]} for n in range(8)]
ITEMS = [{"id": f"i{n}", "price": 9.5 * n, "tags": ["red", f"t{n}"]} for n in range(3)]


def _discrete():
    bandit = manyarms.DiscreteBandit(
        ["a", "b"], VISITORS, kind="thompson", epsilon=0.1, forgetting=0.99, seed=0
    )
    bandit.learn(VISITORS, ["a", "b", "b", "a"] * 2, X[:, 0])
    return bandit


def _parametric():
    bandit = manyarms.ParametricBandit(3, seed=0)
    bandit.learn(X, X[:, 0])
    return bandit


def _items():
    bandit = manyarms.ItemBandit(bits=10, seed=0)
    for n, visitor in enumerate(VISITORS):
        bandit.learn(visitor, ITEMS[n % 3], X[n, 0], slot=n % 2)
    return bandit


def _taught(policy, **clients):
    for after in X[:3]:
        policy.update([policy.sample(n).arms for n in range(3)], [2.0] * 3, after + 1, [5] * 3, **clients)
    return policy


def _auto_fed():
    def losses(weights):
        return np.square(X - weights).sum(axis=1)

    def train(weights, lr):
        return 2 * lr * (X - weights).mean(axis=0)

    policy = manyarms.AutoFedPolicy(10, space={"epochs": [1, 2]})
    policy.start(np.ones(3), train, lambda weights: losses(weights).mean())
    for _ in range(3):
        policy.update(train(policy.live, policy.lr), losses(policy.live), losses(policy.averaged), [5] * 8)
    return policy


def _tuner():
    tuner = manyarms.KnobTuner({"size": manyarms.Range(1, 64, log=True), "codec": ["a", "b"]}, seed=0)
    for value in (3.0, None, 1.0, 2.0):
        tuner.tell(tuner.ask(), value)
    tuner.ask()
    return tuner


def _memory():
    memory = manyarms.NeuralDictionary(capacity=6, key_width=3)
    for rows in (X[:4], X[4:]):
        memory.add(rows, rows[:, 0])
    return memory


def _memories():
    memories = manyarms.NeuralDictionarySet(2, capacity=4, key_width=3)
    memories.add(X, [0, 1] * 4, X[:, 0])
    return memories


def _episodic_bandit():
    bandit = manyarms.EpisodicBandit(2, 3, seed=0)
    bandit.learn(X, [0, 1] * 4, X[:, 0])
    return bandit


def _auto_bandit():
    bandit = manyarms.AutoBandit(["a", "b"], VISITORS, seed=0)
    bandit.learn(VISITORS, ["a", "b", "b", "a"] * 2, X[:, 0])
    return bandit


def _policy_of(kind):
    with tempfile.TemporaryDirectory() as out:
        manyarms.run(RUNS[kind], out=out, progress=False)
        return manyarms.load(Path(out, "policy.safetensors"))


def _actions(policy):
    return policy.act(X.reshape(6, 4) / 10)


SAVED = {
    "DiscreteBandit": (_discrete, lambda bandit: bandit.probabilities(VISITORS)),
    "AutoBandit": (_auto_bandit, lambda bandit: bandit.expected_rewards(VISITORS)),
    "ParametricBandit": (_parametric, lambda bandit: bandit.rank(X)),
    "ItemBandit": (_items, lambda bandit: bandit.scores(VISITORS[0], ITEMS)),
    "FedExPolicy": (lambda: _taught(manyarms.FedExPolicy(SPACE, seed=0)), lambda p: np.concatenate(p.theta)),
    "PFedExPolicy": (
        lambda: _taught(manyarms.PFedExPolicy(SPACE, clients=3, seed=0), clients=[0, 1, 2]),
        lambda policy: policy.sample(1).probabilities,
    ),
    "AutoFedPolicy": (_auto_fed, lambda policy: [policy.lr, *policy.live, *policy.averaged]),
    "KnobTuner": (_tuner, lambda tuner: [tuner.best_value, tuner.best_config["size"]]),
    "NeuralDictionary": (_memory, lambda memory: memory.query(X, k=2).values.tolist()),
    "NeuralDictionarySet": (_memories, lambda memories: memories.query(X, 1, k=2).values.tolist()),
    "EpisodicBandit": (_episodic_bandit, lambda bandit: bandit.choose(X)),
    "EpisodicPolicy": (lambda: _policy_of("episodic"), _actions),
    "OfflinePolicy": (lambda: _policy_of("offline"), _actions),
    "LearnerState": (lambda: LearnerState(torch.nn.Linear(3, 1)), lambda state: state["weight"].tolist()),
}
"""For each class that `manyarms.save` takes: how to make one, and numbers that show what it knows."""

TABLE = "x,colour,arm,reward,propensity\n" + "".join(
    f"{math.sin(n):.3f},{'rgb'[n % 3]},{n // 2 % 2},{n % 5 // 3},0.5\n" for n in range(60)
)
ROWS = {"table": "rows.csv", "label": "arm"}
RUNS = {
    "bandit": {"job": "bandit", "data": ROWS, "log_every": 10},
    "fedex": FEDEX | {"data": ROWS | {"clients": 4}, "model": {"kind": "mlp", "hidden": [3]}},
    "evaluate": {"job": "evaluate", "data": {"log": "rows.csv", "context": ["x"]}, "target": {"kind": "ucb"}},
    "knobs": {
        "job": "knobs",
        "trials": 8,
        "knobs": {"level": {"range": [1, 9], "get": "cat level", "set": "echo $value > level"}},
        "benchmark": "echo seconds=$(cat level)",
        "metrics": {"seconds": {"pattern": "seconds=(\\S+)"}},
    },
    "offline": {
        "job": "offline",
        "env": "CartPole-v1",
        "data": {"record": {"steps": 100}},
        "algorithm": {"hidden": [4]},
        "epochs": 3,
        "updates_per_epoch": 10,
        "log_every": 5,
        "evaluation": {"episodes": 2, "confirm_episodes": 2},
    },
    "episodic": {
        "job": "episodic",
        "env": "CartPole-v1",
        "max_episode_steps": 20,
        "steps": 150,
        "memory": {"capacity": 30, "key_width": 2, "neighbours": 3},
        "encoder": {"hidden": [4]},
        "train": {"horizon": 5, "batch_size": 4},
        "exploration": {"warmup": 20},
        "evaluation": {"every": 25, "episodes": 1, "confirm_episodes": 1},
    },
}
"""Each is stored as a kill would leave it, in the folder `run` beside its files."""
AUTO_FEDEX = RUNS["fedex"] | {"tuner": "auto", "space": {"epochs": [1, 2]}}
GRID = RUNS["bandit"] | {"policy": {"alpha": {"grid_search": [0.1, 1]}}}


def _saved(name):
    make, probe = SAVED[name]
    manyarms.save(make(), "saved.safetensors")
    return np.asarray(probe(manyarms.load("saved.safetensors"))).tolist()


def _run(experiment):
    Path("rows.csv").write_text(TABLE)
    Path("level").write_text("5\n")
    result = manyarms.run(experiment, out="unbroken", progress=False)
    if "groups" in result:
        Path("unbroken").rename("run")
    else:
        crash(experiment, "run")
        shutil.rmtree("unbroken")
    _make_portable(Path("run"))
    return _relative({key: value for key, value in result.items() if key != "timing"})


def _relative(value):
    return json.loads(to_json(value).replace(str(Path.cwd()), "."))


def _make_portable(folder):
    """Take out this machine's paths and name. A folder of `..` is the one that holds the run."""
    for path in list(folder.rglob("*")):
        if path.name.startswith("events.") or path.name in ("lock", "report.html"):
            path.unlink()
        elif path.suffix in (".yaml", ".json", ".csv"):
            text = path.read_text().replace(
                f"folder: {Path.cwd()}", f"folder: {'../' * (len(path.parts) - 1)}"
            )
            path.write_text(text.replace(str(Path.cwd()), ".").replace(f'"{platform.node()}"', '"host"'))


def _store():
    with manyarms.LiveBandit("live.sqlite", _discrete(), window=math.inf) as live:
        decisions = [live.decide(visitor) for visitor in VISITORS]
        live.add_arm("c")
        for decision, reward in zip(decisions[:6], X[:, 1], strict=False):
            live.reward(decision.id, reward)
        expected = {"waiting": decisions[-1].id, "chances": live.snapshot().probabilities(VISITORS).tolist()}
    Path("live.sqlite.lock").unlink(missing_ok=True)
    return expected


def _rankings():
    options = {"window": 1e10, "combine": "sum", "baseline_share": 0.3}
    with manyarms.LiveBandit("live.sqlite", _items(), **options) as live:
        rankings = [
            live.rank(VISITORS[n], ITEMS, slots=2, event_id=f"page-{n}", defer=n == 2) for n in range(3)
        ]
        live.reward("page-0", 1.0, slot=1, key="click")
    Path("live.sqlite.lock").unlink(missing_ok=True)
    return {ranking.id: [ranking.items, ranking.propensities] for ranking in rankings}


def current_samples():
    """How to write each, by the name of its folder."""
    runs = {f"run-{kind}-{FORMAT}": (_run, run) for kind, run in RUNS.items() if kind != "knobs"}
    return runs | {
        f"run-knobs-{FORMAT}.{ORIGINALS_FORMAT}": (_run, RUNS["knobs"]),
        f"run-fedex-auto-{FORMAT}": (_run, AUTO_FEDEX),
        f"grid-{FORMAT}": (_run, GRID),
        f"store-{STORE_FORMAT}": (_store,),
        f"rankings-{STORE_FORMAT}": (_rankings,),
        **{f"saved-{name}-{FORMAT}": (_saved, name) for name in SAVED},
    }


if __name__ == "__main__":
    for name, (write, *arguments) in current_samples().items():
        if not (STORED / name).exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                Path("expected.json").write_text(to_json(write(*arguments)) + "\n")
                shutil.copytree(scratch, STORED / name)
